"""What a protected function may do, and what its caller gets back."""

import sys
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from amp_recipes import keep_in_fp32
from tests.loop.loops import (
    BF16,
    FP16,
    FP32,
    batches,
    guarded,
    mlp,
    no_false_alarm,
    overflowing_mlp,
    passes,
    sgd,
    train,
    trained,
    unguarded,
)
from tests.toys import DEVICE, Apply, assert_same_state, summary

pytestmark = no_false_alarm


def pinned_by_hand(data):
    return trained(keep_in_fp32(overflowing_mlp(), ["0"]), data, unguarded)


def test_a_skipped_batch_returns_its_failed_result_detached():
    def forward_backward(x, y):
        return {"loss": passes(guard, model)(x, y), "size": len(x)}

    guard, seen = guarded(model := mlp()), []
    assert not guard.skipped
    for batch in batches(3, nan_in=[1]):
        result = guard.run(forward_backward, *batch)
        seen.append((guard.skipped, bool(result["loss"].isnan()), result["loss"].requires_grad, result["size"]))
    assert seen == [(False, False, True, 8), (True, True, False, 8), (False, False, True, 8)]


def test_a_cured_batch_returns_the_result_that_counted():
    guard, replaying = guarded(model := overflowing_mlp()), []
    loss = guard.run(lambda x, y: replaying.append(guard.replaying) or passes(guard, model)(x, y).item(), *batches()[0])
    assert 0 < loss < 10 and not guard.skipped
    assert replaying.count(False) == 1 and len(replaying) > 1


def test_an_evaluation_does_not_change_skipped():
    guard = guarded(model := mlp())
    train(guard, model, batches(nan_in=[3]))
    guard.evaluate(model, batches()[0][0])
    assert guard.skipped


def asserts(loss):
    assert loss.isfinite(), "the loss is NaN"


def exits(loss):
    if not loss.isfinite():
        sys.exit(1)


def checking(check, guard, model):
    def forward_backward(x, y):
        with guard.autocast():
            loss = F.mse_loss(model(x), y)
        check(loss)
        guard.scaler.scale(loss).backward()
        return loss

    return forward_backward


@pytest.mark.parametrize(("check", "error"), [(asserts, AssertionError), (exits, SystemExit)])
def test_the_users_own_check_for_nan_leads_to_a_cure_but_still_ends_the_run_on_bad_data(check, error):
    with pytest.raises(error), guarded(model := overflowing_mlp()) as guard:
        train(guard, model, batches(nan_in=[3]), function=checking(check, guard, model))
    assert summary(guard) == [(0, "precision", "0", "pinned")]
    assert_same_state(model, pinned_by_hand(batches(3)))


def test_a_skipped_batch_that_raised_returns_none():
    with guarded(model := mlp()) as guard:
        function = checking(lambda loss: torch.distributions.Normal(loss, 1.0), guard, model)
        results = train(guard, model, batches(nan_in=[0, 2]), function=function)
    assert [result is None for result in results] == [True, False, True, False]
    assert_same_state(model, trained(mlp(), batches(without=[0, 2]), unguarded))


@pytest.mark.parametrize("result", [lambda loss: loss, lambda loss: loss.item(), lambda loss: {"loss": loss.detach()}])
def test_the_users_own_early_return_on_nan_leads_to_a_cure_or_a_skip(result):
    def forward_backward(x, y):
        with guard.autocast():
            loss = F.mse_loss(model(x), y)
        if loss.isfinite():
            guard.scaler.scale(loss).backward()
        return result(loss)

    with guarded(model := overflowing_mlp()) as guard:
        train(guard, model, batches(nan_in=[2]), function=forward_backward)
    assert [(each.step, each.action) for each in guard.incidents] == [(0, "pinned"), (2, "skipped")]
    assert_same_state(model, pinned_by_hand(batches(without=[2])))


def test_an_exit_for_any_other_reason_passes_through():
    guard = guarded(model := mlp())
    with pytest.raises(SystemExit) as caught:
        guard.run(lambda x: sys.exit(3 + 0 * len(model(x))), batches()[0][0])
    assert (caught.value.code, guard.incidents) == (3, [])


def test_the_loop_can_go_on_after_an_exception():
    def short_of_memory(x, y):
        passes(guard, model)(x, y)
        raise torch.OutOfMemoryError("simulated")

    with guarded(model := mlp(), audit_every=0) as guard:
        with pytest.raises(torch.OutOfMemoryError):
            guard.run(short_of_memory, *batches()[0])
        train(guard, model, batches())
    assert_same_state(model, trained(mlp(), batches(), unguarded))


