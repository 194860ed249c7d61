"""The precision of one run: its pins, its master weights and its loss scale."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_recipes.audit.store import Original
from amp_recipes.distributed.ranks import warn
from amp_recipes.numerics import kinds
from amp_recipes.numerics.finite import HALF_DTYPES, dtype_name, is_dense
from amp_recipes.numerics.module_tree import ModuleTree, Scope, merge_pins
from amp_recipes.numerics.sharding import gathered_dtypes, is_under_zero, units_of
from amp_recipes.precision.engine_scale import EngineScale
from amp_recipes.precision.loss_scale import LossScale, ScaleSettings
from amp_recipes.precision.masters import lean
from amp_recipes.precision.masters.masters import slots_in
from amp_recipes.precision.pins import regions
from amp_recipes.precision.pins.batch_cast import BatchCast
from amp_recipes.precision.pins.lasting import left_by_guards, make_lasting
from amp_recipes.precision.pins.pins import Pins
from amp_recipes.reporting.messages.phrases import listing, percent
from amp_recipes.run.options import Options
from amp_recipes.run.run_state import RunState
from amp_recipes.snapshot.gradients import match_gradient_dtypes, parameters_of
from amp_recipes.torch_hooks import private_deepspeed, private_tensors
from amp_recipes.tracing.origin import Site
from amp_recipes.tracing.suspect import Sources

T = TypeVar("T")
_SMALL_WEIGHT = 2**12  # elements; the roundings of a larger one average out


class Precision:
    """Made once the model is complete and in its dtypes.

    Args:
        dtype: The one in which the host computes.
        scale: None outside of training, and where nothing computes in fp16.
        wrap_root: As for :class:`Pins`.

    Attributes:
        masters: None unless they are asked for and the model has half-precision weights.
        brings_autocast: Whether the half-precision weights run under autocast even without a pin.
        dtypes: The half-precision dtypes in which the model computes.
    """

    def __init__(
        self,
        tree: ModuleTree,
        options: Options,
        record: RunState,
        *,
        dtype: torch.dtype,
        scale: LossScale | None,
        wrap_root: bool = True,
    ) -> None:
        self._options = options
        self._record = record
        self.scale = scale
        self.half_weight_dtypes = half_weight_dtypes(tree)
        chosen = {kinds.layer_kind(type(module)).computes_in(module) for module in tree.modules.values()}
        self.dtypes = self.half_weight_dtypes | (set(HALF_DTYPES) & {dtype, *chosen, *gathered_dtypes(tree).values()})
        master_weights = not is_under_zero(tree.root) and options.master_weights  # ZeRO has its own
        is_lean = master_weights == "auto" and torch.bfloat16 in self.half_weight_dtypes
        is_lean &= not trains_in_fp16(tree)
        record.masters.lean = is_lean
        has_masters = bool(master_weights and self.half_weight_dtypes) and not units_of(tree.root)
        self.masters = record.masters if is_lean or has_masters else None
        self.brings_autocast = has_masters and not is_lean
        self.pins = Pins(tree, masters=self.masters, wrap_root=wrap_root)
        self.batch_cast = BatchCast(keeps_whole_numbers=options.may_pin)
        for module in tree.modules.values():
            private_tensors.widen_metric_states(module)  # for good, since narrowing them again would corrupt their sums
        self._chosen = tree.resolve(options.fp32_modules)
        if (share := self.pins.share(self._chosen)) > options.max_fp32_share:
            raise ValueError(
                f"fp32_modules holds {percent(share)} of the weights, above max_fp32_share={options.max_fp32_share:g}. "
                "Name fewer modules, or raise the limit."
            )
        self.follow_record()

    def follow_record(self) -> None:
        """Take the pins and the scale from the record, which an earlier run or a checkpoint may have filled."""
        record = self._record
        usable = self._options.may_pin
        ignored = [path for path in record.fp32_modules if not usable or path not in self.pins.tree.modules]
        if ignored:
            reason = "the model has no such modules" if usable else "only AmpGuard and Fp32Fallback apply pins"
            warn(f"The stored fp32 pins of {listing(list(map(repr, ignored)))} are ignored: {reason}.")
        record.fp32_modules = {path: scope for path, scope in record.fp32_modules.items() if path not in ignored}
        if not usable:
            record.companion_pins = {}
        inherited = left_by_guards(ModuleTree(self.pins.tree.root)) if usable else {}
        of_unknown_need = bool(self._chosen or inherited.keys() - record.fp32_modules.keys())
        self.pin(merge_pins(inherited, self._chosen), without_tf32=of_unknown_need)
        if self.scale is not None and record.loss_scale is not None:
            self.scale.load_state_dict(record.loss_scale)

    @property
    def fp32_fields(self) -> list[str]:
        """The fields of the batch that the host's cast leaves alone."""
        return self._record.fp32_fields

    @property
    def meets_fp32(self) -> bool:
        """Whether fp32 values meet the half-precision weights in this step, even without a pin."""
        return self.brings_autocast or self.batch_cast.is_wide

    def needs_masters(self, optimizer: Optimizer) -> bool:
        """Whether masters stand in for its weights. A loss scale needs them, since it is taken off in fp32."""
        if self._record.masters.lean:
            if not trains_half_weights(optimizer):
                return False
            return self.scale is not None or not (lean.suits(optimizer) or lean.moves_weights_outside_step(optimizer))
        return self.masters is not None

    def originals(self, batch: Iterable[Tensor]) -> list[Original]:
        """What was rounded before the step: the fields of its ``batch``, and small weights such as frequencies."""
        narrow = (field for field in self.batch_cast.fields(batch) if field.tensor.dtype == field.dtype)
        found = [Original(field.tensor, field.exact, Sources(field.dtype, fields=(field.name,))) for field in narrow]
        tree = self.pins.tree
        masters = self._record.masters
        for slot, tensor in slots_in(tree.root) if self.masters is not None else ():
            if tensor.dtype in HALF_DTYPES and is_dense(tensor) and 0 < tensor.numel() <= _SMALL_WEIGHT:
                sources = Sources(tensor.dtype, (Site(tree.path_of(slot[0]) or "", f"the cast of {slot[1]}"),))
                found.append(Original(tensor, partial(masters.value, tensor, slot), sources))
        return found

    def pin(self, further: Mapping[str, Scope], fields: Iterable[str] = (), *, without_tf32: bool = False) -> None:
        """Add pins. Those of a companion that no step has run yet wait for it."""
        record = self._record
        tree = self.pins.tree
        record.without_tf32 |= without_tf32
        self.pins.keeps_tf32 = not record.without_tf32
        record.fp32_fields = list(dict.fromkeys([*self.fp32_fields, *fields]))
        pins = merge_pins(record.all_pins(), further)
        present = {path: scope for path, scope in pins.items() if path in tree.modules}
        record.fp32_modules = tree.by_owner(present).get(None, {})
        record.companion_pins = {path: scope for path, scope in pins.items() if path not in record.fp32_modules}
        self.pins.apply(present)
        record.fp32_share = self.pins.share()

    def set_companion(self, name: str, module: nn.Module | None) -> None:
        """Give a companion the pins that are its due, or with None let it go."""
        self.pins.set_companion(name, module)
        if module is not None:
            self._record.companions[name] = module
        if self._record.all_pins():
            self.pin({})

    def keep_only(self, pins: Mapping[str, Scope], fields: Iterable[str], without_tf32: bool) -> None:
        """Go back to earlier pins and fields."""
        self._record.fp32_modules = {}
        self._record.companion_pins = {}
        self._record.fp32_fields = []
        self._record.without_tf32 = without_tf32
        self.pin(pins, fields)

    def step_arguments(self, arguments: T) -> T:
        """In fp32, if the step's own code is pinned."""
        return regions.cast(arguments) if "" in self.pins.mapping else arguments

    def save_scale(self) -> None:
        """Bring the record up to date, which reads from the device."""
        if self.scale is not None:
            self._record.loss_scale = self.scale.state_dict()

    def keep_pins(self) -> None:
        """Make the pins so far the model's own, for a guard that stays open after its run."""
        if self.pins.mapping:
            make_lasting(self.pins)
            self.pin({})

    def remove(self, *, keep_pins: bool) -> None:
        """Leave the model as it would be without the guard, but for its pins if they are to be kept."""
        self.save_scale()
        if keep_pins:
            make_lasting(self.pins)
        else:
            self.pins.remove()
        self._record.masters.move_to_host()
        match_gradient_dtypes(self.pins.tree.root.parameters())


