"""Half-precision state that a rule of the user's nudges, against the same rule in fp32."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from amp_recipes import Guard
from tests.toys import DEVICE, assert_same_state, summary

RATE = 0.002
STEPS = 70


def assign_data(average, weight):
    average.data = (1 - RATE) * average.data + RATE * weight.data


def by_index(average, weight):
    average[weight > average] += RATE


RULES = {
    "lerp_": lambda average, weight: average.lerp_(weight, RATE),
    "data": lambda average, weight: average.data.mul_(1 - RATE).add_(weight.data, alpha=RATE),
    "difference": lambda average, weight: average.sub_(RATE * (average - weight)),
    "copy_": lambda average, weight: average.detach().copy_((1 - RATE) * average + RATE * weight),
    "through fp32": lambda average, weight: average.copy_(average.float().lerp(weight.float(), RATE).to(average)),
    "foreach": lambda average, weight: torch._foreach_lerp_([average], [weight], RATE),
    "out": lambda average, weight: torch.lerp(average, weight, RATE, out=average),
    "assignment": assign_data,
    "index": by_index,
}


class Averaged(nn.Module):
    """The average starts 1 below the weights, which do not move."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(4, 4, bias=False)
        self.net.weight.data.uniform_(2, 3).copy_(self.net.weight.detach().bfloat16())
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        self.average.weight.sub_(1)

    def forward(self, x):
        return self.net(x) - x @ self.average.weight.data.T


class Router(nn.Module):
    """Its bias is nudged in the forward pass."""

    def __init__(self, replaces=False):
        super().__init__()
        self.net = nn.Linear(4, 4)
        self.register_buffer("bias", torch.ones(4))
        self.replaces = replaces

    def forward(self, x):
        if self.replaces:
            self.bias = self.bias + RATE
        else:
            self.bias += RATE
        return self.net(x) + self.bias


def train(model, after=lambda: None, *, dtype=torch.bfloat16, steps=STEPS, nan_in=(), state=None, **options):
    """Return the guard. In fp32 it has nothing to do."""
    model.to(DEVICE, dtype)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)
    with Guard(model, dtype=dtype, **options) as guard:
        if state is not None:
            guard.load_state_dict(state)
        for step in range(steps):
            x = torch.eye(4).mul(torch.nan if step in nan_in else 1).to(DEVICE, dtype)
            optimizer.zero_grad()
            guard.run(lambda x: guard.scaler.scale(model(x).float().mean() / 64).backward(), x)
            guard.scaler.step(optimizer)
            guard.scaler.update()
            with torch.no_grad():
                after()
    return guard


def averaged(rule, **options):
    model = Averaged()
    return model, train(model, lambda: rule(model.average.weight, model.net.weight), **options)


def assert_near(half, wide):
    """The first few updates come before the guard has seen them. Those of the whole run are 0.13."""
    torch.testing.assert_close(half.cpu().float(), wide.cpu(), rtol=0, atol=0.02)


@pytest.mark.parametrize("name", RULES)
def test_an_average_follows_fp32_and_is_an_ordinary_tensor_afterwards(name):
    model, guard = averaged(RULES[name])
    assert_near(model.average.weight, averaged(RULES[name], dtype=torch.float32)[0].average.weight)
    assert [each[1:] for each in summary(guard)] == [("rounding", "average", "pinned")]
    assert (type(model.average.weight), model.average.weight.dtype) == (nn.Parameter, torch.bfloat16)
    assert guard.fp32_modules == {}


def test_an_average_in_fp16_is_cured():
    def rule(average, weight):
        average.lerp_(weight, RATE / 8)

    model, _ = averaged(rule, dtype=torch.float16)
    wide, _ = averaged(rule, dtype=torch.float32)
    torch.testing.assert_close(model.average.weight.float(), wide.average.weight, rtol=0, atol=0.003)


def test_torchs_averaged_model_and_a_dict_of_tensors_are_cured():
    def run(dtype):
        def after():
            model.swa.update_parameters(model.net if model.swa.n_averaged else model.average)
            model.shadow["w"] = (1 - RATE) * model.shadow["w"] + RATE * model.net.weight

        model = Averaged()
        model.swa = AveragedModel(model.average, multi_avg_fn=get_ema_multi_avg_fn(1 - RATE))
        model.shadow = {"w": model.average.weight.to(DEVICE, dtype, copy=True)}
        train(model, after, dtype=dtype)
        return torch.stack([model.swa.module.weight, model.shadow["w"]])

    assert_near(run(torch.bfloat16), run(torch.float32))


@pytest.mark.parametrize("replaces", [False, True])
def test_a_routers_bias_is_cured_and_a_skipped_batch_does_not_nudge_it(replaces):
    clean, dirty = Router(replaces), Router(replaces)
    states = [train(clean).state_dict(), train(dirty, steps=STEPS + 2, nan_in=[40, 50]).state_dict()]
    assert_near(clean.bias, torch.full((4,), 1 + STEPS * RATE))
    assert type(clean.bias) is torch.Tensor and torch.equal(clean.bias, dirty.bias)
    assert torch.equal(*(state["remainders"]["bias"] for state in states))


