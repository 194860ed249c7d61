"""The ``save_pretrained`` of a pinned model."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.precision.pins.modes import mode_of, pins_of
from amp_recipes.precision.pins.pin_file import write_beside_weights

_COMPUTE_DTYPE = "bnb_4bit_compute_dtype"


def saving_pins_too(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the method of transformers, PEFT and diffusers, so that what it saves works with or without the pins."""

    @functools.wraps(save_pretrained)
    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        pins = pins_of(self)
        mode = mode_of(self)
        # While a guard is open, a merge takes the pin of an adapter away, but not the need for it.
        if not pins and (mode is None or mode.on_cast is not None):
            return save_pretrained(self, *args, **kwargs)
        with _claiming_fp32(self):
            result = save_pretrained(self, *args, **kwargs)
        folder = args[0] if args else kwargs.get("save_directory")
        if isinstance(folder, str | os.PathLike) and kwargs.get("is_main_process", True):
            write_beside_weights(folder, pins)
        return result

    return wrapper


@contextmanager
def _claiming_fp32(model: nn.Module) -> Iterator[None]:
    """``from_pretrained`` loads in the config's dtype, which a save takes from ``model.dtype``. fp32 needs no pin."""
    configs: Iterator[Any] = (vars(module).get("config") for module in model.modules())
    with ExitStack() as stack:
        for config in {id(each): each for each in configs if hasattr(each, "sub_configs")}.values():
            stack.callback(setattr, config, "dtype", config.dtype)
            config.dtype = torch.float32
        if hasattr(quantization := getattr(vars(model).get("config"), "quantization_config", None), _COMPUTE_DTYPE):
            stack.callback(setattr, quantization, _COMPUTE_DTYPE, getattr(quantization, _COMPUTE_DTYPE))
            setattr(quantization, _COMPUTE_DTYPE, torch.float32)
            # A quantized model is loaded in the dtypes of its file, whatever its config says.
            for weight in model.parameters():
                if weight.dtype in HALF_DTYPES and is_dense(weight):
                    stack.callback(setattr, weight, "data", weight.data)
                    weight.data = weight.data.cpu().float()
        kind: Any = type(model)
        if isinstance(getattr(kind, "dtype", None), property):
            stack.callback(object.__setattr__, model, "__class__", kind)
            object.__setattr__(model, "__class__", _with_fp32_dtype(kind))
        yield


@functools.cache
def _with_fp32_dtype(kind: Any) -> type:
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (kind,), {"__module__": kind.__module__, "dtype": torch.float32})
