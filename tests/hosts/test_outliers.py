"""In every host, a batch that the guard could rescue is no worse for the run than one that a GradScaler drops."""

import pytest
import torch
from torch import nn

from amp_recipes import NumericsError
from tests.divergence.runs import adam, batches, final_loss, sgd, spike
from tests.hosts.driver import assert_same_training
from tests.toys import mlp

WILD_AT = 20


def with_wild_value(data, field, value, *indices):
    for index in indices:
        data[index][field] = data[index][field].clone()
        data[index][field][5, 1] = value
    return data


def without(data, *indices):
    return [batch for index, batch in enumerate(data) if index not in indices]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize(("field", "value"), [(1, 9984.0), (0, 6e4)], ids=["target", "input"])
def test_one_wild_value_is_skipped_and_named_and_leaves_neither_a_scale_nor_a_pin(host, precision, field, value):
    def net():
        made = mlp()
        nn.init.constant_(made[0].weight[0, 1:2], 2.0)  # so that the wild input overflows the forward pass
        return made

    run, clean = (host(net(), precision=precision, make_optimizer=sgd) for _ in range(2))
    run.train(with_wild_value(batches(24), field, value, WILD_AT))
    assert [(step, cause, action) for step, cause, _, action in run.incidents] == [(WILD_AT, "outlier", "skipped")]
    assert f"Sample 5 of `{run.first_input.replace('[0]', f'[{field}]')}` stands out" in run.guard.incidents[0].message
    assert (run.pins, run.guard.status.loss_scale) == ({}, run.scale)
    assert_same_training(run, clean.train(without(batches(24), WILD_AT)))


def test_with_accumulation_the_other_micro_batches_count(host):
    run = host(mlp(), make_optimizer=sgd, accumulate=2).train(with_wild_value(batches(60), 1, 9984.0, 21, 40))
    assert [(step, cause) for step, cause, _, _ in run.incidents] == [(10, "outlier"), (20, "outlier")]
    assert final_loss(run.net) < 0.3


def test_with_accumulation_a_burst_is_skipped_for_as_many_updates_as_a_grad_scaler_drops(host):
    burst = range(WILD_AT, WILD_AT + 20)
    run = host(mlp(), make_optimizer=sgd, scale=16384.0, accumulate=4)
    run.train(with_wild_value(batches(44), 1, 9984.0, *burst))
    assert [cause for _, cause, _, _ in run.incidents] == ["outlier"] * len(burst)


def test_with_accumulation_a_burst_of_nan_may_last_as_many_updates(host):
    run = host(mlp(), accumulate=2).train(with_wild_value(batches(44), 0, torch.nan, *range(6, 42)))
    assert [action for *_, action in run.incidents] == ["skipped"] * 36


def test_a_burst_that_a_grad_scaler_outlasts_is_skipped_whole_and_tries_no_patience(host):
    burst = range(WILD_AT, WILD_AT + 5)
    guarded, unguarded = (
        host(mlp(), make_optimizer=sgd, scale=16384.0, options=options) for options in ({"patience": 2}, None)
    )
    for run in (guarded, unguarded):
        run.train(with_wild_value(batches(40), 1, 9984.0, *burst))
    assert [step for step, *_ in guarded.incidents] == list(burst)
    assert final_loss(guarded.net) <= 1.01 * final_loss(unguarded.net) < 0.3


def test_a_lasting_change_of_scale_is_accepted_after_as_many_batches_as_a_grad_scaler_drops(host):
    def loss(net, batch):
        return nn.functional.mse_loss(net(batch[0]).float(), batch[1]) * batch[2].mean()

    data = [[x, y, torch.tensor([1.0 if index < WILD_AT else 1000.0])] for index, (x, y) in enumerate(batches(32))]
    guarded, unguarded = (host(mlp(), loss, make_optimizer=adam, scale=16384.0, options=each) for each in ({}, None))
    updates = [int(run.train(data).optimizer.state_dict()["state"][1]["step"]) for run in (guarded, unguarded)]
    skipped = [step for step, *_ in guarded.incidents]
    assert skipped == list(range(WILD_AT, WILD_AT + len(skipped))) and skipped
    assert updates[0] == len(data) - len(skipped) >= updates[1]


def test_a_burst_of_nan_that_a_grad_scaler_outlasts_does_not_stop_the_run(host):
    burst = range(5, 17)
    run, clean = (host(mlp()) for _ in range(2))
    run.train(with_wild_value(batches(20), 0, torch.nan, *burst))
    assert_same_training(run, clean.train(without(batches(20), *burst)))


@pytest.mark.parametrize("step", [0, 3])
def test_an_inf_weight_that_a_saturating_op_hides_stops_the_run_before_the_update(host, step):
    net = mlp(nn.Tanh())
    *_, (name, weight) = net[0].named_parameters()

    def planting(optimizer):
        def factor(count):
            if count == step:
                with torch.no_grad():
                    weight.view(-1)[0] = torch.inf
            return 1.0

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    run = host(net, scheduler=planting)
    with pytest.raises(NumericsError, match=rf"0\.{name} was not finite before the step"):
        run.train(batches(6))
    assert run.incidents == [(step, "state", "0", "stopped")]


def test_with_a_restore_point_a_batch_is_not_blamed_for_what_an_update_did_to_the_weights(host):
    run = host(
        mlp(), make_optimizer=adam, scheduler=spike(WILD_AT + 4, rate=10.0), options={"on_divergence": "roll_back"}
    )
    assert [(cause, action) for _, cause, _, action in run.train(batches(50)).incidents] == [
        ("divergence", "rolled_back")
    ]
