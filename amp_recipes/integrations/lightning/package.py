"""Lightning comes as two packages, with the same code and different classes. This adapter serves both."""

from __future__ import annotations

import functools
import sys
import warnings
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero

from amp_recipes._stored import Stored


def _import_both() -> list[ModuleType]:
    """Import both, since each checks for its own base classes and the script may import either one later.

    Each takes over three settings of the process as it loads. A script that has Lightning already keeps its own.
    """
    has_lightning = "lightning" in sys.modules or "pytorch_lightning" in sys.modules
    settings = (rank_zero.log, rank_zero.rank_zero_deprecation_category, warnings.formatwarning)
    import_module("pytorch_lightning.loops.fetchers")
    packages = [import_module("lightning.pytorch"), import_module("pytorch_lightning")]
    if has_lightning:
        rank_zero.log, rank_zero.rank_zero_deprecation_category, warnings.formatwarning = settings
    return packages


_PACKAGES = _import_both()


@functools.cache
def classes(*paths: str) -> tuple[Any, ...]:
    """Return each of the classes named like ``"strategies.DDPStrategy"``, from both packages."""
    return tuple(attrgetter(path)(package) for path in paths for package in _PACKAGES)


def class_of(value: object, *paths: str) -> Any:
    """Return the class among ``classes(*paths)`` of which ``value`` is an instance, or None."""
    return next((kind for kind in classes(*paths) if isinstance(value, kind)), None)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
    from lightning.pytorch.plugins import MixedPrecision as EitherMixedPrecision
else:

    class EitherCallback(Stored, *classes("Callback")):
        pass

    class EitherMixedPrecision(Stored, *classes("plugins.MixedPrecision")):
        def _clip_gradients(self, *args, **kwargs):
            """Each package's does nothing, and says nothing, for a LightningModule of the other."""
            for kind in classes("plugins.MixedPrecision"):
                kind._clip_gradients(self, *args, **kwargs)


__all__ = ["EitherCallback", "EitherMixedPrecision", "class_of", "classes"]
