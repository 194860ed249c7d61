"""A bf16 number is the upper half of an fp32 one, so 16 more bits, its *remainder*, give the fp32 value back.

A remainder is an int16: the distance from the bf16 value to the exact one, in steps of fp32's grid. It is always less
than half a step of bf16's, so a weight that the user overwrites still rounds to what was written.
"""

import torch
from torch import Tensor

_LARGEST = 2**15 - 1  # a value just between two bf16 numbers is one step further, and so loses fp32's last bit
_LOWER_HALF = 2**16
_GOLDEN_STRIDE = 40503  # 2**16 over the golden ratio, whose multiples fill a range more evenly than random numbers


def remainder_of(exact: Tensor) -> Tensor:
    """What the fp32 tensor ``exact`` loses in a cast to bf16."""
    rounded = exact.bfloat16().float()
    return subtract(exact, rounded, out=rounded.view(torch.int32)).to(torch.int16)


def with_remainder(weight: Tensor, remainder: Tensor) -> Tensor:
    """The fp32 value of a bf16 ``weight``. One that the user has pruned is exactly zero."""
    return add_(weight.float(), remainder.int()).masked_fill_(weight == 0, 0)


def subtract(exact: Tensor, rounded: Tensor, *, out: Tensor) -> Tensor:
    """The remainder between two fp32 tensors, as int32."""
    return torch.sub(exact.view(torch.int32), rounded.view(torch.int32), out=out).clamp_(-_LARGEST, _LARGEST)


def add_(rounded: Tensor, remainder: Tensor) -> Tensor:
    """Add an int32 ``remainder``, which is used up, to the fp32 tensor ``rounded``."""
    difference = remainder.add_(rounded.view(torch.int32)).view(torch.float32).sub_(rounded)
    # Next to a zero or an inf that the user has written lie the bits of NaN.
    return rounded.add_(difference.nan_to_num_(0.0, 0.0, 0.0))


def round_stochastically_(values: Tensor, update: int) -> None:
    """Round fp32 ``values`` to bf16's grid, up or down, so that over many updates nothing is lost on average.

    A second moment that decays by 0.1% an update would never move if it were rounded to the nearest. The threshold
    depends on the number of the ``update`` alone, so it is the same on every rank and after a resume.
    """
    values.view(torch.int32).add_(update * _GOLDEN_STRIDE % _LOWER_HALF).bitwise_and_(-_LOWER_HALF)