def half_weight_dtypes(tree: ModuleTree) -> set[torch.dtype]:
    weights = (weight for module in tree.root.modules() for weight in kinds.telling_weights(module))
    return {weight.dtype for weight in weights} & set(HALF_DTYPES)


def trains_half_weights(optimizer: Optimizer) -> bool:
    return any(weight.dtype in HALF_DTYPES and weight.requires_grad for weight in parameters_of([optimizer]))


def trains_in_fp16(tree: ModuleTree) -> bool:
    weights = (weight.dtype for weight in tree.root.parameters() if weight.requires_grad)
    return torch.float16 in (*weights, *gathered_dtypes(tree).values())


def make_loss_scale(model: Any, options: Options, dtype: torch.dtype, scaler: GradScaler | None) -> LossScale | None:
    """Follow the host's ``scaler``. Without one, the guard itself scales the loss of a run in fp16."""
    if private_deepspeed.is_engine(model):
        if options.scale_settings != ScaleSettings():
            warn("The loss scale's settings are ignored: DeepSpeed takes them from the fp16 section of its config.")
        is_scaled = model.fp16_enabled() and private_deepspeed.inner_optimizer(model) is not None
        return EngineScale(model) if is_scaled else None
    if scaler is not None:
        is_scaled = scaler.is_enabled()
    else:
        is_scaled = options.scales_half_weights and (dtype == torch.float16 or trains_in_fp16(ModuleTree(model)))
    if is_scaled:
        return LossScale(options.scale_settings, scaler)
    if options.scale_settings != ScaleSettings():
        warn(f"The loss scale's settings are ignored: this run, in {dtype_name(dtype)}, has no loss scale.")
    return None
