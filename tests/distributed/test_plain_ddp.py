"""`Guard` in a plain loop on two ranks. The reference is unguarded DDP, in which a muted batch is a skipped one."""

import json
import math
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from amp_recipes import Guard, NumericsError, keep_in_fp32
from amp_recipes.numerics.cpu.cuda_policy import cuda_autocast_policy
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from amp_recipes.torch_hooks.private_ddp import collectives_so_far
from tests.distributed.pair import LOOPBACK
from tests.distributed.two_ranks import SyncedNorm
from tests.integrations.lightning.models import PIN, Embeds, Net, assert_same, make_batch, make_batches, state_of
from tests.toys import overflowing_mlp


class Branches(Net):
    """One layer is never used, and another on some batches of rank zero alone."""

    def __init__(self):
        super().__init__()
        self.never, self.sometimes = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, batch):
        output = super().forward(batch)
        return output + self.sometimes(output) if dist.get_rank() == 0 and batch["index"] % 3 == 0 else output


@dataclass
class Result:
    state: dict
    after_each_batch: list
    updates: int
    incidents: list
    status: Any

    @property
    def story(self):
        return [(incident.rank, incident.cause, incident.action) for incident in self.incidents]


class Script(ExitStack):
    """A user's training script on one rank.

    Args:
        guard: The guard's options, or None for a script without one.
        window: How many batches make an update. `no_sync` says where the script turns DDP off for all but the last:
            "outside" the protected function, "inside" it, or around its "forward" pass alone.
        parts: Into how many backward passes the function splits its batch, under `no_sync` for all but the last.
    """

    def __init__(
        self,
        guard,
        *,
        model=Net,
        ddp=None,
        hook=None,
        compiled=None,
        half=False,
        dtype=torch.float16,
        window=1,
        no_sync=None,
        parts=1,
    ):
        super().__init__()
        self.rank, self.dtype, self.half = dist.get_rank(), dtype, half
        self.window, self.no_sync, self.parts = window, no_sync, parts
        self.module = model().half() if half else model()
        if compiled:
            torch.compiler.reset()
        inner = torch.compile(self.module, backend="aot_eager") if compiled == "inside" else self.module
        self.model = DistributedDataParallel(inner, **ddp or {})
        if hook:
            self.model.register_comm_hook(None, hook)
        if compiled == "outside":
            self.model = torch.compile(self.model, backend="aot_eager")
        self.optimizer = self.module.configure_optimizers()
        self.optimizer.register_step_post_hook(lambda *_: setattr(self, "updates", self.updates + 1))
        self.updates, self.seen, self.guard = 0, [], None
        if guard is None:
            self.go_unguarded()
        else:
            scale = {"init_scale": 1024.0} if dtype == torch.float16 else {}
            self.guard = self.enter_context(Guard(self.model, dtype=dtype, **scale | guard))
            self.scaler, self.autocast, self.run = self.guard.scaler, self.guard.autocast, self.guard.run

    def go_unguarded(self):
        self.enter_context(cuda_autocast_policy())
        self.enter_context(fast_half_kernels())
        mixed = self.dtype == torch.float16 and not self.half
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=mixed)
        self.autocast = partial(torch.autocast, "cpu", self.dtype, enabled=self.dtype != torch.float32)
        self.run = lambda function, *args: function(*args)

    def loss(self, batch, model=None):
        with self.autocast():
            output = (model or self.model)(batch).float()
            root = (output.sum() * 0 + batch["offset"]).sqrt()
            return (F.mse_loss(output, batch["y"]) + root - 1) * batch["weight"] / 8

    def unsynced(self, where, last):
        return self.model.no_sync() if where == self.no_sync and not last else nullcontext()

    def forward_backward(self, batch, last):
        for part in range(self.parts):
            with self.unsynced("inside", last and part == self.parts - 1):
                with self.unsynced("forward", last):
                    loss = self.loss(batch["parts"][part] if "parts" in batch else batch)
                self.scaler.scale(loss).backward()
        return loss

    def train(self, faults=None, steps=range(6), pin_at=None):
        """`faults` maps a rank to its batches' faults. Of several parts, the last one has the fault."""
        for index in steps:
            seed, last = 100 * self.rank + index, (index + 1) % self.window == 0
            batch = make_batch(seed, (faults or {}).get(self.rank, {}).get(index)) | {"index": index}
            if self.parts > 1:
                batch = {"parts": [make_batch(seed + 50) | {"weight": batch["weight"]}] * (self.parts - 1) + [batch]}
            if index == pin_at:
                keep_in_fp32(self.module, PIN)
            with self.unsynced("outside", last):
                self.run(self.forward_backward, batch, last)
            if last:
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
            # Until the batch that averages, a rank may have pins of its own, which widen half weights.
            guarded = self.guard and (last and self.guard.fp32_modules, self.guard.skipped, list(self.guard.incidents))
            weights = [weight.detach().clone() for weight in self.module.parameters() if last or not self.half]
            self.seen.append((weights, self.scaler.get_scale(), guarded))

    def evaluate(self, batches, model=None):
        self.model.eval()
        with torch.no_grad():
            losses = [self.guard.evaluate(self.loss, batch | {"index": 1}, model).item() for batch in batches]
        self.model.train()
        return losses

    def result(self):
        found = (list(self.guard.incidents), self.guard.status) if self.guard else ([], None)
        return Result(state_of(self.module), self.seen, self.updates, *found)


