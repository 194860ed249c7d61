"""FSDP2 on two gloo ranks: the shards are checked, and the ranks replay, skip, pin and go back together."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from amp_recipes import AmpGuard, Guard, NumericsError, attach, keep_in_fp32
from tests.audit.models import RoundsInBackward, Waves
from tests.distributed.sharded import blocks, data_of, shard, train, whole
from tests.divergence import runs
from tests.loop import test_diagnose_sharded
from tests.toys import Apply, Glitch, Toy, summary, trainer

MODES = ["fp16 autocast", "bf16 autocast", "fp16 policy", "bf16 policy"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same(first, second):
    torch.testing.assert_close(whole(first), whole(second), rtol=0, atol=0)


def healthy(rank, mode, **settings):
    guarded, unguarded = (shard(blocks(nn.Dropout(0.1)), mode) for _ in range(2))
    with warnings.catch_warnings(action="error", category=UserWarning):
        torch.manual_seed(rank)
        guard = train(guarded, mode, data_of(rank), options={"audit_every": 3}, **settings)
    torch.manual_seed(rank)
    train(unguarded, mode, data_of(rank), **settings)
    assert_same(guarded, unguarded)
    return summary(guard)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [*(slow(mode, {}) for mode in MODES), (MODES[0], {"accumulate": 2}), (MODES[3], {"accumulate": 2, "sync": False})],
)
def test_a_healthy_run_equals_the_unguarded_one(pair, mode, settings):
    assert pair.run(healthy, mode, **settings) == [[], []]


def pinned(rank, mode, make):
    guard = train(net := shard(make(), mode), mode, data_of(rank), options={})
    by_hand = keep_in_fp32(shard(make(), mode), guard.fp32_modules)
    train(by_hand, mode, data_of(rank), options={"audit_every": 0})
    assert_same(net, by_hand)
    return summary(guard), guard.status.skipped_batches, guard.status.fp32_share


def overflowing():
    return blocks(loud=True)


def overflowing_activations():
    return blocks(Apply(lambda x: x * 300 * 300 * 10))


def rounding_in_backward():
    return blocks(RoundsInBackward())


def rounding():
    return blocks(Waves())


@pytest.mark.parametrize(
    ("mode", "make", "cause", "module", "share"),
    [
        ("fp16 autocast", overflowing, "precision", "0.0", 80 / 399),
        ("fp16 policy", overflowing, "precision", "0.0", 80 / 399),
        slow("fp16 policy", overflowing_activations, "precision", "0.1", 0),
        ("bf16 autocast", rounding, "rounding", "0.1", 0),
        ("bf16 autocast", rounding_in_backward, "rounding", "0.1", 0),
    ],
)
def test_a_pin_cures_it_on_all_ranks(pair, mode, make, cause, module, share):
    assert pair.run(pinned, mode, make) == [([(0, cause, module, "pinned")], 0, pytest.approx(share))] * 2


def one_bad_batch(rank, mode, bad=2, **settings):
    data = data_of(rank, 6, nan_in=[bad] if rank == 1 else [])
    guard = train(net := shard(blocks(), mode), mode, data, options={}, **settings)
    if not settings:
        train(without := shard(blocks(), mode), mode, data[:2] + data[3:])
        assert_same(net, without)
    return [(each.cause, each.action, each.rank) for each in guard.incidents], whole(net)


@pytest.mark.parametrize("mode", ["fp16 autocast", "bf16 policy"])
def test_one_ranks_bad_batch_is_skipped_on_all(pair, mode):
    assert [found for found, _ in pair.run(one_bad_batch, mode)] == [[("data", "skipped", 1)]] * 2


@pytest.mark.parametrize("bad", [slow(1), 2], ids=["in the middle", "the last"])
def test_a_bad_micro_batch_is_taken_out_of_gradients_that_are_not_reduced_yet(pair, bad):
    reduced, held = (pair.run(one_bad_batch, "fp16 autocast", bad, accumulate=3, sync=on)[0] for on in (True, False))
    assert held[0] == [("data", "skipped", 1)]
    torch.testing.assert_close(held[1], reduced[1])


def glitched(rank, op, call):
    mode = "bf16 autocast"
    with Glitch(op, *[call] * (rank == 1)):  # simulated; it counts the calls, so an audit's replay might take it
        guard = train(net := shard(blocks(), mode), mode, data_of(rank), options={"audit_every": 0})
    train(unguarded := shard(blocks(), mode), mode, data_of(rank))
    assert_same(net, unguarded)
    return summary(guard)


@pytest.mark.parametrize(("op", "module"), [("relu", "1.2"), ("threshold_backward", "1.2")])
def test_a_simulated_glitch_on_one_rank_is_retried(pair, op, module):
    assert pair.run(glitched, op, 2) == [[(2, "transient", module, "retried")]] * 2


def root_of_zero(rank):
    net = shard(blocks(Apply(lambda x: x + (x * 0 + 1 - rank).sqrt())), "bf16 autocast")
    guard = train(net, "bf16 autocast", data_of(rank, 1), options={})
    return [(each.cause, each.module, each.rank) for each in guard.incidents]


def test_a_bad_gradient_in_the_first_unit_is_traced_to_its_rank(pair):
    assert pair.run(root_of_zero) == [[("math", "0.1", 1)]] * 2


def raises_between_units(rank, at, bug):
    def layer(x):
        if rank == 1 and x.requires_grad and calls.count(False) > at and (bug or x.dtype != torch.float32):
            raise ValueError("no")
        return x

    def count(guard, _):
        net.register_forward_pre_hook(lambda *_: calls.append(guard.replaying))

    calls, mode = [], "bf16 autocast"
    try:
        guard = train(net := shard(blocks(Apply(layer)), mode), mode, data_of(rank), options={}, before=count)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return summary(guard)


@pytest.mark.parametrize("at", [0, 2])
def test_an_exception_on_one_rank_leaves_no_other_waiting(pair, at):
    assert pair.run(raises_between_units, at, False) == [[(at, "precision", "0.1", "pinned")]] * 2
    assert pair.run(raises_between_units, at, True) == ["Rank 1 raised ValueError: no", "no"]


def stopped(rank, fault):
    net = shard(blocks(), "bf16 autocast")
    if fault == "state" and rank == 1:
        net[1][1].weight.to_local().data[0, 0] = torch.nan
    with pytest.raises(NumericsError) as stop:
        train(
            net, "bf16 autocast", data_of(rank), options={}, rate=lambda _: float("inf") if fault == "update" else 0.01
        )
    return stop.value.incident.cause, stop.value.incident.module, stop.value.incident.rank


@pytest.mark.parametrize(("fault", "found"), [("state", ("state", "1.1", 1)), ("update", ("optimizer", "0.0", 0))])
def test_a_bad_shard_stops_all_ranks(pair, fault, found):
    assert pair.run(stopped, fault) == [found] * 2


def evaluated(rank):
    net, (x, _) = shard(blocks(), "fp16 autocast"), data_of(rank)[0]
    with Guard(net) as guard, torch.no_grad(), guard.autocast():
        outputs = [guard.evaluate(net, x * (1e5 if rank == 1 and index == 1 else 1)) for index in range(3)]
    return summary(guard), all(output.isfinite().all() for output in outputs)


def test_an_evaluation_is_cured_together(pair):
    assert pair.run(evaluated) == [([(0, "precision", "0.0", "pinned")], True)] * 2


def diverged(rank, sharded):
    mode, data = "bf16 autocast", runs.batches(32, seed=rank)
    options, rate = {"on_divergence": "roll_back"}, lambda step: 30.0 if step == 22 else 0.02
    if sharded:
        guard = train(net := shard(blocks(), mode), mode, data, options=options, rate=rate)
    else:
        wrapper = nn.parallel.DistributedDataParallel(net := blocks())
        wrapper.set_requires_gradient_sync = lambda _: None
        guard = train(wrapper, mode, data, options=options, rate=rate)
    (plain := blocks()).load_state_dict(whole(net))
    return summary(guard), runs.final_loss(plain)


@pytest.mark.parametrize("sharded", [True, slow(False)], ids=["FSDP2", "DDP"])
def test_the_ranks_roll_back_together(pair, sharded):
    first, second = pair.run(diverged, sharded)
    assert first == second
    assert (first[0], first[1] < 0.5) == ([(28, "divergence", None, "rolled_back")], True)


def resumed(rank, folder):
    def save(guard, optimizer):
        weights, state = get_state_dict(first, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
        saved.update(guard.state_dict())

    def load(guard, optimizer):
        weights, state = get_state_dict(second, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        set_state_dict(second, optimizer, model_state_dict=weights, optim_state_dict=state)
        guard.load_state_dict(saved)

    mode, data, saved = "fp16 policy", data_of(rank), {}
    first, second, unbroken = (shard(overflowing(), mode) for _ in range(3))
    train(first, mode, data[:2], options={}, after=save)
    guard = train(second, mode, data[2:], options={}, before=load)
    train(unbroken, mode, data, options={})
    assert_same(second, unbroken)
    return summary(guard)


def test_a_run_resumes_from_a_sharded_checkpoint(pair, tmp_path):
    assert pair.run(resumed, tmp_path) == [[(0, "precision", "0.0", "pinned")]] * 2


class Sharded(Toy):
    def configure_model(self):
        for unit in (self.net[0], self.net[1], self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, index):
        self.log("score", self.loss(batch), batch_size=1)

    def val_dataloader(self):
        return self.train_dataloader()


def under_lightning(rank, folder):
    def fit(make, epochs, *callbacks, ckpt_path=None, **faults):
        model, strategy = Sharded(make(), data_of(rank, **faults)), ModelParallelStrategy(2, 1)
        settings = {"strategy": strategy, "devices": 2, "precision": "bf16-mixed", "use_distributed_sampler": False}
        (fitting := trainer(*callbacks, max_epochs=epochs, **settings)).fit(model, ckpt_path=ckpt_path)
        return model, fitting

    assert_same(fit(blocks, 1, AmpGuard())[0], fit(blocks, 1)[0])
    faults = {"nan_in": [1] * rank}
    fit(rounding, 1, AmpGuard(), **faults)[1].save_checkpoint(folder / "saved")
    model, _ = fit(rounding, 2, guard := AmpGuard(), ckpt_path=folder / "saved", **faults)
    assert_same(model, fit(rounding, 2, AmpGuard(), **faults)[0])
    return [(each.step, each.cause, each.action) for each in guard.incidents if each.stage == "train"]


@pytest.mark.slow
def test_under_lightning_with_a_resume(pair, tmp_path):
    found = [(0, "rounding", "pinned"), (1, "data", "skipped"), (5, "data", "skipped")]
    assert pair.run(under_lightning, tmp_path) == [found] * 2


def through_accelerate(rank):
    """accelerate offers FSDP only on accelerators, so it is told by hand to take that way on these CPUs."""
    import os

    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState

    def run(make, guarded):
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="size_based_wrap", min_num_params=70)
        plugin.set_mixed_precision("bf16")
        accelerator.state.distributed_type, accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin
        net = make()
        guard, optimizer = attach(accelerator, net) if guarded else None, torch.optim.Adam(net.parameters(), 0.01)
        net, optimizer = accelerator.prepare(net, optimizer)

        def forward_backward(x, y):
            accelerator.backward((net(x).float() - y).square().mean())

        for batch in data_of(rank):
            guard.run(forward_backward, *batch) if guard else forward_backward(*batch)
            optimizer.step()
            optimizer.zero_grad()
        AcceleratorState._reset_state(reset_partial_state=True)
        return net, guard

    environment = dict(os.environ)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    try:
        (guarded, _), (unguarded, _) = run(blocks, True), run(blocks, False)
        assert hasattr(guarded[0][0].weight, "full_tensor")
        assert_same(guarded, unguarded)
        return summary(run(lambda: blocks(Apply(lambda x: x + 300 - 300)), True)[1])
    finally:
        os.environ.clear()
        os.environ.update(environment)


def test_through_accelerate(pair):
    assert pair.run(through_accelerate) == [[(0, "rounding", "0.1", "pinned")]] * 2


def pipeline_stage(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"])


def half_shards(model):
    return test_diagnose_sharded.fsdp2(model.half())


def refusal(rank, wrap):
    with pytest.raises(ValueError) as refused:
        Guard(wrap(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))))
    return str(refused.value)


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (test_diagnose_sharded.fsdp1, "FSDP1"),
        (test_diagnose_sharded.tensor_parallel, "tensor parallelism"),
        (pipeline_stage, "pipeline parallelism"),
        (half_shards, "MixedPrecisionPolicy(param_dtype=torch.float16)"),
    ],
)
def test_other_ways_to_shard_are_refused_by_name(pair, wrap, name):
    assert all(name in message for message in pair.run(refusal, wrap))
