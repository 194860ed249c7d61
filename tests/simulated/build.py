"""Compiles the simulated device on first use."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[1] / ".simulated_cache"
FLAGS = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC"]  # -O0 builds fastest, and the arithmetic is in torch


class BuildError(Exception):
    pass


class NoCompilerError(BuildError):
    pass


def library(name):
    """The path of ``name``.cpp, compiled against the installed torch."""
    source = SOURCES / f"{name}.cpp"
    key = hashlib.sha256(source.read_bytes() + repr((FLAGS, torch.version.git_version)).encode()).hexdigest()[:12]
    built = CACHE / f"{name}-torch{torch.__version__}-{key}.so"
    CACHE.mkdir(exist_ok=True)
    with FileLock(built.with_suffix(".lock")):  # one process builds, and the others wait for it
        if not built.exists():
            unfinished = built.with_suffix(".part")  # so that an interrupted build is not taken for a library
            _compile(source, unfinished)
            unfinished.replace(built)
    return built


def _compile(source, target):
    if not shutil.which("g++"):
        raise NoCompilerError("The simulated device needs g++, which is not installed.")
    from torch.utils.cpp_extension import include_paths, library_paths  # slow, and it warns where CUDA is missing

    headers, libraries = [f"-I{path}" for path in include_paths()], [f"-L{path}" for path in library_paths()]
    against_torch = [*headers, *libraries, "-lc10", "-ltorch_cpu"]
    done = subprocess.run(["g++", *FLAGS, source, "-o", target, *against_torch], capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"g++ could not build the simulated device:\n{done.stderr[:4000]}")
