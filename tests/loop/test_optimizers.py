"""The updates of a plain loop: through the scaler or directly, by one optimizer or several."""

import copy
import pickle
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import NumericsError
from tests.loop.loops import (
    BF16,
    FP16,
    FP32,
    adam,
    batches,
    guarded,
    mlp,
    no_false_alarm,
    passes,
    sgd,
    train,
    trained,
    unguarded,
)
from tests.toys import DEVICE, assert_same_state, summary

pytestmark = no_false_alarm


def bare_loop(guard, model, data, set_to_none=True):
    @guard.protect
    def forward_backward(x, y):
        with guard.autocast():
            loss = F.mse_loss(model(x), y)
        loss.backward()

    optimizer = sgd(model)
    for batch in data:
        optimizer.zero_grad(set_to_none)
        forward_backward(*batch)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_loop_without_a_scale_needs_no_scaler(dtype, set_to_none):
    model, reference = mlp(nn.BatchNorm1d(16)), mlp(nn.BatchNorm1d(16))
    with guarded(model, dtype) as guard:
        bare_loop(guard, model, batches(5, nan_in=[0, 3]), set_to_none)
    bare_loop(unguarded(reference, dtype), reference, batches(5, without=[0, 3]), set_to_none)
    assert summary(guard) == [(step, "data", "0", "skipped") for step in (0, 3)]
    assert_same_state(model, reference)


def test_a_direct_update_that_ruins_the_weights_stops_the_run():
    guard = guarded(model := mlp(), FP32)
    guard.run(passes(guard, model), *batches()[0])
    torch.optim.SGD(model.parameters(), lr=torch.inf).step()
    with pytest.raises(NumericsError, match="the optimizer wrote"):
        guard.run(passes(guard, model), *batches()[1])
    assert summary(guard) == [(0, "optimizer", "0", "stopped")]


def test_a_direct_step_may_follow_unscaling():
    with guarded(model := mlp()) as guard:
        optimizer = sgd(model)
        for batch in batches(nan_in=[1]):
            optimizer.zero_grad()
            guard.run(passes(guard, model), *batch)
            guard.scaler.unscale_(optimizer)
            optimizer.step()
            guard.scaler.update()
    assert_same_state(model, trained(mlp(), batches(without=[1]), unguarded))


@pytest.mark.parametrize("weights", [FP32, FP16])
def test_a_loop_may_unscale_and_then_choose_not_to_step(weights):
    with guarded(model := mlp().to(weights)) as guard:
        optimizer = sgd(model)
        for index, batch in enumerate(batches(dtype=weights)):
            optimizer.zero_grad()
            guard.run(passes(guard, model), *batch)
            guard.scaler.unscale_(optimizer)
            if index != 1:
                guard.scaler.step(optimizer)
            guard.scaler.update()
    assert_same_state(model, trained(mlp().to(weights), batches(without=[1], dtype=weights)))


def test_an_unrelated_model_trains_as_it_likes_beside_an_open_guard():
    with guarded(model := mlp(), BF16) as guard:
        train(guard, model, batches(nan_in=[3]))
        other = trained(mlp(), batches(), unguarded)
    assert_same_state(other, trained(mlp(), batches(), unguarded))


def test_the_scaler_takes_the_settings_that_torchs_does():
    guard = guarded(model := mlp(), scale=8.0)
    scaler = guard.scaler
    assert isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()
    scaler.set_growth_interval(2), scaler.set_growth_factor(4.0), scaler.set_backoff_factor(0.25)
    assert (scaler.get_growth_interval(), scaler.get_growth_factor(), scaler.get_backoff_factor()) == (2, 4.0, 0.25)
    train(guard, model, batches())
    assert scaler.get_scale() == guard.status.loss_scale == 128
    scaler.update(16.0)
    assert scaler.get_scale() == scaler.state_dict()["scale"] == guard.status.loss_scale == 16


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda scaler: pickle.loads(pickle.dumps(scaler))])
def test_a_copy_of_the_scaler_is_an_ordinary_one(duplicate):
    guard = guarded(model := mlp(), scale=8.0)
    train(guard, model, batches())
    duplicated = duplicate(guard.scaler)
    assert (type(duplicated), duplicated.get_scale()) == (torch.amp.GradScaler, 8.0)


