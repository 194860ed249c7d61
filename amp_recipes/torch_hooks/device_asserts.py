"""Device-side asserts, which end the use of an accelerator: prevent those that NaN causes, and survive the others."""

import functools
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from amp_recipes.torch_hooks import private_ops
from amp_recipes.torch_hooks.kernel_overrides import SharedOverrides, wrap_kernel

P = ParamSpec("P")
T = TypeVar("T")

_running_steps: list[int] = []  # the thread of each; autograd or the model may run a step's ops on others
_WITHOUT_ASSERTS = ("cpu", "meta", "mps")
_ADVICE = (
    "amp-recipes: the device is lost, as after a device-side assert, so this step cannot be replayed or explained. "
    "The error shows at a later op than the one that failed, often at the guard's own check. Restart the process "
    "with CUDA_LAUNCH_BLOCKING=1 to see that op. Usual causes are a label or an index out of range, and an index "
    "computed from NaN. To find a NaN, run the same batches on a CPU with Trainer(accelerator='cpu', "
    "plugins=[CpuFp16()], callbacks=[AmpGuard()]), where the assert is an ordinary error that the guard can trace."
)


def ordinary_errors(device: torch.device) -> AbstractContextManager[None]:
    """Have ``multinomial`` and ``binary_cross_entropy`` on ``device`` raise for bad values, as they do on a CPU.

    It is re-entrant, and acts only while a step that has :func:`keeping_first_error` runs. There each call of those
    ops costs one read from the device; other ops cost nothing.
    """
    return nullcontext() if device.type in _WITHOUT_ASSERTS else _checks(private_ops.dispatch_key(device))


def is_lost(error: BaseException) -> bool:
    """Whether ``error`` says that the device has asserted, as every later use of it does."""
    return "device-side assert" in str(error)


def advise_if_lost(error: BaseException) -> bool:
    """Return whether ``error``, or one that led to it, says that the device is lost. If so, add advice to it."""
    lost = any(map(is_lost, _chain(error)))
    if lost:
        _advise(error)
    return lost


def keeping_first_error(step: Callable[P, T]) -> Callable[P, T]:
    """Mark a guarded step. On a lost device its clean-up raises too, which must not hide the first error."""

    @functools.wraps(step)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        unrelated = sys.exception()
        _running_steps.append(threading.get_ident())
        try:
            return step(*args, **kwargs)
        except RuntimeError as error:
            for first in _chain(error):
                if first.__context__ is unrelated or not (is_lost(first) and _raised_by_guard(first)):
                    break
            if first is error:
                advise_if_lost(error)
                raise
        finally:
            _running_steps.remove(threading.get_ident())
        _advise(first)
        raise first

    return call


def is_inside_step() -> bool:
    """Whether this thread is running a step of any guard."""
    return threading.get_ident() in _running_steps


def put_down_to(first: BaseException | None, error: BaseException) -> None:
    """If ``error`` says that the device is lost, chain it to ``first``, which was caught before the device was used."""
    chain = list(_chain(error))
    lost = list(filter(is_lost, chain))
    if lost and first is not None and first not in chain:
        lost[-1].__context__ = first


@contextmanager
def unless_lost(error: BaseException | None) -> Iterator[None]:
    """Wrap the clean-up after ``error``, so that what a lost device raises there does not take its place."""
    try:
        yield
    except RuntimeError as further:
        if error is None or not (isinstance(further, torch.AcceleratorError) or is_lost(further)):
            raise
        _advise(error)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield ``error``, and then those that were being handled when it was raised."""
    while error is not None:
        yield error
        error = error.__context__


def _raised_by_guard(error: BaseException) -> bool:
    packages = [f.f_globals.get("__name__", "").partition(".")[0] for f, _ in traceback.walk_tb(error.__traceback__)]
    return [name for name in packages if name not in ("torch", "contextlib")][-1:] == [__name__.partition(".")[0]]


def _advise(error: BaseException) -> None:
    if _ADVICE not in getattr(error, "__notes__", ()):
        error.add_note(_ADVICE)


@functools.cache
def _checks(key: str) -> SharedOverrides:
    wrappers = {"multinomial": _multinomial, "binary_cross_entropy": _binary_cross_entropy}
    return SharedOverrides(
        lambda: [wrap_kernel(f"aten::{op}{form}", key, wrappers[op]) for op in wrappers for form in ("", ".out")]
    )


def _multinomial(
    kernel: Callable[..., Tensor], weights: Tensor, samples: int, replacement: bool = False, **options: Any
) -> Tensor:
    if _running_steps and weights.dim() in (1, 2) and _can_check(weights):
        low, high = torch.aminmax(weights.detach(), dim=-1)
        rules = {
            "probability tensor contains either `inf`, `nan` or element < 0": (low >= 0) & (high < math.inf),
            "invalid multinomial distribution (sum of probabilities <= 0)": high > 0,
        }
        if replacement and samples > 1:  # this kernel divides each row by its sum, which it keeps in the row's dtype
            sums = weights.detach().sum(-1, dtype=weights.dtype)
            rules["invalid multinomial distribution (sum of probabilities is inf)"] = sums < math.inf
        _require(rules)
    return kernel(weights, samples, replacement, **options)


def _binary_cross_entropy(kernel: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    rules = {}
    for name, values in zip(("input", "target"), args, strict=False):
        if _running_steps and values.device == args[0].device and _can_check(values):
            low, high = torch.aminmax(values.detach())
            rules[f"all elements of {name} should be between 0 and 1"] = (low >= 0) & (high <= 1)
    _require(rules)
    return kernel(*args, **options)


def _can_check(values: Tensor) -> bool:
    """Return whether to read them. The kernel refuses a wrong dtype, and a read would break CUDA graph capture."""
    capturing = getattr(torch.get_device_module(values.device), "is_current_stream_capturing", None)
    return values.is_floating_point() and values.numel() > 0 and not (capturing and capturing())


def _require(rules: dict[str, Tensor]) -> None:
    """Raise the first message whose flags are not all true. One read from the device."""
    held = torch.stack([flags.all() for flags in rules.values()]).tolist() if rules else []
    for message, holds in zip(rules, held, strict=True):
        if not holds:
            raise RuntimeError(message)
