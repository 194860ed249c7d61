"""`diagnose` gives no false all-clear, and names the code that failed in a backward pass."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import SequenceClassifierOutput

from amp_recipes import UsageError, diagnose
from tests.toys import Apply, assert_same_state, is_traced, mlp, overflowing_mlp, short_of_memory

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error:diagnose found nothing")


def step_of(model, finish=lambda loss, out: loss):
    def step():
        with torch.autocast("cpu", dtype=torch.float16):
            out = model(X)
        return finish(out.float().square().mean(), out)

    return step


ENDINGS = {
    "dict": lambda loss, out: {"logits": out, "loss": loss},
    "dict of losses": lambda loss, out: {"boxes": out.detach().float().mean().requires_grad_(), "classes": loss},
    "tuple": lambda loss, out: (loss, out),
    "transformers": lambda loss, out: SequenceClassifierOutput(loss=loss, logits=out),
    "loss of each sample": lambda loss, out: SimpleNamespace(loss=out.float().square().mean(1)),
    "auxiliary loss": lambda loss, out: {"loss": out.detach().float().mean().requires_grad_(), "aux_loss": loss},
    "backward": lambda loss, out: loss.backward(),
    "backward, and the loss": lambda loss, out: (loss.backward(), loss),
    "backward, and a float": lambda loss, out: (loss.backward(), loss.item())[1],
    "scaled backward": lambda loss, out: torch.amp.GradScaler("cpu", 2.0**30).scale(loss).backward(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_both_passes_are_checked_however_the_step_ends(ending):
    def found(model):
        incident = diagnose(model, step_of(model, ENDINGS[ending]))
        assert all(weight.grad is None for weight in model.parameters())
        return incident and (incident.cause, incident.module, incident.phase)

    assert found(mlp()) is None
    assert found(overflowing_mlp()) == ("precision", "0", "forward")
    assert found(mlp(Apply(lambda x: (0 * x).sqrt()))) == ("math", "1", "backward")


def test_gradients_are_checked_before_the_step_measures_and_clears_them():
    def finish(loss, _):
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        model.zero_grad()
        return norm

    model = mlp(Apply(lambda x: (0 * x).sqrt()))
    incident = diagnose(model, step_of(model, finish))
    assert (incident.cause, incident.module, incident.phase) == ("math", "1", "backward")


@pytest.mark.parametrize("wrap", [lambda x, _: x, lambda x, out: (x, out), lambda x, out: {"loss": x, "out": out}])
def test_a_loss_that_is_returned_as_a_float_is_checked(wrap):
    model = mlp()
    incident = diagnose(model, step_of(model, lambda loss, out: wrap((-loss).log().item(), out)))
    assert (incident.cause, incident.op) == ("math", "log")
    model = overflowing_mlp()
    incident = diagnose(model, step_of(model, lambda loss, out: wrap(loss.item(), out.argmax())))
    assert (incident.cause, incident.module) == ("precision", "0")


@pytest.mark.parametrize("ending", ["dict", "backward"])
def test_a_weight_outside_the_model_is_checked_and_keeps_its_gradient(ending):
    model, temperature = mlp(), nn.Parameter(torch.zeros(()))
    temperature.grad = torch.tensor(3.0)
    incident = diagnose(model, step_of(model, lambda loss, out: ENDINGS[ending](loss + temperature.sqrt(), out)))
    assert (incident.cause, incident.op, temperature.grad) == ("math", "sqrt", 3.0)


def test_an_fp16_weight_at_minus_inf_is_no_all_clear():
    table = nn.Embedding(8, 4)
    table.weight.data[7] = -1e5
    with pytest.warns(UserWarning, match="weight holds -inf"):
        assert diagnose(table.half(), torch.no_grad()(lambda: table(torch.tensor([1])))) is None


@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_that_updates_is_refused_before_it_does(scaled):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 8.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    update = (lambda: scaler.step(optimizer)) if scaled else optimizer.step
    step = step_of(model, lambda loss, _: (scaler.scale(loss).backward(), update()))
    with pytest.raises(UsageError, match="before the update"):
        diagnose(model, step)
    assert_same_state(model, mlp())
    step()
    assert not torch.equal(model[0].weight, mlp()[0].weight)


@pytest.mark.parametrize(("name", "value"), [("1.unused", torch.nan), ("1.running_var", torch.inf)])
def test_non_finite_state_is_reported_though_the_step_is_finite(name, value):
    model = mlp(nn.BatchNorm1d(16)).eval()
    model[1].unused = nn.Parameter(torch.ones(2))
    model.state_dict()[name][0] = value
    assert step_of(model)().isfinite()
    incident = diagnose(model, step_of(model))
    assert (incident.cause, incident.module, name in incident.message) == ("state", "1", True)


def test_a_mask_and_a_running_minimum_are_no_fault():
    model = mlp()
    model.register_buffer("mask", torch.tensor(-torch.inf))
    model.register_buffer("lowest", torch.tensor(torch.inf))
    assert diagnose(model, step_of(model)) is None


def test_adam_in_fp16_is_named_before_and_after_its_update():
    def step():
        return model(X.half()).float().square().mean()

    model = mlp().half()
    with pytest.warns(UserWarning, match="update was not checked.*Adam.*master weights"):
        assert diagnose(model, step) is None
    (1e-3 * step()).backward()
    torch.optim.Adam(model.parameters()).step()
    incident = diagnose(model, step)
    assert (incident.cause, "Adam" in incident.message) == ("state", True)


@pytest.mark.parametrize(
    ("make", "make_step", "gap"),
    [
        (overflowing_mlp, lambda model: lambda: model(X).sum(), "Nothing ran in half precision"),
        (nn.Tanh, lambda model: lambda: model(X), "Nothing ran in half precision"),
        (mlp, lambda model: step_of(model, lambda loss, out: out), "backward pass was not checked"),
        (mlp, lambda model: step_of(model, lambda loss, out: loss.item()), "backward pass was not checked"),
        (mlp, lambda model: step_of(model, lambda loss, out: loss.detach()), "backward pass was not checked"),
        (mlp, lambda model: step_of(model, lambda loss, out: (out.sum(1), loss)), "not all of it"),
        (mlp, lambda model: step_of(model, lambda loss, out: (loss.backward(), out.sum())), "not all of it"),
        (mlp, lambda model: step_of(model, lambda loss, out: None), "returned no tensor"),
        (lambda: mlp(short_of_memory(is_traced)), step_of, "Memory was short"),
    ],
)
def test_what_could_not_be_checked_is_said(make, make_step, gap):
    model = make()
    with pytest.warns(UserWarning, match=gap) as said:
        assert diagnose(model, make_step(model)) is None
    assert [warning.filename for warning in said] == [__file__]


def test_inference_needs_no_loss():
    model = mlp()
    assert diagnose(model, torch.no_grad()(step_of(model, lambda loss, out: out))) is None


class MixesDtypes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.weight = torch.eye(16)
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight  # fails


class TakesLogarithm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.log()  # fails


class WantsFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        if gradient.dtype != torch.float32:
            raise TypeError("This kernel takes fp32.")  # fails
        return gradient


class ForgetsAutocast(torch.autograd.Function):
    @staticmethod
    def product(x):
        return x @ torch.eye(16)  # fails

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return ForgetsAutocast.product(x + 1)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(ForgetsAutocast.product(x + 1), x, gradient)


@pytest.mark.parametrize(
    ("function", "cause", "op"),
    [
        (MixesDtypes, "precision", "mm"),
        (TakesLogarithm, "math", "log"),
        (ForgetsAutocast, "precision", "mm"),
        (WantsFp32, "precision", "TypeError"),
    ],
)
def test_a_failure_in_a_custom_backward_names_its_own_op_and_line(function, cause, op):
    lines, first = inspect.getsourcelines(function)
    (line,) = (first + index for index, text in enumerate(lines) if text.endswith("# fails\n"))
    model = mlp(Apply(function.apply))
    incident = diagnose(model, step_of(model))
    assert (incident.cause, incident.module, incident.phase) == (cause, "1", "backward")
    assert (incident.op, incident.source) == (op, f"{__file__}:{line}")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_bad_gradient_in_a_checkpointed_function_leads_to_its_forward_op(reentrant):
    model = mlp(Apply(lambda x: checkpoint(lambda x: (0 * x).sqrt() + 1, x, use_reentrant=reentrant)))
    incident = diagnose(model, step_of(model, ENDINGS["backward"]))
    assert (incident.cause, incident.module, incident.op) == ("math", "1", "sqrt")


@pytest.mark.parametrize("ending", ["dict", "backward"])
def test_rounding_is_found_however_the_step_ends(ending):
    model = nn.Sequential(Apply(lambda x: ((x + 3000) @ torch.eye(4)).cos()), mlp())
    incident = diagnose(model, step_of(model, ENDINGS[ending]))
    assert (incident.cause, incident.module) == ("rounding", "0")
