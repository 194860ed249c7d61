"""Makes the simulated device torch's accelerator, for the rest of the process."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import ModuleType

import torch

from tests.simulated import build, kernels

_native = None


def load():
    global _native
    if "amp_recipes" in sys.modules:
        raise RuntimeError("Load the simulated device first: amp_recipes looks for an accelerator as it is imported.")
    with ThreadPoolExecutor() as compilers:
        device, autocast = compilers.map(build.library, ["device", "autocast"])
    _native = ctypes.CDLL(device)
    ctypes.CDLL(autocast)
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.set_autocast_dtype("sim", torch.float16)
    kernels.register()


def is_loaded():
    return _native is not None


def variable(name):
    """One of the integers at the top of device.cpp. Its ``value`` can be read and set."""
    if not is_loaded():
        raise RuntimeError("The simulated device is not loaded. Mark the test `simulated`, and run pytest --simulated.")
    return ctypes.c_int64.in_dll(_native, f"sim_{name}")


@contextmanager
def _device_generator():
    _native.sim_swap_generators()
    try:
        yield torch.default_generator
    finally:
        _native.sim_swap_generators()


def _get_rng_state(device=None):
    with _device_generator() as generator:
        return generator.get_state()


def _set_rng_state(state, device=None):
    with _device_generator() as generator:
        generator.set_state(state)


def _manual_seed(seed):
    with _device_generator() as generator:
        generator.manual_seed(seed)


def _device_module():
    """``torch.sim``, with as much of ``torch.cuda``'s interface as torch and the guard use."""
    module = ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=nullcontext,
        # CUDA's autocast, unlike the CPU's, takes any dtype.
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16, torch.float32, torch.float64],
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        manual_seed_all=_manual_seed,
    )
    return module