def train(rank, guard, faults=None, *, count=6, pin_at=None, script=Script, **setup):
    with script(guard, **setup) as running:
        running.train(faults, range(count), pin_at)
        return running.result()


def agreed(results):
    """Rank zero's result, once it is sure that each batch left the ranks equal weights, scale, pins and incidents."""
    first, second = results
    for (weights, scale, found), (others, *other) in zip(first.after_each_batch, second.after_each_batch, strict=True):
        assert_same(weights, others)
        assert [scale, found] == other
    assert (first.incidents, first.status, first.updates) == (second.incidents, second.status, second.updates)
    return first


def assert_follows(guarded, unguarded, setup):
    """Averaging by hand in the middle of an accumulation adds the same numbers in another order.

    And it leaves out the communication hook.
    """
    inexact = {"window", "parts", "hook"} & set(setup)
    torch.testing.assert_close(guarded.state, unguarded.state, rtol=0, atol=2e-5 if inexact else 0)


BATCH_NORM = {"model": partial(Net, norm=nn.BatchNorm1d, dropout=0.2)}
SETUPS = {
    "plain": {},
    "no-sync-outside": {"window": 2, "no_sync": "outside"},
    "no-sync-inside": {"window": 2, "no_sync": "inside"},
    "no-sync-forward": {"window": 2, "no_sync": "forward"},
    "two-passes": {"parts": 2, "no_sync": "inside"},
    "unused": {"model": Branches, "ddp": {"find_unused_parameters": True}, "window": 3, "no_sync": "outside"},
    "static": {"ddp": {"static_graph": True}},
    "bucket-view": {"ddp": {"gradient_as_bucket_view": True}, "window": 2, "no_sync": "inside"},
    "hook": {"hook": fp16_compress_hook},
    "sparse": {"model": Embeds},
}
EVERY = SETUPS | {"collective": {"model": partial(Net, norm=SyncedNorm)}, "batch-norm": BATCH_NORM}
EVERY["batch-norm-no-sync"] = BATCH_NORM | SETUPS["no-sync-outside"]


def with_setups(*names):
    return pytest.mark.parametrize("setup", [EVERY[name] for name in names], ids=names)


@with_setups(*EVERY)
def test_a_healthy_run_is_unguarded_ddp_and_transient_faults_leave_no_trace(pair, setup):
    healthy, unguarded = pair.run(train, {}, **setup), pair.run(train, None, **setup)
    assert agreed(healthy).incidents == []
    assert_same([result.state for result in healthy], [result.state for result in unguarded])

    retried = pair.run(train, {}, {0: {0: "glitch"}, 1: {3: "glitch", 4: "glitch"}}, **setup)
    assert [(i.cause, i.action) for i in agreed(retried).incidents] == [("transient", "retried")] * 3
    for rank in range(2):  # each has buffers of its own
        assert_follows(retried[rank], unguarded[rank], setup)


