"""Go back only if the old weights win on the new batches, and then restore all that training changes."""

import copy
import logging
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn

from amp_recipes import AmpGuard, Guard, NumericsError
from amp_recipes.divergence.loss_history import Spike
from amp_recipes.divergence.lr_cap import LrCap
from amp_recipes.divergence.rollback_rule import RollbackRule, stretch_for
from amp_recipes.divergence.storage import NoRoom
from tests.divergence.runs import adam, batches, final_loss, sgd, spike, with_outlier
from tests.hosts.driver import assert_same_training, squared_error
from tests.hosts.lightning_driver import Lightning
from tests.hosts.plain_driver import PlainLoop
from tests.toys import DEVICE, Logged, Toy, assert_same_state, fit, mlp, summary

ROLL_BACK = {"on_divergence": "roll_back"}


def spiked(host=PlainLoop, at=22, rate=30.0, net=None, options=(), **settings):
    settings = {"precision": "bf16-mixed", "make_optimizer": adam, "scheduler": spike(at, rate), **settings}
    return host(net or mlp(), options=ROLL_BACK | dict(options), **settings)


def actions(run):
    return [(cause, action) for _, cause, _, action in run.incidents]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "16-true"])
def test_the_weights_the_masters_the_buffers_and_the_optimizer_go_back_exactly(precision):
    net = mlp(nn.BatchNorm1d(16))
    seen, dtype = {}, torch.bfloat16 if precision.startswith("bf") else torch.float16
    net.to(DEVICE, dtype if precision.endswith("true") else torch.float32)
    optimizer = adam(net.parameters())
    with Guard(net, dtype=dtype, **ROLL_BACK) as guard:

        def masters():
            saved = guard.state_dict()
            return {
                name: value for name, value in (saved["masters"] | saved["remainders"]).items() if "running" not in name
            }

        def state():
            return copy.deepcopy([net.state_dict(), optimizer.state_dict()["state"], masters()])

        @guard.protect
        def forward_backward(x, y):
            with guard.autocast():
                loss = squared_error(net, [x.to(net[0].weight.dtype), y])
            guard.scaler.scale(loss).backward()

        for step, batch in enumerate(batches(40)):
            optimizer.zero_grad()
            forward_backward(*(tensor.to(DEVICE) for tensor in batch))
            if step == 21:
                seen["point"] = state()
            if guard.status.rollbacks:
                break
            optimizer.param_groups[0]["lr"] = 30.0 if step == 22 else 0.02
            guard.scaler.step(optimizer)
            guard.scaler.update()
        after = state()
    assert "went back to step 21" in guard.incidents[-1].message
    weights = [{name: each[0][name] for name, _ in net.named_parameters()} for each in (after, seen["point"])]
    torch.testing.assert_close([weights[0], *after[1:]], [weights[1], *seen["point"][1:]], rtol=0, atol=0)
    assert after[0]["1.running_var"].max() < 2


@pytest.mark.parametrize("host", [PlainLoop, Lightning])
def test_it_holds_with_accumulation(host):
    run = spiked(host, accumulate=2).train(batches(64))
    assert (run.incidents, final_loss(run.net) < 0.3) == ([(28, "divergence", None, "rolled_back")], True)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_run_that_overflows_before_it_can_be_compared_goes_back_at_once(precision):
    run = PlainLoop(mlp(), precision=precision, make_optimizer=sgd, options=ROLL_BACK, scale=16.0)  # the outlier fits
    run.train(with_outlier(batches(40), 24, 1e3 if precision == "16-mixed" else 1e12))
    assert (actions(run), run.pins, final_loss(run.net) < 0.3) == ([("divergence", "rolled_back")], {}, True)


@pytest.mark.parametrize("host", [PlainLoop, Lightning])
def test_an_update_that_writes_inf_is_undone(host):
    run = spiked(host, rate=float("inf")).train(batches(26))
    assert (run.incidents, final_loss(run.net) < 0.3) == ([(22, "optimizer", "0", "rolled_back")], True)


def test_an_optimizer_that_is_called_directly_warms_up_again():
    net, rates = mlp().to(DEVICE), []
    optimizer = adam(net.parameters())
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    with Guard(net, dtype=torch.float32, **ROLL_BACK) as guard:
        for step, batch in enumerate(batches(31)):
            optimizer.zero_grad()
            guard.run(lambda batch: squared_error(net, batch).backward(), [tensor.to(DEVICE) for tensor in batch])
            optimizer.param_groups[0]["lr"] = 30.0 if step == 22 else 0.02
            optimizer.step()
    assert rates[27:] == pytest.approx([0.02, 0.02 / 50, 0.04 / 50, 0.06 / 50])


