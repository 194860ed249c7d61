"""DeepSpeed's ZeRO on two gloo ranks, each with batches of its own. All device faults here are simulated."""

import copy
import io
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_recipes import Guard, NumericsError, cure, diagnose, guard_process
from amp_recipes.engine import session
from amp_recipes.incident import UsageError
from amp_recipes.numerics.autograd_graph import nodes_behind
from amp_recipes.torch_hooks import private_deepspeed
from benchmarks.campaign.zero import deepspeed_on_these_ranks, zero_config
from tests.hosts.deepspeed_driver import DeepSpeed, at_stage
from tests.hosts.driver import assert_same_training, sgd, squared_error
from tests.toys import Apply, Glitch, assert_same_state, mlp, overflowing_mlp, regression

STAGES = pytest.mark.parametrize("stage", [2, 1, 3])  # the default run takes the first and the last
AT_MINIMUM = "loss scale already at minimum"


def zero(stage, net, *args, config=None, **settings):
    return at_stage(DeepSpeed, stage, **config or {})(net, *args, **settings)


def dead_end(x):
    """In fp16 its gradient is NaN at any scale."""
    return (x * 1e-4 * 1e-4).abs().add(1e-12).sqrt() + x


def engine_of(deepspeed, net, stage=2, dtype=torch.float16, **config):
    return deepspeed.initialize(model=net, optimizer=sgd(net.parameters()), config=zero_config(stage, dtype, **config))[
        0
    ]


def routine_overflows(rank, stage):
    guarded, unguarded = (
        zero(stage, mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), scale=2.0**17, accumulate=2, options=options)
        for options in ({}, None)
    )
    assert_same_training(*(run.train(regression(12, seed=rank)) for run in (guarded, unguarded)))
    assert 0 < guarded.skipped_updates == unguarded.skipped_updates < 6
    assert (guarded.incidents, guarded.guard.status.loss_scale) == ([], unguarded.final_scale)


@STAGES
def test_the_overflows_of_a_high_first_scale_are_left_to_deepspeed(pair, stage):
    pair.run(routine_overflows, stage)


