"""Simulated device faults.

They act in torch's CPU and CUDA back ends, below the model's code and below any dispatch mode, so that a model and a
guard can no more see how they come about than they could with a faulty card.
"""

import difflib
import math
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from typing_extensions import override

from amp_recipes.torch_hooks.kernel_overrides import Wrapper, wrap_kernel


class _SimulatedFault(Callback):
    """Holds a fault's kernels and hooks, and removes them however the run ends."""

    def __init__(self) -> None:
        self._installed = ExitStack()

    def _wrap(self, op: str, wrapper: Wrapper) -> None:
        for backend in ("CPU", "CUDA") if torch.cuda.is_available() else ("CPU",):
            self._installed.enter_context(wrap_kernel(op, backend, wrapper))

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._installed.close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._installed.close()

    def __exit__(self, *exception: object) -> None:
        self._installed.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_installed": ExitStack()}  # a copy has installed nothing


class Strike(NamedTuple):
    """One value turned into NaN. ``module`` is None if the fault was given no model."""

    step: int
    module: str | None


class SimulatedTransientRelu(_SimulatedFault):
    """A simulated fault: now and then a ReLU turns one finite value into NaN, and is fine on a second try.

    A training batch is struck at most once, so its replays are clean. Which batches and which ReLUs are struck depends
    only on the seed, the rank, the epoch and the batch's index; no global random generator is used. Compiled code
    that fuses its ReLUs away is not struck.

    Use it as a callback, or as a context manager, where each ``with`` block is one batch::

        Trainer(callbacks=[SimulatedTransientRelu(modules=["backbone.*"], rate=0.05)])

        with fault.aimed_at(model):  # or `with fault:`, to strike the first ReLU that runs
            loss = model(batch)

    Args:
        modules: Paths or globs of the ``nn.ReLU`` modules that can be struck. None means all of them.
        rate: The chance that a batch is struck.
        seed: Picks the batches, the ReLUs and the values.

    Attributes:
        strikes: The ``(step, module path)`` of each strike in this process. ``step`` is the Trainer's ``global_step``,
            or the number of earlier ``with`` blocks.
    """

    def __init__(self, modules: Iterable[str] | None = None, *, rate: float = 0.05, seed: int = 0) -> None:
        super().__init__()
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate <= 1:
            raise ValueError(f"The simulated ReLU fault's rate is a chance per batch, from 0 to 1, but got {rate!r}.")
        if isinstance(modules, str):
            modules = [modules]
        self.modules = None if modules is None else list(map(str, modules))
        if self.modules == []:
            raise ValueError("The simulated ReLU fault got no modules. Give paths or globs, or None for every ReLU.")
        self.rate = rate
        self.seed = seed
        self.strikes: list[Strike] = []
        self._relus: dict[str, nn.Module] = {}
        self._blocks = 0
        self._due: Strike | None = None  # set when a batch is chosen, cleared by the strike
        self._target_input: Tensor | None = None  # while the ReLU that is due runs

    def __str__(self) -> str:
        return f"Simulated fault: in {self.rate * 100:g}% of training batches, a ReLU turns one finite value into NaN."

    def aimed_at(self, model: nn.Module) -> Self:
        """Look ``modules`` up in ``model``. A Trainer does this by itself."""
        relus = {
            path.replace("_orig_mod.", ""): module
            for path, module in model.named_modules()
            if isinstance(module, nn.ReLU)
        }
        patterns = self.modules or ["*"]
        for pattern in patterns:
            if not any(_matches(path, pattern) for path in relus):
                nearest = difflib.get_close_matches(pattern, relus, cutoff=0)
                hint = f"The nearest are {', '.join(map(repr, nearest))}." if nearest else "The model has none."
                raise ValueError(f"The simulated ReLU fault found no nn.ReLU that matches {pattern!r}. {hint}")
        self._relus = {path: relu for path, relu in relus.items() if any(_matches(path, each) for each in patterns)}
        return self

    def __enter__(self) -> Self:
        if self.modules is not None and not self._relus:
            raise ValueError(
                "The simulated ReLU fault has module paths but no model: use `with fault.aimed_at(model)`."
            )
        self._begin_batch(f"block {self._blocks}", self._blocks)
        self._blocks += 1
        return self

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.aimed_at(pl_module)  # not in `setup`, which runs before `configure_model`
        rank_zero_info(str(self))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._begin_batch(f"{trainer.global_rank} {trainer.current_epoch} {batch_idx}", trainer.global_step)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._installed.close()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._installed.close()  # a batch that the model's `on_train_batch_start` cancels has no end

    def _begin_batch(self, batch_name: str, step: int) -> None:
        self._installed.close()
        rng = random.Random(f"{self.seed} {batch_name}")
        if rng.random() >= self.rate:
            return
        path = rng.choice(list(self._relus)) if self._relus else None
        self._due = Strike(step, path)
        if path is not None:
            relu = self._relus[path]
            self._installed.enter_context(relu.register_forward_pre_hook(self._enter_target, with_kwargs=True))
            self._installed.enter_context(relu.register_forward_hook(self._leave_target, always_call=True))
        for op in ("aten::relu", "aten::relu_"):
            self._wrap(op, partial(self._relu, rng))

    def _enter_target(self, relu: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        self._target_input = (*args, *kwargs.values())[0]

    def _leave_target(self, *hook_arguments: Any) -> None:
        self._target_input = None

    def _is_target(self, values: Tensor) -> bool:
        """Return whether this is the chosen ReLU's own input. An audit runs the op on a copy too."""
        if not self._relus:
            return True
        return self._target_input is not None and values.data_ptr() == self._target_input.data_ptr()

    def _relu(self, rng: random.Random, kernel: Callable[..., Tensor], values: Tensor) -> Tensor:
        if self._due is None or not self._is_target(values) or not values.is_floating_point():
            return kernel(values)
        finite = values.isfinite().flatten().nonzero()  # before the kernel, which may work in place
        result = kernel(values)
        if len(finite):
            result[torch.unravel_index(finite[rng.randrange(len(finite)), 0], result.shape)] = math.nan
            self.strikes.append(self._due)
            self._due = None
        return result


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path, pattern)


