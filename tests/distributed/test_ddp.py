"""Training on two ranks. The reference is unguarded DDP, in which a muted batch stands for a skipped one."""

import json
import math
import warnings
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

from amp_recipes import AmpGuard, NonFiniteCheck
from amp_recipes.torch_hooks.private_ddp import collectives_so_far
from tests.distributed.two_ranks import Branches, Gathers, Logs, SyncedNorm, agreed, train
from tests.integrations.lightning.models import (
    PIN,
    ByHand,
    Checkpointed,
    Embeds,
    Net,
    PinAt,
    TwoOptimizers,
    assert_same,
    each_guard,
    each_pinning_guard,
    make_batches,
)

SETUPS = {
    "plain": {},
    "accumulation": {"accumulate_grad_batches": 2},
    "unused-accumulation": {"model": Branches, "ddp": {"find_unused_parameters": True}, "accumulate_grad_batches": 3},
    "static": {"ddp": {"static_graph": True}},
    "bucket-view-accumulation": {"ddp": {"gradient_as_bucket_view": True}, "accumulate_grad_batches": 2},
    "sync-dist": {"model": Logs},
    "checkpointing": {"model": partial(Checkpointed, True)},
    "sparse": {"model": Embeds},
    "manual": {"model": TwoOptimizers},
    "manual-accumulation": {"model": ByHand},
    "manual-static": {"model": partial(ByHand, every=1), "ddp": {"static_graph": True}},
    "manual-toggled": {"model": partial(TwoOptimizers, toggle=True), "ddp": {"find_unused_parameters": True}},
}
COMMUNICATING = {"all-gather": {"model": Gathers}, "synced-norm": {"model": partial(Net, norm=SyncedNorm)}}
EVERY = SETUPS | COMMUNICATING


def with_setups(*names):
    return pytest.mark.parametrize("setup", [EVERY[name] for name in names], ids=names)


each_setup, each_communicating_setup, every_setup = (with_setups(*some) for some in (SETUPS, COMMUNICATING, EVERY))
DEMANDING = ("unused-accumulation", "static", "bucket-view-accumulation", "manual-toggled", "manual-static")


def assert_follows(guarded, unguarded, setup):
    """Averaging by hand in the middle of an accumulation adds the same numbers in another order."""
    if "accumulate_grad_batches" in setup:
        torch.testing.assert_close(guarded.state, unguarded.state, rtol=0, atol=2e-5)
    else:
        assert_same(guarded.state, unguarded.state)


@each_guard
def test_each_callback_skips_a_bad_batch_on_its_rank_alone(pair, make_guard):
    guarded = agreed(pair.run(train, make_guard, {1: {2: "nan"}}))
    assert guarded.story == [(1, 2, "data", "skipped")]
    assert "rank 1" in guarded.incidents[0].message
    assert_same(guarded.state, pair.run(train, None, {1: {2: "muted"}})[0].state)


def test_a_new_reducer_does_not_share_the_buffers_in_the_middle_of_an_accumulation(pair):
    guard, model = partial(AmpGuard, master_weights=True), partial(Net, norm=torch.nn.BatchNorm1d)
    results = pair.run(train, guard, {1: {0: "nan"}}, model=model, precision="bf16-true", accumulate_grad_batches=100)
    counts = [int(value) for result in results for name, value in result.state.items() if "num_batches" in name]
    assert counts[1] == counts[0] - 1


@every_setup
def test_a_healthy_run_is_unchanged_ddp_and_transient_faults_leave_no_trace(pair, setup):
    guarded, unguarded = agreed(pair.run(train, AmpGuard, **setup)), pair.run(train, **setup)[0]
    assert guarded.incidents == []
    assert_same(guarded.state, unguarded.state)
    assert guarded.logged == unguarded.logged

    guarded = agreed(pair.run(train, AmpGuard, {0: {0: "glitch"}, 1: {3: "glitch"}}, **setup))
    assert [(i.cause, i.action) for i in guarded.incidents] == [("transient", "retried")] * 2
    assert_follows(guarded, unguarded, setup)
    assert guarded.logged == unguarded.logged


