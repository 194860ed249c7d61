"""The kinds of weight. Each says how it is checked, how it is copied, and what a pin means for it.

A library's tensors and layers are known by the names of their classes, so the library is never imported.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.torch_hooks import private_deepspeed, private_tensors
from amp_recipes.torch_hooks.private_fsdp import local_shard

ORDINARY_TYPES = (Tensor, nn.Parameter)


def is_dense(tensor: Tensor) -> bool:
    """Whether ``tensor`` is an ordinary block of numbers, which may be read, copied and cast as it is."""
    kind = type(tensor)
    if kind not in ORDINARY_TYPES and (
        kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        or nn.parameter.is_lazy(tensor)
        or QUANTIZED.claims(tensor)
    ):
        return False
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or private_tensors.is_implicit_zero(tensor)
    return tensor.layout is torch.strided and not special


class Kind:
    """The answers for a kind that is not known: it is not read, not copied and not cast.

    Attributes:
        can_pin: Whether a pin makes its layer compute in fp32.
    """

    can_pin = False

    def claims(self, tensor: Tensor) -> bool:
        return False

    def checked(self, tensor: Tensor) -> Tensor | None:
        """Return a dense tensor that is finite if this rank's part of ``tensor`` is, or None."""
        return None

    def traced(self, tensor: Tensor) -> list[Tensor]:
        """Return the tensors whose memory an op reads when it is given ``tensor``."""
        return []

    def copied(self, tensor: Tensor) -> Tensor | None:
        """Return the dense tensor that is copied and written back to restore ``tensor``, or None."""
        return None

    def is_widened(self, tensor: Tensor) -> bool:
        """Whether a pin holds the tensor itself in fp32."""
        return False

    def size(self, tensor: Tensor) -> int:
        """Return how many weights it stands for."""
        return tensor.numel()


class Dense(Kind):
    """A pin holds it in fp32."""

    can_pin = True

    def claims(self, tensor: Tensor) -> bool:
        return is_dense(tensor)

    def checked(self, tensor: Tensor) -> Tensor | None:
        return tensor

    def traced(self, tensor: Tensor) -> list[Tensor]:
        return [tensor]

    def copied(self, tensor: Tensor) -> Tensor | None:
        return tensor

    def is_widened(self, tensor: Tensor) -> bool:
        return True


class Absent(Kind):
    """It has no values yet. An offloaded weight leaves a meta tensor, in whose dtype accelerate loads it."""

    can_pin = True

    def claims(self, tensor: Tensor) -> bool:
        return nn.parameter.is_lazy(tensor) or (tensor.is_meta and type(tensor) in ORDINARY_TYPES)

    def is_widened(self, tensor: Tensor) -> bool:
        return not nn.parameter.is_lazy(tensor)

    def size(self, tensor: Tensor) -> int:
        return 0 if nn.parameter.is_lazy(tensor) else tensor.numel()


class Sparse(Kind):
    """An embedding's gradient, as a rule."""

    def claims(self, tensor: Tensor) -> bool:
        return tensor.is_sparse

    def checked(self, tensor: Tensor) -> Tensor | None:
        return private_tensors.sparse_values(tensor)

    def traced(self, tensor: Tensor) -> list[Tensor]:
        return [private_tensors.sparse_values(tensor)]


class Sharded(Kind):
    """Each rank checks and copies its own shard. A pin widens the gathered weight at each call."""

    can_pin = True

    def claims(self, tensor: Tensor) -> bool:
        return local_shard(tensor) is not tensor

    def checked(self, tensor: Tensor) -> Tensor | None:
        shard = local_shard(tensor)
        return kind_of(shard).checked(shard)

    def copied(self, tensor: Tensor) -> Tensor | None:
        shard = local_shard(tensor)
        return kind_of(shard).copied(shard)


class Zeros(Dense):
    """ZeRO holds its memory, and in stage 3 only a part on each rank. A pin widens it at each call."""

    def claims(self, tensor: Tensor) -> bool:
        return private_deepspeed.is_zeros(tensor)

    def checked(self, tensor: Tensor) -> Tensor | None:
        return private_deepspeed.values_here(tensor)

    def is_widened(self, tensor: Tensor) -> bool:
        return False

    def size(self, tensor: Tensor) -> int:
        return private_deepspeed.whole_size(tensor)