def gan(guards, data, dtype=FP16, weights=FP32, *, update_once=True):
    """``guards`` makes the generator's guard and the critic's from the two models."""
    generator = mlp(nn.BatchNorm1d(16)).to(weights)
    critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE, weights)
    with ExitStack() as stack:
        if guards is two_guards:  # the critic is then no companion
            stack.enter_context(pytest.warns(UserWarning, match="reaches weights outside the Guard's model"))
        made = guards(generator, critic, dtype)
        of_generator, of_critic = made
        for guard in dict.fromkeys(made):
            stack.enter_context(guard)

        @of_critic.protect
        def criticise(fake, real):
            with of_critic.autocast():
                loss = F.softplus(critic(fake)).mean() + F.softplus(-critic(real)).mean()
            of_critic.scaler.scale(loss).backward()

        @of_generator.protect
        def generate(noise):
            with of_generator.autocast():
                loss = F.softplus(-critic(generator(noise))).mean()
            of_generator.scaler.scale(loss).backward()

        turns = [(of_critic, criticise, sgd(critic)), (of_generator, generate, sgd(generator))]
        for noise, real in data:
            for (guard, function, optimizer), batch in zip(turns, [(noise[:, 2:], real), (noise,)], strict=True):
                optimizer.zero_grad()
                function(*batch)
                guard.scaler.step(optimizer)
                if not update_once:
                    guard.scaler.update()
            for guard in dict.fromkeys(made) if update_once else ():
                guard.scaler.update()
    return nn.ModuleList([generator, critic]), made


def one_guard(generator, critic, dtype):
    return 2 * [guarded(nn.ModuleDict({"generator": generator, "critic": critic}), dtype)]


def two_guards(generator, critic, dtype):
    return guarded(generator, dtype), guarded(critic, dtype)


def generators_guard(generator, critic, dtype):
    return guarded(generator, dtype), unguarded(critic, dtype)


def no_guard(generator, critic, dtype):
    return 2 * [unguarded(None, dtype)]


def corrupted_gan_data(index):
    data = batches()
    data[index][0][3] = torch.nan
    return data


@pytest.mark.parametrize("update_once", [True, False])
@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("guards", [one_guard, two_guards, generators_guard])
def test_a_healthy_gan_equals_the_unguarded_one(guards, dtype, update_once):
    models, made = gan(guards, batches(), dtype, update_once=update_once)
    reference, _ = gan(no_guard, batches(), dtype, update_once=update_once)
    assert_same_state(models, reference)
    assert made[0].incidents == []


@pytest.mark.parametrize("weights", [FP32, FP16])
@pytest.mark.parametrize("guards", [one_guard, two_guards])
def test_a_gan_skips_a_bad_batch_in_both_of_its_steps(guards, weights):
    models, made = gan(guards, [[x.to(weights) for x in batch] for batch in corrupted_gan_data(1)], weights=weights)
    assert_same_state(models, gan(guards, batches(without=[1], dtype=weights), weights=weights)[0])
    assert sum(guard.status.skipped_batches for guard in set(made)) == 2


def test_one_optimizer_of_two_stands_still_when_only_its_batch_is_skipped():
    data = batches(2)
    data[1][1][0] = torch.nan  # only the critic sees it
    (generator, critic), _ = gan(one_guard, data)
    (generator_before, critic_before), _ = gan(one_guard, batches(2)[:1])
    assert_same_state(critic, critic_before)
    assert not torch.equal(generator[0].weight, generator_before[0].weight)


@pytest.mark.parametrize("weights", [FP32, FP16])
def test_two_optimizers_share_one_backward_pass(weights):
    with guarded(model := mlp().to(weights)) as guard:
        optimizers = [sgd(model[0]), sgd(model[2])]
        for batch in batches(nan_in=[2], dtype=weights):
            model.zero_grad()
            guard.run(passes(guard, model), *batch)
            for optimizer in optimizers:
                guard.scaler.step(optimizer)
            guard.scaler.update()
    assert summary(guard) == [(2, "data", "0", "skipped")]
    assert_same_state(model, trained(mlp().to(weights), batches(without=[2], dtype=weights)))


