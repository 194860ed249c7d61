"""A guard for Lightning Fabric. Its precision plugin scales and steps through the guard's scaler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from fsspec.core import url_to_fs
from torch import Tensor, nn
from typing_extensions import override

from amp_recipes.checkpoints.files import folder_of
from amp_recipes.incident import UsageError
from amp_recipes.integrations.hosted import (
    HostedGuard,
    dtype_named,
    lightning_names,
    refuse_second_guard,
    writes_one_file,
)
from amp_recipes.run.state_format import KEY
from amp_recipes.run.support import UnsupportedSetup, check_framework, wrapper_of

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_WAYS_OUT = "Use one device, strategy='ddp' or ModelParallelStrategy (FSDP2), in a plain precision such as '16-mixed'."
_INPUT_TOO_LARGE = (
    "That cast is Fabric's, of the model's input. The guard can leave it out, but keep_in_fp32 cannot. "
    "Normalise the input before it reaches the model."
)


class FabricGuard(HostedGuard):
    """What it uses that Fabric does not document is tested in `tests/integrations/test_fabric.py`."""

    def __init__(self, fabric: Fabric, model: nn.Module, options: Mapping[str, Any]) -> None:
        plugin: Any = fabric.strategy.precision
        _refuse_unsupported(fabric)
        self._fabric = fabric
        self._stateful: dict[str, Any] = {}  # the objects of the latest save or load
        dtype = dtype_named(plugin.precision)
        self._logger = next((logger for logger in fabric.loggers if logger.log_dir), None)
        directory = None if self._logger is None else self._logger.log_dir
        self._set_up(model, dtype, options, scaler=getattr(plugin, "scaler", None), directory=directory, together=True)
        if getattr(plugin, "scaler", None) is not None:
            self._replace(plugin, "scaler", self.scaler)
        else:  # fp16 weights need a scale, and a skipped batch must not be applied
            self._patch(fabric, "backward", self._backward)
            self._patch(plugin, "unscale_gradients", lambda _, optimizer: self.scaler.unscale_(optimizer))
            self._patch(plugin, "optimizer_step", self._optimizer_step)
        self._patch(plugin, "convert_module", self._convert_module)
        self._patch(plugin, "convert_input", self._convert_input)
        self._patch(plugin, "forward_context", self._forward_context)
        self._patch(fabric.strategy, "setup_module", self._setup_module)
        self._patch(fabric, "save", self._save)
        self._patch(fabric, "load", self._load)
        self._patch(fabric, "log_dict", lambda log, metrics, step=None: log(self._with_counters(metrics), step))

    def _convert_module(self, original: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        """The first thing that ``setup`` does to a module; :meth:`_setup_module` is the last."""
        if not self._holds(module):
            return original(module)
        self._stop()
        with self._record.masters.narrowing(module):
            return original(module)

    def _setup_module(self, original: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        wrapped = original(module)
        if self._holds(module):
            if (wrapper := wrapper_of(wrapped)) is not None and not self._is_whole(module):
                raise UnsupportedSetup(
                    "Under DDP the guard needs one wrapper around all that it guards, and this is only a part. Put "
                    "the parts into one module whose forward calls them, and give that to attach and to fabric.setup."
                )
            if "CSVLogger" in lightning_names(self._logger):  # by now every rank has chosen the logger's version
                _open_if_new(self._logger)
            self._start(self._model, wrapper, self._dtype)
        return wrapped

    def _convert_input(self, original: Callable[[Any], Any], inputs: Any) -> Any:
        """Fabric casts the inputs before any module sees them. That is the loop's own code, which ``""`` pins."""
        precision = self._session.precision
        if "" in precision.pins.mapping:
            return inputs
        if (step := self._session.current) is None or torch.compiler.is_compiling():
            return original(inputs)
        with nullcontext() if step.trial is None else step.casting_inputs(_INPUT_TOO_LARGE):
            return precision.batch_cast.keeping_exact(original, inputs, precision.fp32_fields, name="inputs")

    @contextmanager
    def _forward_context(self, original: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        with original(), self._loop.region():
            yield

    def _backward(self, original: Callable[..., None], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        """Not the plugin's: Fabric would take that as overridden, and refuse ``autograd.grad`` from then on."""
        original(self.scaler.scale(tensor), *args, **kwargs)

    def _optimizer_step(self, _: Callable[..., Any], optimizer: Any, **kwargs: Any) -> Any:
        result = self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        return result

    def _save(self, original: Callable[..., None], path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._note_stateful(state)
        with self._saving(path, one_file=writes_one_file(self._fabric.strategy)) as target:
            original(target, {**state, KEY: self.state_dict()}, *args, **kwargs)
        self._save_pins(self._model, folder_of(path))
        self._save_remainders(path)

    def _load(
        self, original: Callable[..., dict[str, Any]], path: Any, state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        rest = original(path, state, *args, **kwargs)
        if state is not None and KEY in rest:
            self.load_state_dict(rest.pop(KEY))
        if isinstance(state, Mapping):
            self._note_stateful(state)
            self._resumed_from(path)
        return rest

    def _note_stateful(self, state: Mapping[str, Any]) -> None:
        """Plain values, such as a step's number, would be out of date at a stop."""
        self._stateful = {name: value for name, value in state.items() if hasattr(value, "state_dict")}

    @override
    def _save_at_stop(self) -> str | None:
        if (path := self._path_at_stop()) is None:
            return None
        state = self._stateful
        if not any(isinstance(value, nn.Module) for value in state.values()):
            state = {"model": self._model, **state}
        self._fabric.save(path, state)
        return path


def _open_if_new(logger: Any) -> None:
    """A CSVLogger opens at its first row, and would then warn that it deletes what the guard has put in its folder."""
    filesystem, folder = url_to_fs(logger.log_dir)
    if not filesystem.exists(folder):  # opening deletes an earlier table
        _ = logger.experiment


def _refuse_unsupported(fabric: Fabric) -> None:
    names = lightning_names(fabric.strategy, fabric.strategy.precision)
    check_framework(names, _WAYS_OUT)
    refuse_second_guard(fabric, "log_dict")
    if fabric.world_size > 1 and not torch.distributed.is_initialized():
        raise UsageError("attach came too early: the ranks are not there yet. Call it after fabric.launch().")
    if fabric._models_setup:
        raise UsageError(
            "attach came too late: a model is set up already, and the guard must see that happen. "
            "Call it before the first fabric.setup(...), or make a new Fabric."
        )