@each_setup
def test_a_bad_batch_costs_that_batch_alone(pair, setup):
    guarded = agreed(pair.run(train, AmpGuard, {0: {0: "nan", 4: "root"}, 1: {1: "root", 3: "nan"}}, **setup))
    muted = {0: {0: "muted", 4: "muted"}, 1: {1: "muted", 3: "muted"}}
    assert [(i.rank, i.cause) for i in guarded.incidents] == [(0, "data"), (1, "math"), (1, "data"), (0, "math")]
    assert guarded.status.skipped_batches == 4
    assert guarded.status.loss_scale == 1024
    assert_follows(guarded, pair.run(train, None, muted, **setup)[0], setup)


@with_setups("plain", "sparse", *DEMANDING, *COMMUNICATING)
def test_an_overflow_on_one_rank_pins_both(pair, setup):
    at = 0  # before DDP has settled its buckets; the next test comes later
    faults = {1: {at: "overflow"}}
    guarded = agreed(pair.run(train, AmpGuard, faults, **setup))
    assert [(i.rank, i.module, i.action) for i in guarded.incidents] == [(1, "wide", "pinned")]
    assert guarded.status.fp32_modules == PIN
    assert_follows(guarded, pair.run(train, None, faults, extra=[PinAt(at)], **setup)[0], setup)


@with_setups("plain", "sync-dist", "manual", *DEMANDING)
def test_an_exception_of_half_precision_on_one_rank_is_cured(pair, setup):
    faults = {1: {3: "raises"}}
    guarded = agreed(pair.run(train, AmpGuard, faults, **setup))
    assert [(i.rank, i.cause, i.action) for i in guarded.incidents] == [(1, "precision", "pinned")]
    assert_follows(guarded, pair.run(train, None, faults, extra=[PinAt(3)], **setup)[0], setup)


@with_setups("plain", "synced-norm", *DEMANDING)
def test_half_weights_follow_fp32_through_a_pin_and_a_lower_scale(pair, setup):
    faults = {0: {3: "overflow"}}
    guarded = agreed(pair.run(train, partial(AmpGuard, init_scale=2**24), faults, precision="16-true", **setup))
    assert guarded.status.fp32_modules == PIN
    assert guarded.status.loss_scale < 2**24 and guarded.status.skipped_batches == 0
    fp32 = pair.run(train, None, faults, precision="32-true", **setup)[0]
    torch.testing.assert_close(guarded.state, fp32.state, rtol=0, atol=1e-3, check_dtype=False)


@each_pinning_guard
def test_different_faults_on_the_ranks_in_one_step_each_get_their_remedy(pair, make_guard):
    guarded = agreed(pair.run(train, make_guard, {0: {2: "overflow"}, 1: {2: "nan"}}))
    assert sorted(guarded.story) == [(0, 2, "precision", "pinned"), (1, 2, "data", "skipped")]
    assert_same(guarded.state, pair.run(train, None, {0: {2: "overflow"}, 1: {2: "muted"}}, extra=[PinAt(2)])[0].state)


@with_setups("plain", "accumulation", "static", "manual", "manual-accumulation")
def test_the_optimizer_is_not_called_if_no_rank_counted(pair, setup):
    window = 2 if setup.get("model") is ByHand else setup.get("accumulate_grad_batches", 1)
    guarded = agreed(pair.run(train, AmpGuard, dict.fromkeys([0, 1], dict.fromkeys(range(window), "nan")), **setup))
    assert not any(map(any, guarded.updates[:window]))
    assert all(guarded.updates[-1])


@pytest.mark.parametrize("setup", ["accumulation", "manual-accumulation"])
def test_a_window_whose_last_batch_is_bad_on_both_ranks_still_counts(pair, setup):
    guarded = agreed(pair.run(train, AmpGuard, {0: {3: "nan"}, 1: {3: "nan"}}, **SETUPS[setup]))
    unguarded = pair.run(train, None, {0: {3: "muted"}, 1: {3: "muted"}}, **SETUPS[setup])[0]
    assert_same(guarded.state, unguarded.state)