class SimulatedFaultyConvolution(_SimulatedFault):
    """A simulated fault, as reported of GTX 16xx cards: fp16 convolutions give whole channels of NaN at some shapes.

    It repeats exactly, whatever the input's values, in every stage. Other shapes, other dtypes and the gradients'
    kernels are sound. Use it as a callback or as a context manager::

        with SimulatedFaultyConvolution([(124, 3, 32, 32)]):
            logits = model(images)

    Args:
        shapes: The input shapes that fail, batch size included. None in a shape stands for any size.
        channel_share: The share of the output channels that become NaN; at least one does.
        seed: Picks the channels.

    Attributes:
        hits: How many convolutions it has corrupted in this process, replays included.
    """

    def __init__(self, shapes: Iterable[Sequence[int | None]], *, channel_share: float = 0.25, seed: int = 0) -> None:
        super().__init__()
        try:
            self.shapes = [tuple(shape) for shape in shapes]
        except TypeError:
            self.shapes = []
        if not self.shapes or not all(map(_is_input_shape, self.shapes)):
            raise ValueError(
                "The simulated convolution fault takes a list of input shapes, batch size included, such as"
                f" [(124, 3, 32, 32)], but got {shapes!r}."
            )
        if not isinstance(channel_share, int | float) or not 0 < channel_share <= 1:
            raise ValueError(
                f"The simulated convolution fault's channel_share is above 0 and at most 1, but got {channel_share!r}."
            )
        self.channel_share = channel_share
        self.seed = seed
        self.hits = 0

    def __str__(self) -> str:
        shapes = " or ".join("x".join(str(size or "any") for size in shape) for shape in self.shapes)
        return f"Simulated fault: fp16 convolutions give whole channels of NaN for inputs of shape {shapes}."

    def __enter__(self) -> Self:
        self._installed.close()
        self._wrap("aten::convolution", self._convolution)
        return self

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.__enter__()
        rank_zero_info(str(self))

    def _convolution(self, kernel: Callable[..., Tensor], images: Tensor, *args: Any) -> Tensor:
        result = kernel(images, *args)
        if images.dtype == torch.float16 and any(_has_shape(images, shape) for shape in self.shapes):
            channels = result.shape[1]
            struck = random.Random(self.seed).sample(range(channels), math.ceil(channels * self.channel_share))
            result[:, struck] = math.nan
            self.hits += 1
        return result


def _is_input_shape(shape: tuple[Any, ...]) -> bool:
    return 3 <= len(shape) <= 5 and all(size is None or (isinstance(size, int) and size > 0) for size in shape)


def _has_shape(tensor: Tensor, shape: tuple[int | None, ...]) -> bool:
    return tensor.dim() == len(shape) and all(
        want in (None, size) for want, size in zip(shape, tensor.shape, strict=True)
    )