@pytest.mark.parametrize("bad", [0, 2])
def test_the_weights_of_a_loss_outside_the_model_get_each_gradient_once(bad):
    def run(make_guard, data):
        model, criterion = mlp(), nn.PReLU().to(DEVICE)
        both = nn.Sequential(model, criterion)
        with make_guard(model) as guard:
            train(guard, both, data)
        return both

    both = run(guarded, batches(nan_in=[bad]))
    assert_same_state(both, run(unguarded, batches(without=[bad])))


def test_layers_that_are_unfrozen_or_added_later_are_guarded():
    def run(make_guard, **faults):
        model, data = mlp(), batches(6, **faults)
        model[0].requires_grad_(False)
        with make_guard(model) as guard:
            optimizer = sgd(model[2])
            train(guard, model, data[:2], optimizer)
            model[0].requires_grad_(True)
            model.append(nn.PReLU().to(DEVICE))
            optimizer.add_param_group({"params": [*model[0].parameters(), *model[3].parameters()]})
            train(guard, model, data[2:], optimizer)
            assert guard.scaler.get_scale() == 1024
        return model

    assert_same_state(run(guarded, nan_in=[2]), run(unguarded, without=[2]))


@pytest.mark.parametrize("through_scaler", [False, True])
def test_lbfgs_calls_the_protected_function_as_its_closure(through_scaler):
    def run(make_guard, data):
        with make_guard(model := mlp(), FP32) as guard:
            optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
            for batch in data:

                def closure(batch=batch):
                    optimizer.zero_grad()
                    return guard.protect(passes(guard, model))(*batch)

                guard.scaler.step(optimizer, closure) if through_scaler else optimizer.step(closure)
        return model

    assert_same_state(run(guarded, batches(nan_in=[1])), run(unguarded, batches(without=[1])))


@pytest.mark.cpu_only("the simulated device has no sparse tensors")
@pytest.mark.parametrize("weights", [FP32, FP16])
@pytest.mark.parametrize("make_optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
def test_sparse_gradients_are_accumulated_rescaled_and_restored(make_optimizer, weights):
    def run(make_guard, factors, weights, scale):
        torch.manual_seed(0)
        model = nn.Embedding(8, 2, sparse=True).half().to(weights)
        optimizer = make_optimizer(list(model.parameters()), lr=0.01)
        with make_guard(model, scale=scale) as guard:

            @guard.protect
            def forward_backward(indices, factor):
                guard.scaler.scale(model(indices).half().float().mul(factor).sum()).backward()

            for _ in range(2):
                optimizer.zero_grad()
                for factor in factors:
                    forward_backward(torch.tensor([1, 2, 2]), torch.tensor(factor))
                guard.scaler.step(optimizer)
                guard.scaler.update()
        return model.to(weights).weight

    cured = run(guarded, [1.0, torch.nan, 256.0], weights, 1024.0)
    torch.testing.assert_close(cured, run(unguarded, [1.0, 256.0], FP32, 1.0).to(weights))


def test_an_optimizer_that_wraps_another_steps_on_the_masters():
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner, self.state = inner, inner.state

        def step(self):
            self.inner.step()

    def run(wrap):
        with guarded(model := mlp().half()) as guard:
            train(guard, model, batches(dtype=FP16), wrap(adam(model)))
        return model

    assert_same_state(run(Wrapping), run(lambda optimizer: optimizer))


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_without_masters_half_weights_are_updated_in_their_own_dtype(dtype):
    with guarded(model := mlp().to(dtype), dtype, master_weights=False) as guard:
        train(guard, model, batches(nan_in=[1], dtype=dtype), optimizer := sgd(model))
        assert guard.state_dict()["masters"] == {}
    assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {dtype}
    reference = trained(mlp(), batches(without=[1]), unguarded)
    torch.testing.assert_close(
        model.float().state_dict(), reference.state_dict(), rtol=0, atol=4 * torch.finfo(dtype).eps
    )