def test_a_function_may_pass_over_a_batch():
    def forward_backward(x, y):
        return None if x is data[2][0] else passes(guard, model)(x, y)

    with guarded(model := mlp()) as guard:
        train(guard, model, data := batches(), function=forward_backward)
    assert guard.incidents == []
    assert_same_state(model, trained(mlp(), batches(without=[2]), unguarded))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda guard, f, x, y: guard.run(lambda images, targets: f(images, targets), x, y), "images"),
        (lambda guard, f, x, y: guard.run(lambda *, images: f(images, y), images=x), "images"),
        (lambda guard, f, x, y: guard.run(lambda batch: f(**batch), {"x": x, "y": y}), "batch['x']"),
        (lambda guard, f, x, y: guard.run(lambda *args: f(*args), x, y), "args[0]"),
        (lambda guard, f, x, y: guard.run(partial(lambda _, images: f(images, y), None), x), "images"),
        (lambda guard, f, x, y: guard.run(lambda self, function: f(function, self), self=y, function=x), "function"),
    ],
)
def test_a_message_names_the_argument(call, name):
    guard = guarded(model := mlp())
    call(guard, passes(guard, model), *batches(nan_in=[0])[0])
    assert f"sample 3 of `{name}` holds NaN" in guard.incidents[0].message


def test_the_function_may_take_the_model_the_optimizer_and_the_guard_as_arguments():
    def forward_backward(model, optimizer, guard, x, y):
        optimizer.zero_grad()
        return passes(guard, model)(x, y)

    with guarded(model := overflowing_mlp()) as guard:
        optimizer = sgd(model)
        data = [(model, optimizer, guard, *batch) for batch in batches(nan_in=[2])]
        train(guard, model, data, optimizer, forward_backward)
    assert summary(guard) == [(0, "precision", "0", "pinned"), (2, "data", "0", "skipped")]
    assert_same_state(model, pinned_by_hand(batches(without=[2])))


def test_a_batch_that_the_function_changes_is_restored_before_a_replay():
    def forward_backward(batch):
        return passes(guard, model)(batch.pop("x").mul_(2), batch.pop("y"))

    with guarded(model := overflowing_mlp()) as guard:
        train(guard, model, [[{"x": x, "y": y}] for x, y in batches()], function=forward_backward)
    assert_same_state(model, pinned_by_hand([(2 * x, y) for x, y in batches()]))


def test_a_protected_function_may_call_another_and_evaluate():
    def outer(x, y):
        guard.evaluate(model, x)
        return guard.run(passes(guard, model), x, y)

    with guarded(model := overflowing_mlp()) as guard:
        train(guard, model, batches(), function=outer)
    assert_same_state(model, pinned_by_hand(batches()))


@pytest.mark.parametrize("weights", [FP32, FP16])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("where", ["before the call", "before forward", "before backward", "after the update"])
def test_gradients_may_be_zeroed_anywhere(where, set_to_none, weights):
    def zero_if(place):
        if place == where:
            optimizer.zero_grad(set_to_none)

    def forward_backward(x, y):
        zero_if("before forward")
        with guard.autocast():
            loss = F.mse_loss(model(x), y)
        zero_if("before backward")
        guard.scaler.scale(loss).backward()

    def eventful(**faults):
        data = batches(6, dtype=weights, **faults)
        data[-3][1] *= 1000  # the scale must fall, and it is too early for an outlier
        return data

    with guarded(model := overflowing_mlp().to(weights)) as guard:
        optimizer = sgd(model)
        for batch in eventful(nan_in=[2]):
            zero_if("before the call")
            guard.run(forward_backward, *batch)
            guard.scaler.step(optimizer)
            guard.scaler.update()
            zero_if("after the update")
    assert guard.status.loss_scale < 1024
    assert_same_state(model, trained(overflowing_mlp().to(weights), eventful(without=[2])))


@pytest.mark.parametrize("around", [False, True], ids=["inside", "around the call"])
def test_torchs_own_autocast_will_do(around):
    def forward_backward(x, y):
        with torch.autocast(DEVICE.type, FP16):
            loss = F.mse_loss(model(x), y)
        guard.scaler.scale(loss).backward()

    with guarded(model := overflowing_mlp()) as guard:
        optimizer = sgd(model)
        for batch in batches(nan_in=[2]):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, FP16, enabled=around):
                guard.run(forward_backward, *batch)
            guard.scaler.step(optimizer)
            guard.scaler.update()
    assert summary(guard) == [(0, "precision", "0", "pinned"), (2, "data", "0", "skipped")]
    torch.testing.assert_close(
        model.state_dict(), pinned_by_hand(batches(without=[2])).state_dict(), atol=1e-3, rtol=1e-3
    )