class Distilling(Script):
    """The teacher overflows on rank one alone."""

    def __init__(self, guard):
        super().__init__(guard)
        self.teacher = overflowing_mlp()

    def loss(self, batch, model=None):
        with self.autocast(), torch.no_grad():
            targets = self.teacher(batch["x"] * (self.rank or 1e-3)).float()
        return super().loss(batch | {"y": targets}, model)


def test_a_teachers_overflow_on_one_rank_is_pinned_on_both(pair):
    result = agreed(pair.run(train, {}, count=3, script=Distilling))
    assert (result.story, result.incidents[0].module) == ([(1, "precision", "pinned")], "teacher.0")


@with_setups("plain", "no-sync-inside", "two-passes", "unused", "static", "bucket-view")
def test_a_bad_batch_costs_that_batch_alone(pair, setup):
    guarded = agreed(pair.run(train, {}, {0: {0: "nan", 4: "root"}, 1: {1: "root", 3: "nan"}}, **setup))
    muted = {0: {0: "muted", 4: "muted"}, 1: {1: "muted", 3: "muted"}}
    assert [(i.rank, i.cause) for i in guarded.incidents] == [(0, "data"), (1, "math"), (1, "data"), (0, "math")]
    assert (guarded.status.skipped_batches, guarded.status.loss_scale) == (4, 1024)
    assert_follows(guarded, pair.run(train, None, muted, **setup)[0], setup)


@with_setups("static", "batch-norm")
def test_a_batch_that_is_bad_on_both_ranks_makes_no_update(pair, setup):
    guarded = agreed(pair.run(train, {}, {rank: {0: "nan", 3: "nan"} for rank in range(2)}, **setup))
    assert [skipped for _, _, (_, skipped, _) in guarded.after_each_batch] == [True, False, False, True, False, False]
    assert (guarded.updates, guarded.status.skipped_batches) == (4, 4)


@with_setups("no-sync-outside", "no-sync-inside", "no-sync-forward")
def test_a_window_with_a_batch_that_is_bad_on_both_ranks_still_counts(pair, setup):
    bad, muted = ({rank: dict.fromkeys([0, 3], fault) for rank in range(2)} for fault in ("nan", "muted"))
    assert_follows(agreed(pair.run(train, {}, bad, **setup)), pair.run(train, None, muted, **setup)[0], setup)


@with_setups("plain", "unused", "static", "bucket-view", "collective")
def test_an_overflow_on_one_rank_pins_both(pair, setup):
    faults = {1: {0: "overflow"}}  # before DDP has settled its buckets; the next test comes later
    guarded = agreed(pair.run(train, {}, faults, **setup))
    assert (guarded.story, guarded.status.fp32_modules) == ([(1, "precision", "pinned")], PIN)
    assert_follows(guarded, pair.run(train, None, faults, pin_at=0, **setup)[0], setup)


@pytest.mark.parametrize(
    ("name", "at"),
    [(name, 1) for name in ("plain", "static", "no-sync-inside", "two-passes", "batch-norm-no-sync")]
    + [(name, 4) for name in ("unused", "bucket-view", "batch-norm", "batch-norm-no-sync")],
)
def test_an_exception_of_half_precision_on_one_rank_is_cured(pair, name, at):
    faults, setup = {1: {at: "raises"}}, EVERY[name]
    guarded = agreed(pair.run(train, {}, faults, **setup))
    assert guarded.story == [(1, "precision", "pinned")]
    assert_follows(guarded, pair.run(train, None, faults, pin_at=at, **setup)[0], setup)


@with_setups("no-sync-inside", "two-passes", "hook")
def test_a_scale_that_overflows_is_lowered_on_both_ranks_and_loses_no_batch(pair, setup):
    guarded = agreed(pair.run(train, {"init_scale": 2.0**24}, **setup))
    unguarded = pair.run(train, None, **setup)[0]
    assert guarded.status.loss_scale < 2**24 and guarded.updates == unguarded.updates
    torch.testing.assert_close(guarded.state, unguarded.state, rtol=0, atol=1e-4)


