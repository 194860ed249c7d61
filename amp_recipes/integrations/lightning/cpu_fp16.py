"""A precision plugin that reproduces a GPU's fp16 behaviour on a CPU."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.integrations.lightning.package import EitherMixedPrecision, class_of
from amp_recipes.numerics.cpu.cuda_policy import cuda_autocast_policy
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels


class CpuFp16(EitherMixedPrecision):
    """Real ``16-mixed`` precision on a CPU, with CUDA's autocast policy, at about fp32's speed.

    Lightning turns ``precision="16-mixed"`` into bf16 on a CPU, where nothing overflows. With this plugin the ops
    that would run in fp16 on a GPU run in fp16, and a ``GradScaler`` scales the loss. It reproduces a GPU's range and
    rounding, not its exact bits, and it saves neither time nor memory.

    The policy and the kernels hold for the whole process while a run lasts, and are removed when it ends or fails.

    Example::

        trainer = Trainer(accelerator="cpu", plugins=[CpuFp16()])

    Args:
        scaler: A ``torch.amp.GradScaler("cpu", ...)`` to use instead of one with the default settings.
    """

    def __init__(self, *, scaler: torch.amp.GradScaler | None = None) -> None:
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"CpuFp16(scaler=...) takes a torch.amp.GradScaler('cpu') or None, but got {scaler!r}.")
        super().__init__("16-mixed", "cpu", scaler)
        self._run: ExitStack | None = None

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        if not class_of(module, "LightningModule") or vars(module).get("_trainer") is None:
            raise ValueError(
                "CpuFp16 is a plugin for Lightning's Trainer. Give Fabric its own instead: "
                "Fabric(plugins=lightning.fabric.plugins.MixedPrecision('16-mixed', 'cpu'))."
            )
        return module

    @override
    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        device = next((weight.device for weight in model.parameters() if not weight.is_cpu), None)
        if device is not None:
            raise ValueError(
                f"CpuFp16 is for a CPU, but the model is on {device}. Pass accelerator='cpu' to the Trainer, or replace"
                " the plugin with precision='16-mixed'."
            )
        # For the whole run, not for each step: backward needs the kernels, and under checkpointing the policy too.
        if self._run is None:
            self._run = ExitStack()
            self._run.enter_context(cuda_autocast_policy())
            self._run.enter_context(fast_half_kernels())
        return super().connect(model, optimizers, lr_schedulers)

    @override
    @contextmanager
    def forward_context(self) -> Generator[None, None, None]:
        # Within a run these two only count one more user; they make the context work outside a run as well.
        with cuda_autocast_policy(), fast_half_kernels(), super().forward_context():
            yield

    @override
    def teardown(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_run": None}  # a copy has registered nothing