def test_the_run_stops_after_the_allowed_rollbacks():
    def batches_with_two_outliers():
        return with_outlier(with_outlier(batches(60), 24, 1e12), 40, 1e12)

    run = PlainLoop(mlp(), precision="bf16-mixed", make_optimizer=sgd, options=ROLL_BACK | {"max_rollbacks": 1})
    with pytest.raises(NumericsError, match="max_rollbacks"):
        run.train(batches_with_two_outliers())
    assert actions(run) == [("divergence", "rolled_back"), ("divergence", "stopped")]


@pytest.mark.parametrize("host", [PlainLoop, Lightning])
@pytest.mark.parametrize("stop", [25, 30], ids=["in the rise", "in the warm-up"])
def test_a_resumed_run_equals_an_unbroken_one(host, stop, tmp_path):
    data, saved = batches(34), tmp_path / "saved.ckpt"
    spiked(host).train(data[:stop], save_to=saved)
    resumed, unbroken = spiked(host).train(data[stop:], resume_from=saved), spiked(host).train(data)
    assert resumed.incidents == unbroken.incidents == [(28, "divergence", None, "rolled_back")]
    assert_same_training(resumed, unbroken)


class Spiked(Toy):
    def __init__(self, data=None):
        super().__init__(mlp(), data or batches(32), optimizer=lambda toy: adam(toy.net.parameters()))

    def on_train_batch_start(self, batch, index):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 30.0 if index == 22 else 0.02


def test_averages_of_the_weights_go_back_too():
    class Averaging(Spiked):
        def on_train_batch_end(self, *_):
            for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
                average.data.lerp_(weight.data, 0.3)

    model = Averaging()
    model.ema = copy.deepcopy(model.net).requires_grad_(False)
    fit(model, AmpGuard(**ROLL_BACK), WeightAveraging(avg_fn=get_ema_avg_fn(0.7)), precision="bf16-mixed")
    assert (final_loss(model.ema) < 0.4, final_loss(model.net) < 0.4) == (True, True)


def new_task(count, since):
    return [[x, y if index < since else 3 * x[:, :2] * x[:, 2:]] for index, (x, y) in enumerate(batches(count))]


def test_the_probes_of_a_new_task_leave_no_trace():
    class Counting(Toy):
        def loss(self, batch):
            runs.append(guard.replaying)
            self.mean.update(loss := super().loss(batch))
            return loss

    def train(*callbacks):
        model, logged = Counting(mlp(nn.BatchNorm1d(16), nn.Dropout(0.1)), new_task(70, 45)), Logged()
        model.mean = torchmetrics.MeanMetric()
        fit(model, logged, *callbacks, precision="bf16-mixed")
        return model, logged.values, float(model.mean.compute())

    guard, runs = AmpGuard(**ROLL_BACK), []
    guarded = train(guard)
    assert (guard.incidents, runs.count(False), runs.count(True) > 1) == ([], 70, True)
    unguarded = train()
    assert_same_state(guarded[0], unguarded[0])
    assert guarded[1:] == unguarded[1:]


@pytest.mark.parametrize(("told", "rollbacks"), [(False, 1), (True, 0)])
def test_a_user_can_say_that_the_objective_has_changed(told, rollbacks):
    """The second task is the first again, after a stretch at a high rate on the opposite one."""

    class Curriculum(Toy):
        def on_train_batch_start(self, batch, index):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.02 if index < 60 else 1e-5
            if told and index == 60:
                guard.objective_changed()

    data = [[x, -y if 45 <= index < 60 else y] for index, (x, y) in enumerate(batches(125))]
    guard = AmpGuard(**ROLL_BACK)
    fit(Curriculum(mlp(), data), guard, precision="32-true")
    assert guard.status.rollbacks == rollbacks