def test_half_weights_need_no_autocast():
    def forward_backward(x, y):
        guard.scaler.scale(F.mse_loss(model(x), y)).backward()

    with guarded(model := overflowing_mlp().half()) as guard:
        train(guard, model, batches(dtype=FP16), function=forward_backward)
    assert summary(guard) == [(0, "precision", "0", "pinned")]
    assert all(weight.isfinite().all() for weight in model.parameters())


def two_passes(guard, model, x, y):
    for half in (slice(0, 3), slice(3, 8)):  # the NaN is in the second
        passes(guard, model)(x[half], y[half])


def retained_graph(guard, model, x, y):
    with guard.autocast():
        output = model(x)
        first, second = F.mse_loss(output, y), output.abs().mean()
    guard.scaler.scale(first).backward(retain_graph=True)
    guard.scaler.scale(second).backward()


def list_of_losses(guard, model, x, y):
    with guard.autocast():
        output = model(x)
        losses = [F.mse_loss(output, y), output.float().abs().mean()]
    torch.autograd.backward(guard.scaler.scale(losses))


def divided_after_scaling(guard, model, x, y):
    with guard.autocast():
        loss = F.mse_loss(model(x), y)
    (guard.scaler.scale(loss) / 2).backward()


def scaled_gradient(guard, model, x, y):
    with guard.autocast():
        losses = F.mse_loss(model(x), y, reduction="none")
    losses.backward(guard.scaler.scale(torch.full_like(losses, 1 / 16)))


def gradient_penalty(guard, model, x, y):
    """As in torch's AMP examples."""
    with guard.autocast():
        loss = F.mse_loss(model(x), y)
    scaled = torch.autograd.grad(guard.scaler.scale(loss), list(model.parameters()), create_graph=True)
    gradients = [gradient * (1.0 / guard.scaler.get_scale()) for gradient in scaled]
    with guard.autocast():
        loss = loss + sum(gradient.pow(2).sum() for gradient in gradients).sqrt()
    guard.scaler.scale(loss).backward()


def adversarial_example(guard, model, x, y):
    x = x.detach().requires_grad_()
    with guard.autocast():
        loss = F.mse_loss(model(x), y)
    (direction,) = torch.autograd.grad(loss, x)
    passes(guard, model)(x.detach() + 0.1 * direction.sign(), y)


def gradients_set_by_hand(guard, model, x, y):
    with guard.autocast():
        loss = F.mse_loss(model(x), y)
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(guard.scaler.scale(loss), weights), strict=True):
        weight.grad = gradient


def checkpointed(guard, model, x, y, *, reentrant):
    passes(guard, lambda x: checkpoint(model, x.detach().requires_grad_(), use_reentrant=reentrant))(x, y)


each_function = pytest.mark.parametrize(
    "function",
    [
        two_passes,
        retained_graph,
        list_of_losses,
        divided_after_scaling,
        scaled_gradient,
        gradient_penalty,
        adversarial_example,
        gradients_set_by_hand,
        pytest.param(partial(checkpointed, reentrant=False), id="checkpointed"),
        pytest.param(partial(checkpointed, reentrant=True), id="reentrant"),
    ],
)


def trained_by(function, model, data, make_guard, **options):
    with make_guard(model, **options) as guard:
        train(guard, model, data, function=partial(function, guard, model))
    return guard


@each_function
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_with_any_backward_passes_a_run_with_a_bad_batch_equals_an_unguarded_one_without_it(function, dtype):
    model, reference = (mlp(nn.Dropout(0.2), nn.Tanh()) for _ in range(2))
    guard = trained_by(function, model, batches(nan_in=[1]), guarded, dtype=dtype)
    trained_by(function, reference, batches(without=[1]), unguarded, dtype=dtype)
    assert summary(guard) == [(1, "data", "0", "skipped")]
    assert_same_state(model, reference)