class Quantized(Kind):
    """bitsandbytes' packed bytes, whose dtype may be a float's. Their scales are checked, and nothing is copied."""

    can_pin = True

    def claims(self, tensor: Tensor) -> bool:
        names = _class_names(type(tensor))
        # An Int8Params holds plain numbers until it is moved to its device, and for good if it trains.
        return "bitsandbytes.Params4bit" in names or ("bitsandbytes.Int8Params" in names and tensor.dtype == torch.int8)

    def checked(self, tensor: Tensor) -> Tensor | None:
        state = getattr(tensor, "quant_state", None)
        if state is None:
            return getattr(tensor, "SCB", None)
        return state.state2.absmax if state.nested else state.absmax

    def traced(self, tensor: Tensor) -> list[Tensor]:
        return [tensor]

    def size(self, tensor: Tensor) -> int:
        state = getattr(tensor, "quant_state", None)
        return tensor.numel() if state is None else state.shape.numel()


class Float8(Kind):
    """torchao's wrappers: of float8 values with their scale, and of a weight that FSDP gathers in float8."""

    def claims(self, tensor: Tensor) -> bool:
        wrappers = ("torchao.Float8TrainingTensor", "torchao.WeightWithDynamicFloat8CastTensor")
        return not _class_names(type(tensor)).isdisjoint(wrappers)

    def checked(self, tensor: Tensor) -> Tensor | None:
        return self.traced(tensor)[0]  # a scale that is not finite has made NaN of the values too

    def traced(self, tensor: Tensor) -> list[Tensor]:
        return private_tensors.inner_tensors(tensor)


UNKNOWN = Kind()
DENSE = Dense()
QUANTIZED = Quantized()
KINDS = (Zeros(), DENSE, Absent(), Sparse(), Sharded(), QUANTIZED, Float8())  # the first that claims a tensor has it


def kind_of(tensor: Tensor) -> Kind:
    for kind in KINDS:
        if kind.claims(tensor):
            return kind
    return UNKNOWN


class Layer:
    """What a kind of weight asks of the layer that holds it. A pin gives any layer fp32 inputs, without autocast.

    Attributes:
        when_pinned: The members that the layer's class gets in place of its own.
        is_quantized: Whether its weight is packed. Its forward pass then casts its bias, in place.
        limit: Why a pin may not cure it, and what would.
    """

    when_pinned: Mapping[str, Any] = {}
    is_quantized = False
    limit = ""

    def computes_in(self, layer: Any) -> torch.dtype | None:
        """Return the dtype that the layer picks by itself, whatever its input's."""
        return None


class FourBit(Layer):
    is_quantized = True
    when_pinned: Mapping[str, Any] = {
        # The layer's own value stays in its dict, for the time after the pin.
        "compute_dtype": property(lambda _: torch.float32, lambda layer, new: vars(layer).update(compute_dtype=new))
    }

    def computes_in(self, layer: Any) -> torch.dtype | None:
        return vars(layer).get("compute_dtype")


class EightBit(Layer):
    is_quantized = True
    limit = (
        "No pin reaches it: an 8-bit layer of bitsandbytes computes in fp16, whatever it is given. "
        "Leave this layer unquantized, with llm_int8_skip_modules, or load the model in 4 bits."
    )

    def computes_in(self, layer: Any) -> torch.dtype | None:
        return torch.float16


class Float8Linear(Layer):
    """Its weight is dense, and is cast to float8 at each call. Any pin makes it a plain linear layer."""

    when_pinned: Mapping[str, Any] = {"forward": nn.Linear.forward}


PLAIN_LAYER = Layer()
FLOAT8_LINEAR = Float8Linear()
_LAYERS = {
    "bitsandbytes.Linear4bit": FourBit(),
    "bitsandbytes.Linear8bitLt": EightBit(),
    "torchao.Float8Linear": FLOAT8_LINEAR,
}
# The arguments of ops that take a view of packed bytes, which is a plain tensor.
PACKED_ARGUMENTS = {"gemm_4bit": "B", "gemv_4bit": "B", "dequantize_4bit": "A"}


def layer_kind(module_class: type) -> Layer:
    names = _class_names(module_class)
    return next((layer for name, layer in _LAYERS.items() if name in names), PLAIN_LAYER)


def telling_weights(module: nn.Module) -> list[Tensor]:
    """Return the module's own weights whose dtype is the one that it computes in."""
    weights = [weight for weight in private_tensors.own_parameters(module).values() if weight is not None]
    if layer_kind(type(module)).is_quantized:
        return [weight for weight in weights if weight.requires_grad]
    return [weight for weight in weights if not QUANTIZED.claims(weight)]


def describes_packed_bytes(kind: type) -> bool:
    """Whether objects of this class must stay in step with a quantized weight, and so are not restored either."""
    return not _class_names(kind).isdisjoint(("bitsandbytes.QuantState", "bitsandbytes.MatmulLtState"))


@functools.lru_cache(maxsize=1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