def corrupt_update(rank):
    def corrupt(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data[0] = torch.nan

    with deepspeed_on_these_ranks() as deepspeed:
        engine = engine_of(deepspeed, mlp())
        if rank == 1:
            private_deepspeed.inner_optimizer(engine).register_step_post_hook(corrupt)
        with pytest.raises(NumericsError), Guard(engine) as guard:
            for x, y in regression(2, seed=rank):
                guard.run(lambda batch: engine.backward(squared_error(engine, batch)), (x.half(), y.half()))
                engine.step()
    return [(incident.cause, incident.rank) for incident in guard.incidents]


def test_an_update_that_writes_nan_is_put_down_to_the_rank_that_made_that_part(pair):
    assert pair.run(corrupt_update) == [[("optimizer", 1)]] * 2


def cured_before_the_minimum(rank, stage):
    batches = regression(6, seed=rank)
    with pytest.raises(Exception, match=AT_MINIMUM):
        zero(stage, mlp(Apply(dead_end)), scale=4.0, options=None).train(batches)
    run = zero(stage, mlp(Apply(dead_end)), scale=4.0).train(batches)
    assert (run.incidents, run.skipped_updates, run.final_scale) == ([(0, "precision", "1", "pinned")], 0, 4)


@pytest.mark.parametrize("stage", [2])
def test_a_run_that_would_end_at_the_minimum_scale_is_explained_and_cured(pair, stage):
    pair.run(cured_before_the_minimum, stage)


def too_large_for_any_scale(rank, slopes, accumulate):
    def train(options):
        net = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(net.weight)
        run = zero(2, net, loss, accumulate=accumulate, scale=1.0, options=options)
        return run.train([[torch.ones(1, 1)]] * 6 * accumulate)

    def loss(net, batch):
        return net(batch[0]).float().sum() * slopes

    with pytest.raises(Exception, match=AT_MINIMUM):
        train(None)
    run = train({})
    assert run.final_scale < 1 and -1 < run.net.weight.item() < 0 and run.skipped_updates < 3


@pytest.mark.parametrize(("slope", "accumulate"), [(1e6, 1), (1e5, 4)], ids=["in one batch", "in their sum"])
def test_gradients_too_large_for_a_scale_of_one_get_a_lower_one(pair, slope, accumulate):
    pair.run(too_large_for_any_scale, slope, accumulate)


def backward_fault_within_a_window(rank, stage, options):
    def loss(net, batch):
        return squared_error(net, batch) * batch[2]

    def batches(*left_out):
        return [[*each, torch.tensor(float(i not in left_out))] for i, each in enumerate(regression(9, seed=rank))]

    setup = {
        "accumulate": 3,
        "precision": "bf16-true",
        "config": {"bf16": {"enabled": True, "check_grad_overflow": False}},
    }
    with Glitch("tanh_backward", 4) if rank else nullcontext():
        run = zero(stage, mlp(nn.Tanh()), loss, options=options, **setup).train(batches())
    lost = (3,) if options.get("replay", True) else (3, 4)
    assert_same_training(run, zero(stage, mlp(nn.Tanh()), loss, options=None, **setup).train(batches(*lost)))
    assert (len(run.incidents), run.guard.status.skipped_batches) == (1, 2 * len(lost))


@pytest.mark.parametrize("options", [{}, {"replay": False}], ids=["replayed", "skipped"])
@STAGES
def test_a_backward_fault_on_one_rank_costs_only_the_earlier_batches_of_its_update(pair, stage, options):
    pair.run(backward_fault_within_a_window, stage, options)


def bad_last_batch_on_one_rank(rank, stage, settings):
    def loss(net, batch):
        return squared_error(net, batch) * batch[2]

    config = zero_config(stage, torch.float16, zero=settings)
    setup = {"accumulate": 2, "config": {"zero_optimization": config["zero_optimization"]}}
    dirty = [[*each, torch.tensor(1.0)] for each in regression(seed=rank, nan_in=[3] if rank else [])]
    clean = [[*each, torch.tensor(float(index != 3))] for index, each in enumerate(regression(seed=rank))]
    run = zero(stage, mlp(), loss, **setup).train(dirty)
    assert [(each.rank, each.cause) for each in run.guard.incidents] == [(1, "data")]
    assert_same_training(run, zero(stage, mlp(), loss, options=None, **setup).train(clean))


@pytest.mark.parametrize(
    ("stage", "settings"),
    [(1, {"overlap_comm": True}), (1, {}), (2, {"contiguous_gradients": False}), (3, {"overlap_comm": False})],
)
def test_an_update_whose_last_batch_is_skipped_has_the_others(pair, stage, settings):
    pair.run(bad_last_batch_on_one_rank, stage, settings)


def checks_its_input(x):
    if not x.isfinite().all():
        raise ValueError("not finite")
    return x


def one_rank_raises(rank, stage):
    net = mlp(Apply(checks_its_input), nn.LayerNorm(16))
    batches = regression(4, seed=rank)
    if rank:
        batches[2][0].fill_(3e4)
    net[0].weight.data[0] = 1.0
    run = zero(stage, net, options={"audit_every": 0}).train(batches)
    return run.incidents


@STAGES
def test_an_overflow_that_makes_one_rank_raise_is_cured(pair, stage):
    assert pair.run(one_rank_raises, stage) == [[(2, "precision", "0", "pinned")]] * 2


def an_ordinary_bug(rank, stage):
    def loss(net, batch):
        calls.append(1)
        return squared_error(net, batch) + {}["field"] if len(calls) > 2 else squared_error(net, batch)

    calls = []
    with pytest.raises(KeyError, match="field"):
        zero(stage, mlp(), loss).train(regression(seed=rank))


@pytest.mark.parametrize("stage", [3])
def test_any_other_exception_passes_through(pair, stage):
    pair.run(an_ordinary_bug, stage)


class Attends(nn.Module):
    """Its attention reads a child's weights without calling it, and is computed again in the backward pass."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attention = nn.MultiheadAttention(4, 1)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(checkpoint(lambda x: self.attention(x, x, x)[0], x, use_reentrant=False))


def pinned_attention(rank, stage):
    pinned = zero(stage, Attends(), make_optimizer=sgd, options={"fp32_modules": ["attention"]})
    exact = zero(2, Attends(), make_optimizer=sgd, precision="32-true", options=None)
    for run in (pinned, exact):
        run.train(regression(3, seed=rank))
    assert pinned.incidents == []
    torch.testing.assert_close(pinned.net.float().state_dict(), exact.net.state_dict(), rtol=0, atol=1e-3)


@STAGES
def test_a_pin_reaches_the_weights_that_a_module_reads_from_its_child(pair, stage):
    pair.run(pinned_attention, stage)


def pinned_late(rank, stage):
    batches = regression(seed=rank)
    batches[4][0].mul_(1e3)
    net = mlp(Apply(lambda x: x + 0 * x.square()), nn.BatchNorm1d(16))
    run = zero(stage, net).train(batches)
    assert (run.incidents, run.pins) == ([(4, "precision", "1", "pinned")], {"1": "all"})


@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_a_batch_norm_meets_a_pin_that_comes_later_in_the_run(pair, stage):
    pair.run(pinned_late, stage)


def evaluates_alone(rank):
    with deepspeed_on_these_ranks() as deepspeed, Guard(engine := engine_of(deepspeed, overflowing_mlp())) as guard:
        ((x, y),) = [[each.half() for each in batch] for batch in regression(1, seed=rank)]
        if rank == 0:
            assert guard.evaluate(engine, x).isfinite().all()
        guard.run(lambda: engine.backward(squared_error(engine, (x, y))))
        engine.step()
        assert guard.updated
    assert copy.deepcopy(engine.module)(x).isfinite().all()
    return [(incident.stage, incident.module) for incident in guard.incidents]


def test_under_zero_2_one_rank_may_evaluate_alone_and_a_copy_keeps_the_pin(pair):
    assert pair.run(evaluates_alone) == [[("validate", "0")]] * 2


def backward_outside(rank):
    def train(guarded):
        engine = engine_of(deepspeed, mlp())
        with Guard(engine) if guarded else nullcontext() as guard:
            for x, y in regression(2, seed=rank):
                forward = partial(squared_error, engine, (x.half(), y.half()))
                engine.backward(guard.run(forward) if guard else forward())
                engine.step()
        return engine.module

    with deepspeed_on_these_ranks() as deepspeed, pytest.warns(UserWarning) if rank == 0 else nullcontext():
        assert_same_state(train(guarded=True), train(guarded=False))


def test_a_backward_pass_outside_the_protected_function_is_warned_of_and_still_trains(pair):
    pair.run(backward_outside)


def with_reference_model(rank, stage):
    with deepspeed_on_these_ranks() as deepspeed:
        engine = engine_of(deepspeed, overflowing_mlp(), stage)
        config = zero_config(3 if stage == 3 else 0, torch.float16)
        reference, *_ = deepspeed.initialize(model=overflowing_mlp(), config=config)

        def forward_backward(x):
            with torch.no_grad():
                target = reference(x)
            engine.backward(loss := (engine(x) - target).square().mean())
            return loss

        with Guard(engine) as guard:
            assert guard.run(forward_backward, regression(1, seed=rank)[0][0].half()) == 0
        assert guard.fp32_modules == {"0": "all"}


@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_a_reference_model_in_an_engine_of_its_own_gets_the_models_pins(pair, stage):
    pair.run(with_reference_model, stage)


def refusals(rank):
    with deepspeed_on_these_ranks() as deepspeed:
        configs = {
            "ZeRO stage 0": {"stage": 0},
            "offload": {"zero": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False},
            "BF16_Optimizer": {"stage": 1, "dtype": torch.bfloat16, "data_types": {"grad_accum_dtype": "fp32"}},
            "torch_autocast": {"dtype": torch.float32, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
        }
        for name, config in configs.items():
            with pytest.raises(ValueError, match=f"does not support DeepSpeed's {name}"):
                Guard(engine_of(deepspeed, mlp(), **config))
        engine = engine_of(deepspeed, mlp(), stage=3)
        x = torch.ones(1, 4).half()
        with pytest.raises(ValueError, match="roll_back"):
            Guard(engine, on_divergence="roll_back")
        with patch.object(engine, "has_moe_layers", True), pytest.raises(ValueError, match="MoE"):
            Guard(engine)
        with patch.object(deepspeed, "__version_minor__", 9), pytest.raises(ValueError, match="release"):
            Guard(engine)
        with pytest.raises(ValueError, match="managed by DeepSpeed"):
            diagnose(engine, lambda: engine(x))
        with pytest.raises(ValueError, match=r"ZeRO 3.*Guard\(engine\)"):
            cure(engine, x)
        with Guard(engine.module) as guard, pytest.raises(UsageError, match=r"Guard\(engine\)"):
            guard.evaluate(engine, x)
        with Guard(engine) as guard, pytest.raises(UsageError, match=r"move engine\.step\(\) after it"):
            guard.run(engine.step)
        assert not {"step", "save_checkpoint", "is_gradient_accumulation_boundary"} & vars(engine).keys()
        engine.__class__ = deepspeed.PipelineEngine
        with pytest.raises(ValueError, match="PipelineEngine"):
            Guard(engine)
        engine.__class__ = deepspeed.DeepSpeedEngine


def test_what_is_not_supported_is_refused_by_name(pair):
    pair.run(refusals)


def launched(rank, folder):
    def train():
        return zero(3, mlp(), scale=2.0**17, options=None).train(regression(seed=rank, nan_in=[4]))

    with patch.object(session, "_training", set()), patch.object(sys, "stderr", io.StringIO()) as said:
        with guard_process(log_dir=folder) as guard:
            run = train()
        assert guard.incidents == []
    assert_same_training(run, train())
    return said.getvalue().splitlines()


def test_the_launcher_leaves_a_plain_loop_as_it_is_after_one_line(pair, tmp_path):
    (line,), _ = pair.run(launched, tmp_path)
    assert "runs as it is" in line and "Guard(engine)" in line


def private_names(rank):
    with deepspeed_on_these_ranks() as deepspeed:
        engines = [engine_of(deepspeed, mlp(), stage) for stage in (2, 3)]
        before = set(vars(mlp()[0]))
        last = engines[1]
        last.backward(last(torch.ones(1, 4).half()).sum())
        parts = [*engines, *(engine.optimizer for engine in engines), last.optimizer.parameter_offload]
        assert all(any(hasattr(part, name) for part in parts) for name in private_deepspeed.MOVING_METHODS)
        state = {
            name for name in vars(last.module[0]).keys() - before if not isinstance(getattr(last.module[0], name), int)
        }
        assert state and state <= set(private_deepspeed.MODULE_ATTRIBUTES)
        assert all(private_deepspeed.is_zeros(weight) for engine in engines for weight in engine.parameters())
        assert [private_deepspeed.gathers_when_read(engine.module[0]) for engine in engines] == [False, True]
        nodes = {node.name() for node in nodes_behind([last(torch.ones(1, 4).half())])}
        assert {f"{name}Backward" for name in private_deepspeed.PASSING_NODES} <= nodes
        last.empty_partition_cache()
        weight = last.module[0].weight
        assert (weight.numel(), private_deepspeed.values_here(weight).numel()) == (0, 32)
        assert private_deepspeed.whole_size(weight) == 64
        assert torch.equal(private_deepspeed.gathered_in_fp32(weight), mlp()[0].weight.half().float())


def test_the_private_names_that_fail_in_silence_are_still_deepspeeds(pair):
    pair.run(private_names)
