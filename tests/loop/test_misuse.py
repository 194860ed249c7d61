"""A loop that leaves something unprotected gets an error or a warning that names the remedy."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import Guard
from amp_recipes.incident import UsageError
from tests.loop.loops import BF16, FP16, FP32, adam, batches, guarded, mlp, no_false_alarm, passes, sgd, train, trained
from tests.toys import DEVICE, assert_same_state

pytestmark = no_false_alarm

UPDATES = {
    "SGD.step": lambda guard, optimizer: optimizer.step(),
    "scaler.step": lambda guard, optimizer: guard.scaler.step(optimizer),
    "scaler.unscale_": lambda guard, optimizer: guard.scaler.unscale_(optimizer),
    "scaler.update": lambda guard, optimizer: guard.scaler.update(),
}
BACKWARDS = {
    "method": lambda loss: loss.backward(),
    "function": torch.autograd.backward,
    "another scaler": lambda loss: torch.amp.GradScaler(DEVICE.type, 8.0).scale(loss).backward(),
}


@pytest.mark.parametrize("nan_in", [(), [0]], ids=["healthy", "failing"])
@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("call", UPDATES)
def test_an_update_inside_the_function_is_refused_before_it_changes_a_weight(call, dtype, nan_in):
    def whole_step(x, y):
        passes(guard, model)(x, y)
        UPDATES[call](guard, optimizer)

    guard = guarded(model := mlp(), dtype)
    optimizer = sgd(model)
    with pytest.raises(UsageError, match=f"{call} was called inside a protected function"):
        guard.run(whole_step, *batches(nan_in=nan_in)[0])
    assert_same_state(model, mlp())


def test_an_update_of_another_model_inside_the_function_is_refused():
    def whole_step(x, y):
        passes(guard, nn.Sequential(model, head))(x, y)
        optimizer.step()

    guard, head = guarded(model := mlp(), BF16), nn.Linear(2, 2).to(DEVICE)
    optimizer = sgd(head)
    guard.run(whole_step, *batches()[0])
    with pytest.raises(UsageError, match="inside a protected function"):
        guard.run(whole_step, *batches()[1])


@pytest.mark.parametrize("backward", BACKWARDS)
def test_a_backward_pass_that_bypasses_the_scaler_is_refused(backward):
    guard = guarded(model := mlp())
    with pytest.raises(UsageError, match=r"bypasses the loss scale.*guard\.scaler\.scale\(loss\)"):
        guard.run(lambda x, y: BACKWARDS[backward](F.mse_loss(model(x), y)), *batches()[0])
    assert all(weight.grad is None for weight in model.parameters())


def test_an_unscaled_pass_that_reaches_no_weight_is_no_misuse():
    def cached_gradient(x):
        embeddings = model(x)
        detached = embeddings.detach().requires_grad_()
        detached.square().sum().backward()
        guard.scaler.scale((embeddings * detached.grad).sum()).backward()

    guard = guarded(model := mlp())
    guard.run(cached_gradient, batches()[0][0])
    assert guard.incidents == [] and model[0].weight.grad.any()


@pytest.mark.parametrize(
    ("weights", "dtype", "left_out"), [(FP32, FP16, "loss scale"), (FP16, FP16, "loss scale"), (BF16, BF16, "master")]
)
def test_a_direct_step_that_leaves_out_the_scale_or_the_masters_is_refused(weights, dtype, left_out):
    guard = guarded(model := mlp().to(weights), dtype, master_weights=True)
    guard.run(passes(guard, model), *batches(dtype=weights)[0])
    with pytest.raises(UsageError, match=f"SGD.step was called directly, which leaves out the guard's {left_out}"):
        sgd(model).step()
    guard.close()
    assert_same_state(model, mlp().to(weights))


def test_a_step_through_another_scaler_is_refused():
    guard, other = guarded(model := mlp()), torch.amp.GradScaler(DEVICE.type)
    other.scale(guard.run(passes(guard, model), *batches()[0]))
    with pytest.raises(UsageError, match=r"guard\.scaler\.step"):
        other.step(sgd(model))


def test_a_forgotten_update_of_the_scaler_is_an_error_as_it_is_without_the_guard():
    guard = guarded(model := mlp())
    optimizer = sgd(model)
    with pytest.raises(RuntimeError, match="unscale_"):
        for batch in batches():
            guard.run(passes(guard, model), *batch)
            guard.scaler.step(optimizer)


@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_a_function_that_trains_another_model_warns_once(dtype):
    guard, other = guarded(mlp(), dtype), mlp()
    with pytest.warns(UserWarning, match="gave no gradient to the Guard's model") as caught:
        train(guard, other, batches())
    assert sum("gave no gradient" in str(warning.message) for warning in caught) == 1


def test_a_function_without_a_backward_pass_warns_and_points_to_evaluate():
    guard = guarded(model := mlp())
    with pytest.warns(UserWarning, match=r"guard\.evaluate"):
        guard.run(model, batches()[0][0])


def test_a_loop_with_no_protected_function_warns_and_trains_as_with_torchs_scaler():
    guard = guarded(model := mlp())
    guard.protect = lambda function: function
    with pytest.warns(UserWarning, match="outside any protected function"):
        train(guard, model, batches(nan_in=[3]))
    assert guard.scaler.get_scale() == 512
    guard.close()
    assert_same_state(model, trained(mlp(), batches(without=[3])))


def test_a_bare_loop_that_never_calls_the_guard_warns():
    guard = guarded(model := mlp(), BF16)
    model(batches()[0][0]).sum().backward()
    with pytest.warns(UserWarning, match="outside any protected function"):
        sgd(model).step()
    assert guard.incidents == []


def test_an_argument_with_a_graph_warns():
    guard = guarded(model := mlp())
    x, y = batches()[0]
    with pytest.warns(UserWarning, match="The argument x comes with a graph"):
        guard.run(passes(guard, model), x.requires_grad_() * 2, y)


USES = {
    "run": lambda guard, model: guard.run(passes(guard, model), *batches()[0]),
    "evaluate": lambda guard, model: guard.evaluate(model, batches()[0][0]),
    "autocast": lambda guard, model: guard.autocast().__enter__(),
    "scale": lambda guard, model: guard.scaler.scale(torch.ones((), device=DEVICE)),
    "unscale_": lambda guard, model: guard.scaler.unscale_(adam(model)),
    "step": lambda guard, model: guard.scaler.step(adam(model)),
    "update": lambda guard, model: guard.scaler.update(),
    "load_state_dict": lambda guard, model: guard.load_state_dict(guard.state_dict()),
    "with": lambda guard, model: guard.__enter__(),
}


@pytest.mark.parametrize("use", USES)
def test_a_closed_guard_refuses_to_work(use):
    with guarded(model := mlp()) as guard:
        train(guard, model, batches(1))
    with pytest.raises(UsageError, match="This Guard is closed"):
        USES[use](guard, model)


def test_a_model_that_is_cast_after_its_guard_was_made_is_refused():
    guard = guarded(model := mlp())
    with pytest.raises(UsageError, match="cast to half precision after its Guard was made"):
        train(guard, model.half(), batches(dtype=FP16))


@pytest.mark.simulated
def test_a_model_that_is_moved_after_its_guard_was_made_is_refused():
    guard = guarded(model := mlp().cpu())
    with pytest.raises(UsageError, match="moved to sim:0 after its Guard was made"):
        train(guard, model.to(DEVICE), batches())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": [nn.ReLU()]}, TypeError, "takes a torch.nn.Module.*got a list"),
        ({"dtype": "fp16"}, ValueError, "must be torch.float16.*got 'fp16'"),
        ({"dtype": torch.float64}, ValueError, "got torch.float64"),
        ({"patiense": 3}, TypeError, "no option 'patiense'. Did you mean patience"),
        ({"patience": 0}, ValueError, r"Guard\(patience=...\) must be"),
        ({"save_batches": 1}, ValueError, "needs a log_dir"),
        ({"log_dir": True}, TypeError, "os.PathLike object, not bool"),
        ({"fp32_modules": ["no_such"]}, ValueError, "no_such"),
        ({"min_scale": 8, "max_scale": 4}, ValueError, "min_scale=8 is above max_scale=4"),
    ],
)
def test_a_bad_argument_is_refused_with_what_is_valid(arguments, error, message):
    with pytest.raises(error, match=message):
        Guard(**{"model": mlp(), **arguments})


@pytest.mark.parametrize("method", ["protect", "run", "evaluate"])
def test_a_result_in_place_of_a_function_is_refused(method):
    with pytest.raises(TypeError, match=r"takes a function and its arguments.*got a Tensor"):
        getattr(guarded(mlp()), method)(torch.ones(()))


def test_settings_of_a_scale_that_does_not_exist_warn():
    with pytest.warns(UserWarning, match="in bf16, has no loss scale"):
        guard = Guard(mlp(), dtype=BF16, init_scale=8)
    assert (guard.scaler.is_enabled(), guard.scaler.get_scale()) == (False, 1.0)
