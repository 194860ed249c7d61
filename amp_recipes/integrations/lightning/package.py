"""Lightning comes as two packages, with the same code and different classes. This adapter serves both."""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
import pytorch_lightning.loops.fetchers


@functools.cache
def classes(*paths: str) -> tuple[Any, ...]:
    """Each of the classes named like ``"strategies.DDPStrategy"``, from both packages."""
    return tuple(attrgetter(path)(package) for path in paths for package in (lightning.pytorch, pytorch_lightning))


def class_of(value: object, *paths: str) -> Any:
    """The one of those classes of which ``value`` is an instance, or None."""
    return next((kind for kind in classes(*paths) if isinstance(value, kind)), None)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
    from lightning.pytorch.plugins import MixedPrecision as EitherMixedPrecision
else:

    class EitherCallback(*classes("Callback")):
        pass

    class EitherMixedPrecision(*classes("plugins.MixedPrecision")):
        def _clip_gradients(self, *args, **kwargs):
            """Each package's does nothing, and says nothing, for a LightningModule of the other."""
            for kind in classes("plugins.MixedPrecision"):
                kind._clip_gradients(self, *args, **kwargs)


__all__ = ["EitherCallback", "EitherMixedPrecision", "class_of", "classes"]