@each_communicating_setup
def test_a_nan_that_a_collective_has_spread_costs_both_batches_and_names_its_rank(pair, setup):
    guarded = agreed(pair.run(train, AmpGuard, {1: {5: "nan"}}, **setup))
    assert guarded.story == [(1, 5, "data", "skipped")]
    assert guarded.status.skipped_batches == 2
    assert_same(guarded.state, pair.run(train, count=5, **setup)[0].state)


@with_setups("plain", "unused-accumulation", "sync-dist", "manual")
def test_without_replays_a_bad_batch_hangs_no_rank(pair, setup):
    guarded = agreed(pair.run(train, partial(AmpGuard, replay=False), {1: {1: "nan", 2: "nan"}}, **setup))
    assert [(i.rank, i.cause, i.action) for i in guarded.incidents] == [(1, "data", "skipped")] * 2
    assert all(guarded.updates[-1])


def test_a_skipped_batch_stays_out_of_synchronised_logs(pair):
    guarded = agreed(pair.run(train, AmpGuard, {1: {2: "nan"}}, model=Logs))
    muted = pair.run(train, None, {1: {2: "muted"}}, model=Logs)[0]
    assert guarded.logged["batches"] == 11
    for name in ("synced_epoch", "mean_epoch"):
        assert guarded.logged[name] == pytest.approx(muted.logged[name] * 12 / 11)


@pytest.mark.parametrize("setup", [{}, {"model": Gathers}], ids=["plain", "all-gather"])
@pytest.mark.parametrize("options", [{"stop_on_incident": True}, {"patience": 2}], ids=["at-once", "patience"])
def test_a_stop_raises_on_every_rank_and_names_the_rank(pair, options, setup):
    results = pair.run(train, partial(NonFiniteCheck, **options), {1: {2: "nan", 3: "nan"}}, **setup)
    agreed(results)
    for result in results:
        assert (result.error.incident.rank, result.error.incident.action) == (1, "stopped")
        assert "rank 1" in str(result.error)


def test_an_update_that_corrupts_the_weights_stops_every_rank(pair):
    model = partial(Net, optimizer=partial(torch.optim.SGD, lr=math.inf))
    assert [result.error.incident.cause for result in pair.run(train, AmpGuard, model=model)] == ["optimizer"] * 2


class CorruptUpdate(L.Callback):
    """A simulated fault of one rank's optimizer kernel."""

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == 1 and trainer.global_rank == 1:
            trainer.optimizers[0].register_step_post_hook(lambda *_: pl_module.head.bias.data.fill_(math.nan))


@pytest.mark.parametrize(
    "then",
    [{}, {"count": 3}, {"count": 3, "validation": [make_batches()] * 2}, {"count": 3, "enable_checkpointing": True}],
    ids=["step", "end", "validation", "checkpoint"],
)
def test_an_update_that_fails_on_one_rank_stops_both(pair, tmp_path, then):
    for result in pair.run(train, AmpGuard, extra=[CorruptUpdate()], **then):
        assert result.story == [(1, 2, "optimizer", "stopped")]
        assert result.error.incident == result.incidents[0]
    assert not list(tmp_path.rglob("*.ckpt"))


def test_rank_zero_logs_the_incidents_of_both_ranks_once(pair, tmp_path):
    pair.run(train, AmpGuard, {0: {1: "nan"}, 1: {3: "root"}})
    lines = map(json.loads, (tmp_path / "incidents.jsonl").read_text().splitlines())
    assert [(line["rank"], line["cause"]) for line in lines] == [(0, "data"), (1, "math")]


def raised_by(rank, *args, **kwargs):
    """A rank that raises leaves, and so ends the other's wait, as a dying process does."""
    try:
        train(rank, *args, **kwargs)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize(("fault", "setup"), [("bug", {}), ("bug", {"model": Gathers}), ("raises", {"model": Gathers})])
