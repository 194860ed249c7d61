"""A result that is far from fp32's. Plain data, so that ranks can exchange it."""

from dataclasses import dataclass

import torch

from amp_recipes.tracing.origin import Origin, Site

Line = tuple[str, str | None]  # a module's path, and the file and line in its code


def error_limit(dtype: torch.dtype) -> float:
    """The error beyond which a result is suspect. Healthy modules stay near one epsilon."""
    return max(10 * torch.finfo(dtype).eps, 0.02)


@dataclass(frozen=True)
class Comparison:
    """How a traced run is compared with fp32.

    Attributes:
        forward: Whether the forward pass is compared; ``backward`` says the same of the backward passes.
        mending: Modules whose roundings alone are followed. Any result that they put beyond the limit is then replaced
            by the true one, which shows what the step would give without them.
        nudging: Modules in fp32 whose results are moved by one last bit. That is followed, and no rounding is.
        blames: Whether each op runs a third time, to tell its own rounding from the error of its inputs.
    """

    forward: bool = True
    backward: bool = True
    mending: tuple[str, ...] = ()
    nudging: tuple[str, ...] = ()
    blames: bool = False


@dataclass(frozen=True)
class Sources:
    """The roundings that went into a value.

    Attributes:
        sites: The latest rounding in each of the nearest modules, the nearest first.
        fields: The fields of the batch that the host has cast.
        culprit: The rounding that made most of the error, if the comparison ``blames`` and it was no field's.
    """

    dtype: torch.dtype
    sites: tuple[Site, ...] = ()
    fields: tuple[str, ...] = ()
    culprit: Origin | None = None

    @property
    def modules(self) -> list[str]:
        return [site.module or "" for site in self.sites]


@dataclass(frozen=True)
class Suspect:
    """The op at which an error first passed the limit.

    Attributes:
        share: For indices or flags, the share of them that are wrong.
        backward: Whether it is an op of a backward pass.
        handed_on: Whether the error was still there when a value left the module, or the step.
        is_residual: Whether it is the difference of two values with ordinary errors, and ends in a loss or a score.
        rowwise_is_sound: For a float8 layer, whether a scale for each row would keep it within the limit.
    """

    site: Site
    error: float
    sources: Sources
    share: float | None = None
    backward: bool = False
    handed_on: bool = False
    is_residual: bool = False
    rowwise_is_sound: bool = False

    @property
    def line(self) -> Line:
        return self.site.line

    @property
    def is_local(self) -> bool:
        """Whether the error arose in its module or left it. A gradient's must do both, since many cancel."""
        arose_here = self.site.module in self.sources.modules
        return (arose_here and self.handed_on) if self.backward else (arose_here or self.handed_on)