@each_function
def test_with_any_backward_passes_an_overflow_is_pinned(function):
    model, reference = overflowing_mlp(), keep_in_fp32(overflowing_mlp(), ["0"])
    guard = trained_by(function, model, batches(), guarded)
    trained_by(function, reference, batches(), unguarded)
    assert summary(guard) == [(0, "precision", "0", "pinned")]
    assert_same_state(model, reference)


@each_function
def test_with_any_backward_passes_the_scale_falls_and_no_batch_is_lost(function):
    guard = trained_by(function, model := mlp(), batches(1), guarded, scale=2.0**30)
    trained_by(function, reference := mlp(), batches(1), unguarded, scale=guard.status.loss_scale)
    assert guard.incidents == [] and 1024 < guard.status.loss_scale < 2.0**20
    assert_same_state(model, reference)


@each_function
def test_with_any_backward_passes_half_weights_follow_fp32_weights(function):
    guard = trained_by(function, model := mlp().half(), batches(nan_in=[1], dtype=FP16), guarded)
    trained_by(function, reference := mlp(), batches(without=[1]), unguarded)
    assert summary(guard) == [(1, "data", "0", "skipped")]
    torch.testing.assert_close(model.float().state_dict(), reference.state_dict(), rtol=0, atol=3e-3)


def test_gradients_that_are_summed_by_hand_follow_a_scale_that_falls_between_two_batches():
    def add_gradients(guard, model, x, y, factor):
        with guard.autocast():
            loss = F.mse_loss(model(x), y) * factor
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(guard.scaler.scale(loss), weights), strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    def accumulate(make_guard, scale):
        with make_guard(model := mlp(), scale=scale) as guard:
            for batch, factor in zip(batches(2), (1, 64), strict=True):
                guard.protect(partial(add_gradients, guard, model))(*batch, factor)
            guard.scaler.step(sgd(model))
        return guard, model

    guard, model = accumulate(guarded, 2.0**15)
    assert guard.status.loss_scale < 2.0**15
    reference = accumulate(unguarded, guard.status.loss_scale)[1]
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-4)


def test_a_gradient_that_is_corrupted_after_the_backward_pass_is_not_applied():
    def forward_backward(x, y):
        passes(guard, model)(x, y)
        if x is data[1][0]:
            model[0].bias.grad.div_(0)

    with guarded(model := mlp()) as guard:
        train(guard, model, data := batches(2), function=forward_backward)
    assert_same_state(model, trained(mlp(), batches(2, without=[1])))


def test_a_lazy_module_is_trained_and_guarded():
    model = nn.Sequential(nn.LazyLinear(2, device=DEVICE), Apply(lambda x: x * 1e6 / 1e6))
    with guarded(model) as guard:
        train(guard, model, batches(nan_in=[2]))
    assert summary(guard) == [(0, "precision", "1", "pinned"), (2, "data", "0", "skipped")]


@pytest.mark.cpu_only("the simulated device has no compiler")
@pytest.mark.parametrize("compiled", ["model", "model after the guard", "function", "protected function"])
def test_compiled_code_is_guarded(compiled):
    def compile_if(part, value):
        return torch.compile(value, backend="aot_eager") if part == compiled else value

    torch.compiler.reset()
    warnings.filterwarnings("ignore", "The .grad attribute")  # dynamo hides it, unless warnings are errors
    data, reference_data = batches(nan_in=[1]), batches(without=[1])
    data[2][0] *= 1e5
    reference_data[1][0] *= 1e5
    inner = compile_if("model", model := mlp(nn.LayerNorm(16)))
    from_outside = pytest.warns(UserWarning, match="below @guard.protect")
    with guarded(inner) as guard, from_outside if compiled == "protected function" else nullcontext():
        function = compile_if("function", passes(guard, compile_if("model after the guard", inner)))
        protected, optimizer = compile_if("protected function", guard.protect(function)), sgd(model)
        for batch in data:
            optimizer.zero_grad()
            protected(*batch)
            guard.scaler.step(optimizer)
            guard.scaler.update()
    assert summary(guard) == [(1, "data", "0", "skipped"), (2, "precision", "0", "pinned")]
    reference = trained(mlp(nn.LayerNorm(16)), reference_data)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("bad", [[], [0], [1], [0, 1]])
def test_updated_tells_whether_accumulated_batches_were_applied(bad):
    with guarded(model := mlp()) as guard:
        for batch in batches(2, nan_in=bad):
            guard.run(passes(guard, model), *batch)
        guard.scaler.step(sgd(model))
    assert guard.updated == (not torch.equal(model[0].weight, mlp()[0].weight)) == (len(bad) < 2)
