"""Pins on modules whose `forward` is an attribute of the instance."""

import copy
import inspect
import pickle
from functools import partial
from types import MethodType

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from amp_recipes import AmpGuard, diagnose, keep_in_fp32, remove_pins
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.pins.pins import Pins
from tests.toys import Toy, assert_same_state, fit, overflowing_mlp, regression, summary

X = torch.full((1, 4), 100.0)
EXACT = 4e5


def large():
    model = nn.Sequential(nn.Linear(4, 1, bias=False))
    nn.init.constant_(model[0].weight, 1e3)
    return model


def in_fp16(model):
    with torch.autocast("cpu", torch.float16):
        return model(X).item()


def hooked(module):
    add_hook_to_module(module, ModelHook())


def delegating(module):
    original = module.forward
    module.forward = lambda x: original(x)


def rewritten(module):
    module.forward = lambda x: F.linear(x, module.weight, module.bias)


def rebound(module):
    module.forward = MethodType(lambda self, x: F.linear(x, self.weight, self.bias), module)


def picklable(module):
    module.forward = partial(nn.Linear.forward, module)


def decorated(module):
    module.forward = torch.autocast("cpu", torch.float16)(module.forward)


def hooked_and_decorated(module):
    hooked(module)
    decorated(module)


each_way = pytest.mark.parametrize("replace", [hooked, delegating, rewritten, rebound, decorated, hooked_and_decorated])
each_order = pytest.mark.parametrize("pin_first", [False, True])


def pinned(replace, pin_first):
    model = keep_in_fp32(large(), ["0"] if pin_first else [])
    replace(model[0])
    return model if pin_first else keep_in_fp32(model, ["0"])


@each_way
@each_order
def test_a_pin_holds_and_comes_off(replace, pin_first):
    model = large()
    pins = Pins(ModuleTree(model))
    pins.apply({"0": "all"} if pin_first else {})
    replace(model[0])
    held = model[0].forward
    if not pin_first:
        pins.apply({"0": "all"})
    assert in_fp16(model) == EXACT
    pins.remove()
    assert (in_fp16(model), type(model[0])) == (torch.inf, nn.Linear)
    assert pin_first or model[0].forward == held


@each_order
@pytest.mark.parametrize(
    ("replace", "duplicate"),
    [(hooked, copy.deepcopy), (rebound, copy.deepcopy), (picklable, lambda model: pickle.loads(pickle.dumps(model)))],
)
def test_a_copy_keeps_the_pin_and_runs_its_own_weights(replace, duplicate, pin_first):
    model = pinned(replace, pin_first)
    twin = duplicate(model)
    nn.init.zeros_(model[0].weight)
    assert (in_fp16(twin), in_fp16(model)) == (EXACT, 0)


@pytest.mark.parametrize("replace", [hooked, rewritten, rebound, decorated])
def test_the_pin_takes_effect_in_compiled_code_without_a_graph_break(replace):
    torch.compiler.reset()
    replace((model := large())[0])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert in_fp16(compiled) == torch.inf
    assert in_fp16(keep_in_fp32(compiled, ["0"])) == EXACT


def test_a_pinned_module_that_sets_attributes_still_compiles():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    torch.compiler.reset()
    model = keep_in_fp32(nn.Sequential(Remembering(4, 1, bias=False)), ["0"])
    model.load_state_dict(large().state_dict())
    assert in_fp16(torch.compile(model, backend="aot_eager", fullgraph=True)) == model[0].last == EXACT


@each_order
def test_the_pin_outlives_the_hook_and_the_signature_stays(pin_first):
    model = pinned(hooked, pin_first)
    assert list(inspect.signature(model[0].forward).parameters) == ["input"]
    assert list(inspect.signature(type(model[0]).forward).parameters) == ["self", "input"]
    remove_hook_from_module(model[0])
    assert in_fp16(model) == EXACT
    del model[0].forward
    assert in_fp16(model) == EXACT


@pytest.mark.parametrize("replace", [hooked, rebound])
def test_putting_a_method_back_adds_no_wrapper(replace):
    """Lightning does that to the model's `forward` at each step under DDP."""
    layer = pinned(replace, pin_first=False)[0]
    held = vars(layer)["forward"]
    layer.forward = layer.forward
    assert vars(layer)["forward"] == held


def test_a_compiled_method_is_still_known_as_compiled_under_a_pin():
    model = large()
    model[0].forward = torch.compile(model[0].forward, backend="eager")
    assert ModuleTree(keep_in_fp32(model, ["0"])).compiled == ["0"]
    assert in_fp16(model) == EXACT


def test_a_subclass_that_was_put_on_top_of_a_pin_stays():
    model = keep_in_fp32(large(), ["0"])
    weight_norm(model[0])
    rewritten(model[0])
    assert in_fp16(model) == pytest.approx(EXACT)


def test_a_method_other_than_forward_is_pinned_too():
    class Encoder(nn.Sequential):
        def encode(self, x):
            raise NotImplementedError

    model = Encoder(*large())
    model.encode = lambda x: x @ model[0].weight.T
    assert in_fp16(keep_in_fp32(model, {"": "own"}).encode) == EXACT


@each_order
def test_a_pin_holds_inside_the_autocast_that_prepare_adds(pin_first):
    layer = keep_in_fp32(large()[0], [""] if pin_first else [])
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        layer = accelerator.prepare(layer)
        if not pin_first:
            assert layer(X).item() != EXACT
            keep_in_fp32(layer, [""])
        assert layer(X).item() == EXACT
        assert accelerator.unwrap_model(layer, keep_fp32_wrapper=False)(X).item() == EXACT
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.cpu_only("accelerate empties the device's cache, which the simulated one lacks")
def test_offloaded_half_precision_weights_are_pinned():
    model = cpu_offload(large().half(), execution_device=torch.device("cpu"))
    assert model(X.half()).item() == torch.inf
    keep_in_fp32(model, ["0"])
    assert [model(X.half()).item() for _ in range(2)] == [EXACT, EXACT]


@each_way
def test_diagnose_finds_the_pin_and_leaves_none(replace):
    replace((model := large())[0])

    def step():
        with torch.autocast("cpu", torch.float16):
            return model(X)

    incident = diagnose(model, step)
    assert (incident.cause, 'keep_in_fp32(model, ["0"])' in incident.message) == ("precision", True)
    assert in_fp16(model) == torch.inf


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_the_guard_cures_a_hooked_model_as_it_does_a_plain_one(precision):
    class Custom(nn.Linear):
        """The attributes of a user's own class are rolled back with each replay."""

    def make():
        net = overflowing_mlp()
        net[0].__class__ = Custom
        return Toy(net, regression())

    plain, model, guard = make(), make(), AmpGuard()
    for layer in model.net:
        hooked(layer)
    fit(plain, AmpGuard(), precision=precision)
    fit(model, guard, precision=precision)
    assert summary(guard) == [(0, "precision", "net.0", "pinned")]
    assert_same_state(model, plain)
    assert type(remove_pins(model).net[0]) is Custom
