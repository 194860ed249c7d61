"""A simulated accelerator, ``sim:0``, which ``pytest --simulated`` loads.

It is a torch back end on the PrivateUse1 key, whose tensors live in host memory and are computed by CPU kernels. It
catches mixed devices, and counts memory, launches and waits for the device. It measures no speed. Its behaviour follows
torch's source, and has not been compared with a GPU's.

As on CUDA: autocast's op lists, a backward pass on the device's thread, a generator of its own, OutOfMemoryError,
garbage in ``empty``, fused dropout, foreach optimizers, and device-side asserts, though these raise at once.

Not simulated: a second device, collectives, streams, Triton, Inductor, cuDNN, cuBLAS, TF32, sparse tensors, kernels'
workspaces and fragmentation. Attention builds its full matrix of scores, so it takes more memory than on CUDA.

The first use compiles it with g++ into ``.simulated_cache/``. Without g++ the pass is skipped, or with CI=true fails.
It can be imported without the device, so that one file can hold tests for both passes.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.simulated.backend import is_loaded as is_loaded
from tests.simulated.backend import load as load
from tests.simulated.backend import variable


def live_bytes():
    return variable("live_bytes").value


@dataclass
class Usage:
    peak_bytes: int = 0  # beyond those that were live at the start
    reads: int = 0  # times that the host would have waited for the device: `item`, `nonzero`, a blocking copy


@contextmanager
def counting():
    """Gives a ``Usage``, which is filled in when the block ends."""
    peak, reads, usage = variable("peak_bytes"), variable("reads"), Usage()
    outer_peak, live_before, reads_before = peak.value, live_bytes(), reads.value
    peak.value = live_before
    try:
        yield usage
    finally:
        usage.peak_bytes, usage.reads = peak.value - live_before, reads.value - reads_before
        peak.value = max(peak.value, outer_peak)


def capacity(free_bytes):
    """In this context, to take more than ``free_bytes`` beyond what is live now raises ``OutOfMemoryError``."""
    return _set_for_a_while("capacity", live_bytes() + int(free_bytes))


def no_float64():
    """In this context, to make a float64 tensor on the device raises ``TypeError``, as on MPS."""
    return _set_for_a_while("no_float64", True)


@contextmanager
def _set_for_a_while(name, value):
    setting = variable(name)
    before, setting.value = setting.value, value
    try:
        yield
    finally:
        setting.value = before


def lose_device():
    """As after a device-side assert, every op and read raises from now on. The next test has the device back."""
    variable("lost").value = True


def is_lost():
    return bool(variable("lost").value)


def restore_device():
    variable("lost").value = False


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass  # the CPU's refuses any other device


def trainer_options(precision="16-mixed", scale=65536.0):
    """Arguments that put a Trainer on the device. With ``precision=None`` the caller brings a plugin, or has fp32."""
    options = {"accelerator": "auto", "strategy": SingleDeviceStrategy("sim:0", _Accelerator())}
    if precision in ("16-mixed", "bf16-mixed"):  # Lightning's own choice of plugin would be for CUDA or the CPU
        scaler = torch.amp.GradScaler("sim", scale) if precision == "16-mixed" else None
        return {**options, "plugins": [MixedPrecision(precision, "sim", scaler)]}
    return {**options, "precision": precision}