@with_setups("plain", "two-passes", "unused", "static", "bucket-view", "batch-norm")
def test_half_weights_follow_fp32_through_a_pin_and_a_lower_scale(pair, setup):
    faults = {0: {3: "overflow"}}
    guarded = agreed(pair.run(train, {"init_scale": 2.0**24}, faults, half=True, **setup))
    assert guarded.status.fp32_modules == PIN and guarded.state["wide.weight"].dtype == torch.float32
    assert guarded.status.loss_scale < 2**24 and guarded.status.skipped_batches == 0
    fp32 = pair.run(train, None, faults, dtype=torch.float32, **setup)[0]
    torch.testing.assert_close(guarded.state, fp32.state, rtol=0, atol=1e-3, check_dtype=False)


def test_different_faults_on_the_ranks_in_one_step_each_get_their_remedy(pair, tmp_path):
    guarded = agreed(pair.run(train, {"log_dir": tmp_path}, {0: {2: "overflow"}, 1: {2: "nan"}}))
    assert sorted(guarded.story) == [(0, "precision", "pinned"), (1, "data", "skipped")]
    assert_same(guarded.state, pair.run(train, None, {0: {2: "overflow"}, 1: {2: "muted"}}, pin_at=2)[0].state)
    lines = map(json.loads, (tmp_path / "incidents.jsonl").read_text().splitlines())
    assert [(line["rank"], line["cause"], line["action"]) for line in lines] == guarded.story


def test_a_nan_that_a_collective_has_spread_costs_both_batches_and_names_its_rank(pair):
    guarded = agreed(pair.run(train, {}, {1: {5: "nan"}}, **EVERY["collective"]))
    assert (guarded.story, guarded.status.skipped_batches) == ([(1, "data", "skipped")], 2)
    assert_same(guarded.state, pair.run(train, None, count=5, **EVERY["collective"])[0].state)


def test_a_communication_hook_survives_a_new_reducer(pair):
    faults = {1: {0: "raises"}}
    compressed, exact = (agreed(pair.run(train, {}, faults, hook=hook)) for hook in (fp16_compress_hook, None))
    assert_same(compressed.after_each_batch[0][0], exact.after_each_batch[0][0])
    assert not torch.equal(compressed.state["head.weight"], exact.state["head.weight"])


@pytest.mark.parametrize("compiled", ["outside", "inside"])
@pytest.mark.slow
def test_a_compiled_model_is_cured_on_both_ranks(pair, compiled):
    guarded = agreed(pair.run(train, {}, {0: {1: "nan"}, 1: {3: "overflow"}}, compiled=compiled))
    assert guarded.story == [(0, "data", "skipped"), (1, "precision", "pinned")]
    assert guarded.status.fp32_modules == PIN
    assert_same(guarded.state, pair.run(train, None, {0: {1: "muted"}, 1: {3: "overflow"}}, pin_at=3)[0].state)


class SamplesFirst(Script):
    def loss(self, batch, model=None):
        torch.multinomial(batch["x"].softmax(1), 1)  # it refuses NaN
        return super().loss(batch, model)


class ChecksLast(Script):
    def forward_backward(self, batch, last):
        if not super().forward_backward(batch, last).isfinite():
            raise ValueError("The loss is not finite.")


def test_an_exception_after_the_backward_pass_is_cured(pair):
    faults = {1: {2: "overflow"}}
    guarded = agreed(pair.run(train, {}, faults, script=ChecksLast))
    assert guarded.story == [(1, "precision", "pinned")]
    assert_same(guarded.state, pair.run(train, None, faults, pin_at=2)[0].state)


@pytest.mark.parametrize(("name", "at"), [("plain", 1), ("batch-norm", 3)])
def test_an_exception_before_the_model_is_called_hangs_no_rank(pair, name, at):
    """The other rank is then in a collective of DDP's: it shares its buckets in the second step, and its buffers."""
    guarded = agreed(pair.run(train, {}, {1: {at: "nan"}}, script=SamplesFirst, **EVERY[name]))
    assert (guarded.story, guarded.updates) == ([(1, "data", "skipped")], 5)


def evaluate_between(rank, counts, finder, *, through_wrapper, at=2, **setup):
    with Script({}, **setup) as script:
        script.train(steps=range(at))
        batches = make_batches({counts[rank] - 1: "overflow"} if rank == finder else None, count=counts[rank])
        losses = script.evaluate(batches, None if through_wrapper else script.module)
        assert all(map(math.isfinite, losses))
        script.train(steps=range(at, 6))
        result = script.result()
        del result.after_each_batch[:at]
        return result