def test_a_gan_is_told_at_set_up_and_left_alone():
    class Adversaries(Spiked):
        automatic_optimization = False

        def training_step(self, batch):
            for optimizer, sign in zip(self.optimizers(), (1, -1e-3), strict=True):
                optimizer.zero_grad()
                self.manual_backward(sign * self.loss(batch))
                optimizer.step()

        def configure_optimizers(self):
            return adam(self.net[0].parameters()), adam(self.net[2].parameters())

    guard = AmpGuard(**ROLL_BACK)
    with pytest.warns(UserWarning, match="this run has 2 optimizers"):
        fit(Adversaries(), guard, precision="32-true")
    assert guard.incidents == []


def test_two_optimizers_that_follow_one_loss_are_covered():
    class Split(Spiked):
        automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return adam(self.net[0].parameters()), adam(self.net[2].parameters())

    guard, model = AmpGuard(**ROLL_BACK), Split()
    with pytest.warns(UserWarning, match="this run has 2 optimizers"):
        fit(model, guard, precision="32-true")
    assert ([action for *_, action in summary(guard)], final_loss(model.net) < 0.3) == (["rolled_back"], True)


@pytest.mark.parametrize("memory_is_short", [False, True])
def test_the_restore_point_goes_to_disk_on_request_or_for_want_of_memory(
    memory_is_short, tmp_path, monkeypatch, caplog
):
    if memory_is_short:  # simulated
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        run = spiked(options={} if memory_is_short else {"restore_point_dir": tmp_path}).train(batches(32))
    assert f"the restore point takes 1.92kB, on disk, in {tmp_path}." in caplog.text
    assert actions(run) == [("divergence", "rolled_back")]
    assert not list(tmp_path.glob("restore-point-*"))


def test_a_restore_point_that_fits_nowhere_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))  # a simulated full disk
    with pytest.raises(NoRoom, match=r"needs 1.92kB on this machine.*restore_point_dir"):
        spiked(options={"restore_point_dir": tmp_path}).train(batches(3))


def test_a_long_run_is_more_patient():
    assert [stretch_for(length) for length in (500, 10_000, 100_000, 10**7)] == [1, 3, 10, 10]


@pytest.mark.parametrize(("rate", "high"), [(1e-3, False), (1e-5, True), (1e-2, True)])
def test_a_warm_restart_may_return_to_the_losses_that_its_rate_had_before(rate, high):
    rule = RollbackRule()
    for loss, then in [(1.0, 1e-3)] * 5 + [(2.0, 1e-3)] * 30 + [(0.9, 1e-5)] * 30:
        rule.note(loss, then)
    rule.took_point(1e-5)
    for _ in range(30):
        rule.note(2.0, rate)
    assert (rule.high_for > 0) is high


@pytest.mark.parametrize(("shrinks", "goes_back"), [(1.0, True), (0.8, False)])
def test_a_spike_that_is_healing_is_given_time(shrinks, goes_back):
    rule = RollbackRule(first=[1.0])
    for index in range(10):
        rule.note_probe(live=0.1 + 9 * shrinks**index, old=0.1)
    assert rule.old_weights_win(urgent=False) is goes_back


def test_the_cap_lifts_again_and_halves_after_a_second_failure():
    limit = LrCap()
    limit.begin([0.01], stretch=1, rollbacks=0, failed_rate=None)
    rates = []
    for limit.since in (100, 400, 5000):
        rates.append(limit.capped(0, 1.0))
    assert rates == [0.01, 0.02, 1.0]
    limit.since = 100
    limit.begin([0.01], stretch=1, rollbacks=1, failed_rate=None)
    assert limit.capped(0, 1.0) == 0.005


def test_the_cap_stays_below_a_rate_that_has_failed():
    limit = LrCap()
    limit.begin([0.01, 0.001], stretch=1, rollbacks=0, failed_rate=0.08)
    limit.since = 10**6
    assert [limit.capped(group, 1.0) for group in (0, 1)] == pytest.approx([0.04, 0.004])


def test_the_message_says_how_far_the_cap_may_rise_under_a_schedule_that_stays_too_high():
    run = spiked(scheduler=spike(22, 3.0, length=100)).train(batches(32))
    assert "for 200 steps, and then at 1.5 or less" in run.guard.incidents[0].message


@pytest.mark.parametrize(("losses", "bad_batch"), [([90.0, 9.0, 7.0], True), ([15.0, 90.0, 800.0], False)])
def test_a_bad_batch_is_told_from_a_rate_that_is_too_high(losses, bad_batch):
    assert Spike(0, None, None, 1.0, None, first=losses).began_with_bad_batch is bad_batch
