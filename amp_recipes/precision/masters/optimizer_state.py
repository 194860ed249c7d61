"""Keep an optimizer's state from being rounded as it is loaded, and mend state that was stored rounded."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.torch_hooks.private_fsdp import local_shard

_MOMENTS = (("exp_avg", "exp_avg_sq", 2), ("exp_avg", "exp_inf", 1), ("grad_avg", "square_avg", 2))  # and their power
_WIDE_RANGE = (torch.float32, torch.bfloat16)
_NOISE = 4.4  # how much larger noisy gradients are than their moving average, at Adam's usual beta of 0.9


def optimizers_among(attributes: Iterable[Any]) -> Iterator[Optimizer]:
    """Yield those of an object's ``attributes`` that are optimizers, and those in its lists and dicts of them."""
    for value in attributes:
        members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        yield from takewhile(lambda member: isinstance(member, Optimizer), members)


def with_held(optimizer: Optimizer) -> list[Optimizer]:
    """Return ``optimizer`` and those that it wraps, as Lookahead and SAM do. Each has a state of its own."""
    found = [optimizer]
    for outer in found:  # it grows meanwhile
        found += [inner for inner in optimizers_among(vars(outer).values()) if inner not in found]
    return found


def widen(optimizer: Optimizer, *, with_masters: bool) -> None:
    """Widen the half-precision state of weights that are updated in fp32: a pin may have come after it was made."""
    for weight, state in chain.from_iterable(each.state.items() for each in with_held(optimizer)):
        if isinstance(state, dict) and (with_masters or weight.dtype == torch.float32):
            state.update({k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF_DTYPES})


@contextmanager
def loading_whole(optimizer: Optimizer) -> Iterator[None]:
    """Have ``load_state_dict`` leave fp32 state in fp32. It would cast it to its weight's dtype."""
    with ExitStack() as stack:
        for each in with_held(optimizer):
            with suppress(AttributeError):  # a wrapper that never calls `Optimizer.__init__` takes no hooks
                _hook_loading(stack, each)
        yield


def _hook_loading(stack: ExitStack, optimizer: Optimizer) -> None:
    loading: list[Mapping[str, Any]] = []

    def restore(_: Optimizer) -> None:
        saved = loading.pop()
        for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for key, weight in zip(saved_group["params"], group["params"], strict=True):
                restore_wide(optimizer.state.get(weight, {}), saved["state"].get(key, {}))

    stack.enter_context(optimizer.register_load_state_dict_pre_hook(lambda _, saved: loading.append(saved)))
    stack.enter_context(optimizer.register_load_state_dict_post_hook(restore))


def restore_wide(state: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Put each fp32 tensor of ``saved`` in the place of its rounded copy in one weight's ``state``."""
    for key, value in state.items():
        exact: Any = saved.get(key)
        if _has_dtype(value, HALF_DTYPES) and _has_dtype(exact, (torch.float32,)):
            state[key] = exact.to(value.device, copy=True) if torch.equal(exact.to(value), value) else value


@torch.no_grad()
def mend_second_moments(optimizer: Optimizer) -> int:
    """Estimate those that are zero or inf beside a first moment that is not, and return how many there were.

    No run makes such a pair, but storing the state in fp16 does. Adam would then divide by almost nothing.
    """
    mended: dict[torch.device, Any] = {}
    for group in optimizer.param_groups:
        epsilon: Any = group.get("eps")
        for weight in group["params"] if isinstance(epsilon, float) else ():
            state: Any = optimizer.state.get(weight, {})
            for first_key, second_key, power in _MOMENTS:
                first: Any = local_shard(state.get(first_key))
                second: Any = local_shard(state.get(second_key))
                if _has_dtype(first, _WIDE_RANGE) and _has_dtype(second, _WIDE_RANGE) and first.shape == second.shape:
                    count = _mend(first, second, power=power, epsilon=epsilon, grown=_grown(state, group))
                    mended[first.device] = mended.get(first.device, 0) + count
    return sum(map(int, mended.values()))


def _has_dtype(value: object, dtypes: tuple[torch.dtype, ...]) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes and is_dense(value)


def _grown(state: Mapping[str, Any], group: Mapping[str, Any]) -> float:
    """The share of its final size that Adam's second moment has reached."""
    if "exp_avg_sq" not in state or "step" not in state or "betas" not in group:
        return 1.0
    return 1 - float(group["betas"][1]) ** float(state["step"])


def _mend(first: Tensor, second: Tensor, *, power: int, epsilon: float, grown: float) -> Tensor:
    size = first.abs()
    was_in_fp16 = (first.half() == first).all()  # an optimizer may also keep a second moment that it never uses
    vanished = (second == 0) & (size > epsilon) & was_in_fp16
    overflowed = second.isinf() & size.isfinite()
    estimate = size.mul_(_NOISE).pow_(power).mul_(grown)
    # A first moment may be near zero by chance, so none counts as smaller than their mean.
    typical = estimate.where(vanished, 0).sum(dtype=torch.float32) / vanished.sum().clamp(min=1)
    torch.where(vanished, estimate.clamp(min=typical), second, out=second)
    torch.where(overflowed, estimate.clamp(min=torch.finfo(torch.float16).max), second, out=second)
    return (vanished | overflowed).sum()