@pytest.mark.parametrize(("name", "half"), [("batch-norm", False), ("batch-norm", True), ("unused", True)])
@pytest.mark.parametrize(
    ("counts", "finder", "through_wrapper"),
    [((2, 0), 0, False), ((1, 3), 1, True), ((3, 1), 1, True)],
    ids=["rank-zero-alone", "last-batch", "first-batch"],
)
def test_a_pin_that_one_rank_finds_in_evaluation_reaches_both(pair, name, half, counts, finder, through_wrapper):
    setup = EVERY[name]
    guarded = agreed(pair.run(evaluate_between, counts, finder, through_wrapper=through_wrapper, half=half, **setup))
    assert (guarded.story, guarded.status.fp32_modules) == ([(finder, "precision", "pinned")], PIN)
    unguarded = pair.run(train, None, pin_at=2, dtype=torch.float32 if half else torch.float16, **setup)[0]
    # The other rank has the pin from the second batch on.
    torch.testing.assert_close(guarded.state, unguarded.state, rtol=0, atol=1e-3 if half else 1e-4, check_dtype=False)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@with_setups("batch-norm", "static")
def test_a_wrapper_on_a_single_rank_follows_retyped_weights(one_rank, setup):
    guarded = evaluate_between(0, [2], 0, through_wrapper=True, half=True, **setup)
    assert (guarded.status.fp32_modules, guarded.updates) == (PIN, 6)


def end_with_evaluation(rank):
    with warnings.catch_warnings(record=True, action="always") as caught, Script({}) as script:
        script.train(steps=range(1))
        script.evaluate(make_batches({0: "nan"}, count=rank))
    return [str(warning.message) for warning in caught if "validate" in str(warning.message)], script.result().story


def test_a_rank_warns_on_closing_of_what_rank_zero_never_learnt(pair):
    first, ((warning,), story) = pair.run(end_with_evaluation)
    assert (first, story) == (([], []), [(1, "data", "reported")])
    assert "rank 1" in warning


FAULTS = {0: {1: "nan"}, 1: {2: "overflow", 4: "nan"}}


def save_on_rank_zero(rank, **setup):
    with Script({}, **setup) as script:
        script.train(FAULTS, range(4))
        if rank == 0:
            torch.save([part.state_dict() for part in (script.module, script.optimizer, script.guard)], "saved.pt")
        script.train(FAULTS, range(4, 8))
        return script.result()


def resume(rank, **setup):
    with Script({}, **setup) as script:
        for part, state in zip((script.module, script.optimizer, script.guard), torch.load("saved.pt"), strict=True):
            part.load_state_dict(state)
        script.train(FAULTS, range(4, 8))
        return script.result()


@pytest.mark.parametrize("half", [False, True], ids=["mixed", "half"])
def test_resuming_from_what_rank_zero_saved_equals_an_unbroken_run(pair, half):
    unbroken, resumed = (agreed(pair.run(scenario, half=half)) for scenario in (save_on_rank_zero, resume))
    assert_same(resumed.state, unbroken.state)
    assert (resumed.status, resumed.incidents) == (unbroken.status, unbroken.incidents)
    assert len(resumed.incidents) == 3


def raised_by(rank, scenario, *args, **kwargs):
    """A rank that raises leaves, and so ends the other's wait, as a dying process does."""
    try:
        scenario(rank, *args, **kwargs)
    except Exception as error:
        return type(error), str(error), getattr(error, "incident", None)


@pytest.mark.parametrize("options", [{"stop_on_incident": True}, {"patience": 2}], ids=["at-once", "patience"])
def test_a_stop_raises_on_every_rank_and_names_the_rank(pair, options):
    for kind, message, incident in pair.run(raised_by, train, options, {1: {2: "nan", 3: "nan"}}):
        assert (kind, incident.rank, incident.action) == (NumericsError, 1, "stopped")
        assert "rank 1" in message


def stop_in_evaluation(rank):
    with Script({"stop_on_incident": True}) as script:
        script.train(steps=range(2))
        script.evaluate(make_batches({0: "nan"}, count=1 - rank), script.module)
        script.train(steps=range(2, 3))