def test_an_exception_that_cannot_be_cured_propagates_as_without_the_guard(pair, fault, setup):
    guarded, unguarded = (pair.run(raised_by, guard, {1: {2: fault}}, **setup) for guard in (AmpGuard, None))
    assert guarded[1] == unguarded[1]
    assert guarded[0][0] is unguarded[0][0] is RuntimeError
    assert "Timed out" not in guarded[0][1]


class CountCollectives(L.Callback):
    def on_train_batch_start(self, *_):
        self.counts = [*getattr(self, "counts", []), collectives_so_far()]

    def on_train_batch_end(self, *_):
        self.counts[-1] = collectives_so_far() - self.counts[-1]


def collectives_by_batch(rank, *args, **kwargs):
    train(rank, *args, extra=[counter := CountCollectives()], **kwargs)
    return counter.counts


@pytest.mark.parametrize(
    ("setup", "accumulate", "extra"),
    [("plain", 1, [2, 2, 2]), ("plain", 3, [0, 0, 2]), ("sync-dist", 3, [2, 2, 2]), ("manual", 1, [5, 5, 5])],
)
def test_a_healthy_micro_batch_adds_two_collectives_and_none_if_it_has_no_others(pair, setup, accumulate, extra):
    """The manual step has two backward passes, and is checked at its end too."""
    options = {**SETUPS[setup], "accumulate_grad_batches": accumulate, "count": 9}
    guarded, unguarded = (pair.run(collectives_by_batch, guard, **options)[0] for guard in (AmpGuard, None))
    assert [ours - theirs for ours, theirs in zip(guarded, unguarded, strict=True)][-3:] == extra


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_what_ranks_cure_alone_reaches_both_before_the_update(pair, precision):
    faults = {0: dict.fromkeys([6, 9, 10, 11], "nan"), 1: {7: "raises"} | dict.fromkeys([9, 10, 11], "nan")}
    options = {"accumulate_grad_batches": 3, "count": 12}
    guard = partial(AmpGuard, init_scale=1024.0)
    guarded = agreed(pair.run(train, guard, faults, precision=precision, **options))
    assert guarded.story[:2] == [(0, 2, "data", "skipped"), (1, 2, "precision", "pinned")]
    assert (guarded.status.skipped_batches, guarded.status.fp32_modules) == (7, PIN)
    fp32 = pair.run(train, None, {0: {6: "muted"}, 1: {7: "raises"}}, precision="32-true", **options | {"count": 9})[0]
    torch.testing.assert_close(guarded.state, fp32.state, rtol=0, atol=1e-3, check_dtype=False)


class Compress(L.Callback):
    def on_fit_start(self, trainer, pl_module):
        trainer.strategy.model.register_comm_hook(None, fp16_compress_hook)


def test_a_communication_hook_survives_a_cure(pair):
    faults, fp32 = {1: {0: "raises"}}, {"ddp": {"find_unused_parameters": True}}
    guarded = agreed(pair.run(train, AmpGuard, faults, extra=[Compress()], **fp32))
    uncompressed = agreed(pair.run(train, AmpGuard, faults, **fp32))
    assert not torch.equal(guarded.state["head.weight"], uncompressed.state["head.weight"])
    torch.testing.assert_close(guarded.state, uncompressed.state, rtol=0, atol=1e-3)


def test_batch_norm_statistics_are_unchanged_ddps_after_a_retry(pair):
    model = partial(Net, norm=nn.BatchNorm1d, dropout=0.2)
    guarded, unguarded = pair.run(train, AmpGuard, {1: {5: "glitch"}}, model=model), pair.run(train, model=model)
    assert_same([result.state for result in guarded], [result.state for result in unguarded])


