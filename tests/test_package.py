import ast
import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import amp_recipes

PACKAGE = Path(amp_recipes.__file__).parent
ROOT = Path(__file__).parents[1]


# Each imports only those after it.
LAYERS = ["recipes", "integrations", "doctor", "guard", "parallel", "reporting", "numerics"]
FRAMEWORKS = ("lightning", "pytorch_lightning", "torchmetrics", "accelerate", "transformers", "hydra", "torchvision")
RE_EXPORTS = {"numerics/plain_loop.py"}  # a released import path, which nothing in the package uses


def imports_of(layer):
    paths = [path for path in (PACKAGE / layer).rglob("*.py") if path.relative_to(PACKAGE).as_posix() not in RE_EXPORTS]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def test_every_folder_is_a_layer():
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders == {*LAYERS, "callbacks"}  # which only re-exports


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_only_those_below_it(layer):
    above = [f"amp_recipes.{name}" for name in ("callbacks", *LAYERS[: LAYERS.index(layer)])]
    forbidden = (*above, *(("hydra", "torchvision") if layer == "integrations" else FRAMEWORKS))
    found = imports_of(layer)
    assert "torch" in found
    assert [name for name in found if name.startswith(forbidden) or name == "amp_recipes"] == []


def test_a_guarded_plain_loop_imports_no_lightning(tmp_path):
    script = f"""
import sys, torch
from amp_recipes import Guard

model = torch.nn.Linear(2, 1)
with Guard(model, log_dir={str(tmp_path)!r}, save_batches=1) as guard:
    guard.run(lambda x: guard.scaler.scale(model(x).sum()).backward(), torch.full((2,), torch.nan))
print(len(guard.incidents), [name for name in sys.modules if "lightning" in name])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "1 []\n"


@pytest.mark.parametrize(
    "module", ["integrations.lightning.callbacks", "precision.pins.pins", "loop.diagnose", "loop.guard"]
)
def test_the_docstrings_examples_run(module):
    results = doctest.testmod(importlib.import_module(f"amp_recipes.{module}"))
    assert (results.failed, results.attempted > 0) == (0, True)


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / (file or page.name)
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_the_docs_link_to_files_and_headings_that_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


@pytest.mark.cpu_only("it only imports")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_script_that_quietens_lightning_stays_quiet(package):
    script = f"""
import logging
from {package} import Trainer
from amp_recipes import AmpGuard

Trainer(callbacks=[AmpGuard()])
logging.getLogger({package!r}).setLevel(logging.ERROR)
Trainer(callbacks=[AmpGuard()])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).count("GPU available") == 1