def test_a_stop_in_one_ranks_evaluation_raises_on_both_at_the_next_training_batch(pair):
    for kind, _, incident in pair.run(raised_by, stop_in_evaluation):
        assert (kind, incident.rank, incident.stage) == (NumericsError, 0, "validate")


def test_an_update_that_corrupts_the_weights_stops_every_rank(pair):
    model = partial(Net, optimizer=partial(torch.optim.SGD, lr=math.inf))
    assert [incident.cause for *_, incident in pair.run(raised_by, train, {}, model=model)] == ["optimizer"] * 2


@pytest.mark.parametrize(("fault", "setup"), [("bug", {}), ("bug", EVERY["collective"])])
def test_an_exception_that_cannot_be_cured_propagates_as_without_the_guard(pair, fault, setup):
    guarded, unguarded = (pair.run(raised_by, train, guard, {1: {2: fault}}, **setup) for guard in ({}, None))
    assert guarded[1] == unguarded[1]
    assert guarded[0][0] is RuntimeError and "Timed out" not in guarded[0][1]


def go_on_after_closing(rank, faults, evaluates, **setup):
    with Script({}, **setup) as script:
        script.train(faults, range(3))
        if evaluates and rank == 0:
            script.evaluate(make_batches({0: "overflow"}, count=1), script.module)
        script.guard.close()
        script.guard, script.seen = None, []
        script.go_unguarded()
        script.train(steps=range(3, 7))
        return script.result()


@pytest.mark.parametrize("half", [False, True], ids=["mixed", "half"])
@pytest.mark.parametrize(("faults", "evaluates"), [({1: {2: "raises"}}, False), ({}, True)], ids=["train", "evaluate"])
def test_the_ranks_train_on_together_after_the_guard_is_closed(pair, half, faults, evaluates):
    result = agreed(pair.run(go_on_after_closing, faults, evaluates, half=half))
    first, *_, last = (weights for weights, *_ in result.after_each_batch)
    assert not any(map(torch.equal, first, last))


def collectives_by_batch(rank, guard, **setup):
    with Script(guard, **setup) as script:
        counts = []
        for index in range(9):
            before = collectives_so_far()
            script.train(steps=[index])
            counts.append(collectives_so_far() - before)
        return counts


@pytest.mark.parametrize(
    ("setup", "extra"),
    [
        ({}, [2, 2, 2]),
        *(({"window": 3, "no_sync": where}, [0, 0, 2]) for where in ("outside", "inside", "forward")),
        (EVERY["unused"], [0, 0, 2]),
        (BATCH_NORM | {"window": 3, "no_sync": "outside"}, [2, 0, 2]),  # DDP shares the buffers in the first
        (EVERY["collective"] | {"window": 3, "no_sync": "outside"}, [2, 2, 2]),
        (EVERY["two-passes"], [3, 3, 3]),
    ],
)
def test_a_healthy_batch_adds_two_collectives_and_none_if_it_has_no_others(pair, setup, extra):
    guarded, unguarded = (pair.run(collectives_by_batch, guard, **setup)[0] for guard in ({}, None))
    assert [ours - theirs for ours, theirs in zip(guarded, unguarded, strict=True)][-3:] == extra


ALONE = {name: EVERY[name] | {"window": 3} for name in ("no-sync-outside", "no-sync-inside", "unused", "bucket-view")}
each_alone = pytest.mark.parametrize("setup", ALONE.values(), ids=ALONE)


@each_alone
@pytest.mark.parametrize("half", [False, True], ids=["mixed", "half"])
def test_what_ranks_cure_alone_reaches_both_before_the_update(pair, setup, half):
    faults = {0: {6: "glitch", 7: "nan"}, 1: {7: "raises" if half else "overflow"}}
    guarded = agreed(pair.run(train, {}, faults, count=12, half=half, **setup))
    assert guarded.story == [(0, "transient", "retried"), (0, "data", "skipped"), (1, "precision", "pinned")]
    assert (guarded.status.skipped_batches, guarded.status.retried_steps, guarded.status.fp32_modules) == (1, 2, PIN)
    assert [len(incidents) for _, _, (_, _, incidents) in guarded.after_each_batch[6:9]] == [0, 0, 3]
    fp32 = pair.run(train, None, {0: {7: "muted"}, 1: faults[1]}, count=12, dtype=torch.float32, **setup)[0]
    torch.testing.assert_close(guarded.state, fp32.state, rtol=0, atol=1e-3, check_dtype=False)


