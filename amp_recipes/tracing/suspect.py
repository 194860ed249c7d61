"""A result that is far from fp32's. Plain data, so that ranks can exchange it."""

from dataclasses import dataclass

import torch

from amp_recipes.tracing.origin import Site

Line = tuple[str, str | None]  # a module's path, and the file and line in its code


def error_limit(dtype: torch.dtype) -> float:
    """The error beyond which a result is suspect. Healthy modules stay near one epsilon."""
    return max(10 * torch.finfo(dtype).eps, 0.02)


@dataclass(frozen=True)
class Sources:
    """The roundings that went into a value.

    Attributes:
        sites: The latest rounding in each of the nearest modules, the nearest first.
        fields: The fields of the batch that the host has cast.
    """

    dtype: torch.dtype
    sites: tuple[Site, ...] = ()
    fields: tuple[str, ...] = ()

    @property
    def modules(self) -> list[str]:
        return [site.module or "" for site in self.sites]


@dataclass(frozen=True)
class Suspect:
    """The op at which an error first passed the limit.

    Attributes:
        discrete: Whether ``error`` is a share of wrong indices or flags.
        handed_on: Whether the error was still there when a value left the module, or the step.
    """

    site: Site
    error: float
    sources: Sources
    discrete: bool = False
    handed_on: bool = False

    @property
    def line(self) -> Line:
        return self.site.line

    @property
    def is_local(self) -> bool:
        """Whether the error arose in its module or left it. A regression's residual is mostly upstream noise."""
        return self.handed_on or self.site.module in self.sources.modules