def test_a_resumed_run_goes_on_with_the_exact_values():
    whole, resumed = Router(), Router()
    expected = train(whole).state_dict()
    state = train(resumed, state=train(resumed, steps=40).state_dict(), steps=STEPS - 40).state_dict()
    assert torch.equal(whole.bias, resumed.bias) and len(state["incidents"]) == 1
    assert torch.equal(state["remainders"]["bias"], expected["remainders"]["bias"])


def test_the_statistics_of_a_batch_norm_with_a_low_momentum_are_cured():
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.001), nn.Linear(4, 4))
    train(model, steps=130)
    assert_near(model[0].running_var, torch.full((4,), 0.25 + 0.75 * 0.999**130))


@pytest.mark.parametrize(
    "rule",
    [
        lambda average, weight: average.lerp_(weight, 0.5),
        lambda average, weight: average.copy_(weight),
        lambda *_: None,
    ],
    ids=["moves", "copied", "teacher"],
)
def test_state_that_loses_little_is_left_as_it_is(rule):
    model, guard = averaged(rule)
    assert guard.incidents == []
    assert_same_state(model, averaged(rule, audit_every=0)[0])


USES = {
    "writes through data after autograd has saved it": lambda t: t.data.mul_(0.5).add_(0.5),
    "prints it": lambda t: f"{t!r} {t * 2}",
    "formats it": lambda t: f"{t.data if isinstance(t, nn.Parameter) else t:.3f} {t * 2:.3f}",
    "copies a number into it": lambda t: (t.copy_(0.5), t.copy_(other=torch.tensor(0.25))),
    "makes a parameter of it": lambda t: isinstance(nn.Parameter(t), nn.Parameter),
    "gives a list of factors by name": lambda t: torch._foreach_lerp_([t, t], [t * 0, t * 0], weight=[0.5, 0.5]),
    "uses it under vmap": lambda t: torch.vmap(lambda x: x * t)(t.new_ones(3)),
}


@pytest.mark.parametrize("name", USES)
def test_code_that_uses_watched_state_runs_as_it_does_unwatched(name):
    def run(**options):
        def hook(module, inputs, output):
            with torch.no_grad():
                model.shift.fill_(1).mul_(0.5)  # so that it is followed from the fifth step on
                model.gain.data.mul_(1)
            output = output * model.gain * model.shift if "autograd" in name else output
            with torch.no_grad():
                seen.extend(str(USES[name](state)) for state in (model.gain, model.shift))
            return output

        model, seen = nn.Linear(4, 4), []
        model.gain = nn.Parameter(torch.tensor(1.0), requires_grad=False)
        model.register_buffer("shift", torch.tensor(1.0))
        model.register_forward_hook(hook)
        assert train(model, steps=9, **options).incidents == []
        return seen

    assert run() == run(audit_every=0)


def test_without_master_weights_a_stall_is_only_reported():
    model, guard = averaged(RULES["lerp_"], master_weights=False)
    assert [each[1:] for each in summary(guard)] == [("rounding", "average", "reported")]
    assert torch.equal(model.average.weight.cpu().float(), Averaged().average.weight)


def test_what_is_saved_or_copied_during_the_run_is_ordinary():
    def after():
        RULES["lerp_"](model.average.weight, model.net.weight)
        torch.save({"state": model.state_dict(), "weight": model.average.weight}, saved := io.BytesIO())
        loaded = torch.load(io.BytesIO(saved.getvalue()), "cpu", weights_only=True)
        copied = copy.deepcopy(model.average).weight
        kinds.add((type(loaded["state"]["average.weight"]), type(loaded["weight"]), type(copied)))

    kinds = set()
    model = Averaged()
    assert train(model, after, steps=20).incidents
    assert kinds == {(torch.Tensor, nn.Parameter, nn.Parameter)}


@pytest.mark.cpu_only("it compiles")
def test_the_average_of_a_compiled_model_is_cured_with_one_more_compilation():
    graphs = []
    model = Averaged()
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    try:
        train(model, lambda: RULES["data"](model.average.weight, model.net.weight))
    finally:
        torch.compiler.reset()
    assert_near(model.average.weight, averaged(RULES["data"], dtype=torch.float32)[0].average.weight)
    assert len(graphs) <= 2


def test_a_watched_tensor_may_grow_in_place():
    class Prototypes(nn.Linear):
        def forward(self, x):
            self.centres.lerp_(torch.randn_like(self.centres), 0.5)
            return super().forward(x)

    def grow():
        if next(steps) == 60:
            model.centres.data = model.centres.repeat(2)

    model = Prototypes(4, 4)
    model.register_buffer("centres", torch.zeros(4))
    steps = itertools.count()
    assert train(model, grow, steps=100).incidents == [] and model.centres.shape == (8,)