def test_a_sharded_optimizer_works_with_fp32_weights_and_is_refused_with_masters(pair):
    model = partial(Net, optimizer=partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam))
    guarded = agreed(pair.run(train, AmpGuard, {1: {2: "nan"}}, model=model))
    assert_same(guarded.state, pair.run(train, None, {1: {2: "muted"}}, model=model)[0].state)
    for _, message in pair.run(raised_by, AmpGuard, model=model, precision="16-true"):
        assert "Master weights do not support ZeroRedundancyOptimizer" in message


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_resuming_equals_an_unbroken_run(pair, tmp_path, precision):
    run = partial(pair.run, train, AmpGuard, {0: {1: "nan"}, 1: {3: "overflow"}}, precision=precision)
    run(extra=[ModelCheckpoint(tmp_path, "first")], enable_checkpointing=True)
    resumed, unbroken = agreed(run(max_epochs=2, ckpt_path=tmp_path / "first.ckpt")), agreed(run(max_epochs=2))
    assert_same(resumed.state, unbroken.state)
    assert (resumed.status, resumed.incidents) == (unbroken.status, unbroken.incidents)


class StartsFromItsRank(Net):
    def setup(self, stage):
        self.head.weight.data += self.global_rank / 1e5  # too little for fp16 to show


def test_the_masters_start_from_rank_zeros_weights(pair):
    guarded = agreed(pair.run(train, AmpGuard, model=StartsFromItsRank, precision="16-true"))
    assert_same(guarded.state, pair.run(train, AmpGuard, precision="16-true")[1].state)


class EmptyTerm(Logs):
    def loss(self, batch):
        empty = self.global_rank == 1 and self.global_step == 2
        return super().loss(batch) + self.head.bias[: 0 if empty else 2].square().mean()


def test_a_nan_loss_with_finite_gradients_on_one_rank_lands_and_stays_out_of_the_logs(pair):
    guarded = agreed(pair.run(train, AmpGuard, model=EmptyTerm))
    assert guarded.story == [(1, 2, "math", "reported")]
    assert_same(guarded.state, pair.run(train, model=EmptyTerm)[0].state)
    assert math.isfinite(guarded.logged["synced_epoch"] + guarded.logged["mean_epoch"])


def compiled_net():
    torch.compiler.reset()
    return torch.compile(Net(), backend="eager")


def test_a_compiled_model_is_pinned_on_both_ranks(pair):
    guarded = agreed(pair.run(train, AmpGuard, {0: {1: "nan"}, 1: {3: "overflow"}}, model=compiled_net))
    unguarded = pair.run(train, None, {0: {1: "muted"}, 1: {3: "overflow"}}, extra=[PinAt(3)])[0]
    assert_same(guarded.state, unguarded.state)


@pytest.mark.parametrize("setup", ["plain", "sync-dist", "manual"])
def test_a_batch_that_raises_and_is_skipped_is_left_out_on_both_ranks(pair, setup):
    guarded = agreed(pair.run(train, NonFiniteCheck, {1: {4: "raises"}}, count=5, **SETUPS[setup]))
    assert [(incident.rank, incident.action) for incident in guarded.incidents] == [(1, "skipped")]
    assert_same(guarded.state, pair.run(train, count=4, **SETUPS[setup])[0].state)


class Samples(Net):
    def loss(self, batch):
        loss = super().loss(batch)
        torch.multinomial(loss.detach().float().expand(2).softmax(0), 1)
        return loss


def test_nan_data_that_an_op_refuses_on_one_rank_is_skipped_by_all(pair):
    guarded = agreed(pair.run(train, AmpGuard, {1: {2: "nan"}}, model=Samples))
    assert (guarded.story, guarded.error) == ([(1, 2, "data", "skipped")], None)


class Fades(Net):
    def loss(self, batch):
        return super().loss(batch).float() * (1e-15 if self.global_step > 1 else 1.0)


def underflow_warnings(rank):
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(rank, AmpGuard, model=Fades)
    return sum("gradients underflow" in str(warning.message) for warning in caught)


def test_lost_gradients_are_warned_of_by_rank_zero_alone(pair):
    assert list(pair.run(underflow_warnings)) == [1, 0]