def train_at_the_limit(rank, guard, **setup):
    """From batch 6 on, the scale fits only some batches."""
    with Script(guard, **setup) as script:
        script.train(steps=range(6))
        if guard is not None:
            script.scaler.update(2.0**24)
        script.train(steps=range(6, 12))
        return script.result()


@pytest.mark.parametrize("half", [False, True], ids=["mixed", "half"])
def test_a_scale_that_ranks_lower_alone_is_lowered_on_both_and_loses_no_batch(pair, half):
    setup = ALONE["no-sync-outside"]
    guarded = agreed(pair.run(train_at_the_limit, {}, half=half, **setup))
    assert guarded.status.loss_scale < 2**24 and (guarded.status.skipped_batches, guarded.updates) == (0, 4)
    fp32 = pair.run(train_at_the_limit, None, dtype=torch.float32, **setup)[0]
    torch.testing.assert_close(guarded.state, fp32.state, rtol=0, atol=1e-3, check_dtype=False)


@each_alone
def test_a_stop_that_one_rank_comes_to_alone_raises_on_both(pair, setup):
    results = pair.run(raised_by, train, {"stop_on_incident": True}, {1: {6: "nan", 7: "nan"}}, count=9, **setup)
    assert [(kind, incident.rank, incident.batch_index) for kind, _, incident in results] == [(NumericsError, 1, 6)] * 2


@each_alone
def test_a_window_that_every_rank_has_skipped_by_itself_makes_no_update(pair, setup):
    faults = dict.fromkeys([0, 1], dict.fromkeys([6, 7, 8], "nan"))
    guarded = agreed(pair.run(train, {}, faults, count=12, **setup))
    assert (guarded.updates, guarded.status.skipped_batches) == (3, 6)


@pytest.mark.parametrize("at", [7, 8], ids=["unaveraged", "averaged"])
def test_a_rank_that_raises_before_its_function_has_chosen_no_sync_finds_the_others(pair, at):
    guarded = agreed(pair.run(train, {}, {1: {at: "nan"}}, count=12, script=SamplesFirst, **ALONE["no-sync-inside"]))
    assert (guarded.story, guarded.updates) == ([(1, "data", "skipped")], 4)


class ReducesOnce(Script):
    def forward_backward(self, batch, last):
        loss = super().forward_backward(batch, last)
        if batch["index"] == 7:
            dist.all_reduce(torch.ones(3))
        return loss


def test_a_batch_that_fails_alone_is_not_replayed_if_it_has_a_collective_after_all(pair):
    faults = {1: {7: "overflow", 10: "overflow"}}
    guarded = agreed(pair.run(train, {}, faults, count=12, script=ReducesOnce, **ALONE["no-sync-outside"]))
    assert [(i.batch_index, i.action) for i in guarded.incidents] == [(7, "skipped"), (10, "pinned")]


def guard_the_module_alone(rank):
    model = DistributedDataParallel(nn.Linear(2, 2))
    with Guard(model.module, dtype=torch.float32) as guard:
        guard.run(lambda x: model(x).sum().backward(), torch.ones(2))


def wrap_a_part(rank):
    Guard(nn.Sequential(DistributedDataParallel(nn.Linear(2, 2)), nn.Linear(2, 2)))


def wrap_in_a_subgroup(rank):
    Guard(DistributedDataParallel(nn.Linear(2, 2), process_group=dist.new_group([0, 1])))


def join_uneven_inputs(rank):
    with Script({}) as script, script.model.join():
        script.train(steps=range(2 + rank))


@pytest.mark.parametrize(
    ("scenario", "advice"),
    [
        (guard_the_module_alone, "pass the wrapper"),
        (wrap_a_part, "around the whole model"),
        (wrap_in_a_subgroup, "default process group"),
        (join_uneven_inputs, "same number of batches"),
    ],
)
def test_what_would_hang_or_go_unchecked_is_refused_on_both_ranks(pair, scenario, advice):
    for _, message, _ in pair.run(raised_by, scenario):
        assert advice in message
