"""What is particular to Fabric. The shared scenarios run under it too."""

import csv
import gc
import json
import weakref

import lightning as L
import lightning_fabric
import pytest
import torch
from lightning.fabric.loggers import CSVLogger, TensorBoardLogger
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, CpuFp16, attach, keep_in_fp32, remove_pins
from amp_recipes.incident import UsageError
from amp_recipes.run.support import UnsupportedSetup
from tests.hosts.driver import adam, assert_same_training, sgd
from tests.hosts.fabric_driver import Fabric
from tests.hosts.lightning_driver import Lightning
from tests.reporting.scripted import Board
from tests.toys import Apply, Glitch, assert_same_state, mlp, overflowing_mlp, regression, summary

pytestmark = [
    pytest.mark.cpu_only("Fabric's guard is the plain loop's, which runs there"),
    pytest.mark.filterwarnings("error::UserWarning:amp_recipes"),
]

PRECISIONS = ["16-mixed", "bf16-mixed", "16-true", "bf16-true", "32-true"]


def make_fabric(precision="16-mixed", package=L.fabric, **options):
    if precision == "16-mixed":
        plugin = package.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))
        return package.Fabric(accelerator="cpu", plugins=plugin, **options)
    return package.Fabric(accelerator="cpu", precision=precision, **options)


def train(fabric, guard, model, optimizer, batches, after=lambda step, loss: None):
    def forward_backward(x, y):
        fabric.backward(loss := F.mse_loss(model(x), y.to(torch.get_default_dtype())))
        return loss

    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        loss = guard.run(forward_backward, *batch) if guard else forward_backward(*batch)
        optimizer.step()
        after(step, loss)


def set_up(fabric, net, make_optimizer=adam, *, guarded=True, **options):
    guard = attach(fabric, net, **options) if guarded else None
    return fabric, guard, *fabric.setup(net, make_optimizer(net.parameters()))


def trained(net, batches, precision="16-mixed", **options):
    """The closed guard of a run."""
    run = set_up(make_fabric(precision), net, **options)
    train(*run, batches)
    if guard := run[1]:
        guard.close()
    return guard


def cured_and_skipped(precision):
    """The incidents of `overflowing_mlp` when its third batch holds NaN."""
    return [(0, "precision", "0", "pinned")] * precision.startswith("16") + [(2, "data", "0", "skipped")]


@pytest.mark.parametrize("package", [L.fabric, lightning_fabric], ids=lambda package: package.__name__)
@pytest.mark.parametrize("precision", [*PRECISIONS, "64-true"])
def test_each_precision_is_guarded_in_both_packages(package, precision):
    fabric, guard, model, optimizer = set_up(make_fabric(precision, package), overflowing_mlp())
    with guard:
        train(fabric, guard, model, optimizer, regression(nan_in=[2]))
        assert guard.scaler.is_enabled() == precision.startswith("16")
    assert summary(guard) == cured_and_skipped(precision)
    assert {int(state["step"]) for state in optimizer.state.values()} == {5}
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_an_eventful_run_equals_that_of_lightnings_trainer():
    def eventful(host):
        batches = regression(10, nan_in=[1])
        batches[7][0].zero_()
        net = nn.Sequential(Apply(lambda x: x.half() + 0 * x.abs().log()), *overflowing_mlp())
        with Glitch("tanh", 7):
            return host(net.append(nn.Tanh()), accumulate=2, clip=1.0, scale=2.0**20).train(batches)

    first, second = eventful(Lightning), eventful(Fabric)
    assert {cause for _, cause, _, _ in second.incidents} >= {"data", "precision", "math"}
    assert (first.incidents, first.guard.scale_history) == (second.incidents, second.guard.scale_history)
    assert_same_training(first, second)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_an_input_too_large_for_fabrics_cast_is_cured_and_explained(precision):
    batches = regression()
    batches[2][0][0, 0] = 3e5
    fabric, guard, model, optimizer = set_up(make_fabric(precision), mlp(nn.LayerNorm(16)))
    with guard:
        train(fabric, guard, model, optimizer, batches)
        assert model(batches[2][0]).isfinite().all()  # also outside of the guard's calls
    assert summary(guard) == [(2, "precision", "", "pinned")]
    assert guard.fp32_modules == {"": "own", "0": "all"}
    message = guard.incidents[0].message
    assert "reaches 3e5" in message and "That cast is Fabric's" in message and "keep_in_fp32(" not in message

    by_hand = keep_in_fp32(mlp(nn.LayerNorm(16)), guard.fp32_modules)
    assert not make_fabric().setup(by_hand)(batches[2][0]).isfinite().all()  # as the message says


def test_an_overflow_in_the_models_own_code_is_not_blamed_on_fabrics_cast():
    class Net(nn.Sequential):
        def forward(self, x):
            return (super().forward(x).float() * 1e6).half().float() / 1e6

    guard = trained(Net(*mlp()), regression(2))
    assert guard.incidents[0].module == "" and "Fabric" not in guard.incidents[0].message


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_loss_code_inside_the_model_is_pinned(precision):
    class Net(nn.Sequential):
        def forward(self, x):
            error = 1000 * super().forward(x)
            return error * error / 1e6

    assert summary(trained(Net(*mlp()), regression(), precision)) == [(0, "precision", "", "pinned")]


def test_a_pin_under_16_true_makes_its_new_tensors_in_fp32():
    net = mlp(Apply(lambda x: x + torch.tensor(6e4) * 2 / 1e5))
    guard = trained(net, regression(), "16-true")
    assert summary(guard) == [(0, "precision", "1", "pinned")]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("clipping", [{"max_norm": 0.25}, {"clip_val": 0.25}], ids=["norm", "value"])
def test_clipping_sees_unscaled_gradients_and_survives_a_skipped_batch(precision, clipping):
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    fabric, guard, model, optimizer = set_up(make_fabric(precision), net, lambda w: torch.optim.SGD(w, lr=1))
    with guard:
        for slope in (0.125, torch.nan, 4.0):
            optimizer.zero_grad()
            guard.run(lambda x: fabric.backward(model(x).sum()), torch.full((1, 1), slope))
            fabric.clip_gradients(model, optimizer, **clipping)
            optimizer.step()
    assert net.weight.item() == pytest.approx(-0.375)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_gradient_penalty_is_allowed_where_fabric_allows_it(precision):
    fabric, guard, model, optimizer = set_up(make_fabric(precision), mlp(nn.Tanh()))

    def penalised(x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        fabric.backward(slope.square().sum())

    with guard:
        for x, _ in regression(3, nan_in=[1]):
            optimizer.zero_grad()
            guard.run(penalised, x)
            optimizer.step()
    assert [(step, action) for step, _, _, action in summary(guard)] == [(1, "skipped")]


def test_an_optimizer_with_a_closure_trains_as_without_the_guard():
    def run(guarded):
        fabric, guard, model, optimizer = set_up(make_fabric("32-true"), mlp(), torch.optim.LBFGS, guarded=guarded)
        x, y = regression()[0]

        def closure():
            optimizer.zero_grad()
            fabric.backward(loss := F.mse_loss(model(x), y))
            return loss

        for _ in range(2):
            optimizer.step(guard.protect(closure) if guarded else closure)
        return model

    assert_same_state(run(True), run(False))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_setting_up_the_module_and_the_optimizer_apart_equals_doing_both_at_once(precision):
    fabric, net, together = make_fabric(precision), overflowing_mlp(), overflowing_mlp()
    with attach(fabric, net) as guard:
        model = fabric.setup_module(net)
        train(fabric, guard, model, fabric.setup_optimizers(adam(model.parameters())), regression(nan_in=[2]))
    assert summary(guard) == summary(trained(together, regression(nan_in=[2]), precision))
    assert_same_state(net, together)


def test_a_model_made_in_init_module_gets_masters():
    fabric, losses = make_fabric("16-true"), []
    with fabric.init_module():
        net = mlp()
    run = set_up(fabric, net)
    with run[1] as guard:
        train(*run, regression(1) * 20, lambda _, loss: losses.append(loss.item()))
    assert (net[0].weight.dtype, guard.incidents) == (torch.float16, []) and losses[-1] < losses[0] / 4


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("compiled", ["before attach", "before setup", "after setup"])
def test_a_compiled_model_is_pinned_by_its_own_paths(compiled, precision):
    def compile_if(now, module):
        return torch.compile(module, backend="eager") if now == compiled else module

    torch.compiler.reset()
    fabric, net = make_fabric(precision), compile_if("before attach", overflowing_mlp())
    with attach(fabric, net) as guard:
        model, optimizer = fabric.setup(compile_if("before setup", net), adam(net.parameters()))
        train(fabric, guard, compile_if("after setup", model), optimizer, regression(nan_in=[2]))
    assert summary(guard) == cured_and_skipped(precision)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_two_models_with_an_optimizer_each_share_one_guard(precision):
    fabric, nets = make_fabric(precision), nn.ModuleDict({"first": mlp(), "second": overflowing_mlp()})
    with attach(fabric, nets) as guard:
        pairs = [fabric.setup(net, adam(net.parameters())) for net in nets.values()]
        for batch in regression(4, nan_in=[2]):
            for model, optimizer in pairs:
                train(fabric, guard, model, optimizer, [batch])
    assert [incident.cause for incident in guard.incidents] == ["precision", "data", "data"]
    assert guard.fp32_modules == {"second.0": "all"}
    assert {int(state["step"]) for _, optimizer in pairs for state in optimizer.state.values()} == {3}


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true"])
def test_save_and_load_carry_the_guard_without_being_told_of_it(precision, tmp_path):
    batches, path = regression(8, nan_in=[1]), tmp_path / "run.ckpt"
    unbroken = trained(whole := overflowing_mlp(), batches, precision)
    for part in (batches[:4], batches[4:]):
        fabric, guard, model, optimizer = set_up(make_fabric(precision), overflowing_mlp())
        state = {"model": model, "optimizer": optimizer, "epoch": 0}
        with guard:
            if path.exists():
                assert fabric.load(path, state, weights_only=True) == {"note": "kept"}
            train(fabric, guard, model, optimizer, part)
            fabric.save(path, state | {"note": "kept"})
        assert list(state) == ["model", "optimizer", "epoch"]
    assert_same_state(model, whole)
    assert (guard.incidents, guard.status) == (unbroken.incidents, unbroken.status)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("saved_with_guard", [True, False])
def test_a_checkpoint_opens_with_or_without_a_guard(precision, saved_with_guard, tmp_path):
    fabric, guard, saved, optimizer = set_up(make_fabric(precision), mlp(seed=5), sgd, guarded=saved_with_guard)
    train(fabric, guard, saved, optimizer, regression(2))
    fabric.save(tmp_path / "run.ckpt", {"model": saved})
    fabric, guard, model, optimizer = set_up(make_fabric(precision), mlp(), sgd, guarded=not saved_with_guard)
    fabric.load(tmp_path / "run.ckpt", {"model": model}, weights_only=True)
    optimizer.param_groups[0]["lr"] = 0.0
    train(fabric, guard, model, optimizer, regression(1))  # stale masters would come back here
    assert_same_state(model, saved)


def test_a_checkpoint_may_be_loaded_before_setup(tmp_path):
    fabric, guard, model, optimizer = set_up(make_fabric("16-true"), overflowing_mlp(), sgd)
    train(fabric, guard, model, optimizer, regression(2))
    fabric.save(tmp_path / "run.ckpt", {"model": model})
    fabric, net = make_fabric("16-true"), mlp(nn.LayerNorm(16))
    with attach(fabric, net) as resumed:
        fabric.load(tmp_path / "run.ckpt", {"model": net})
        assert_same_state(fabric.setup(net), model)
    assert resumed.fp32_modules == {"0": "all"}


@pytest.mark.filterwarnings("error:Experiment logs directory")
def test_counters_reach_each_logger_and_incidents_the_first_ones_directory(tmp_path):
    table, board = CSVLogger(tmp_path, "table"), TensorBoardLogger(tmp_path, "board")
    fabric, *run = set_up(make_fabric(loggers=[table, board]), overflowing_mlp())
    with run[0]:
        train(fabric, *run, regression(4, nan_in=[2]), lambda step, loss: fabric.log("loss", loss, step))
    for logger in fabric.loggers:
        logger.finalize("success")
    folder = tmp_path / "table" / "version_0"
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [float(row["amp/nonfinite_events"]) for row in rows] == [1, 1, 2, 2] and all(row["loss"] for row in rows)
    assert Board(board.log_dir).curve("amp/skipped_batches")[-1] == (3, 1)
    lines = (folder / "incidents.jsonl").read_text().splitlines()
    assert [json.loads(line)["cause"] for line in lines] == ["precision", "data"]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_closing_leaves_nothing_behind(precision):
    fabric = make_fabric(precision)
    parts = (fabric, fabric.strategy, fabric.strategy.precision)
    before = [{**vars(part), "_models_setup": None} for part in parts]
    _, guard, model, optimizer = set_up(fabric, net := overflowing_mlp(), sgd)
    train(fabric, guard, model, optimizer, regression(2))
    guard.close()
    assert [{**vars(part), "_models_setup": None} for part in parts] == before
    remove_pins(model)
    assert list(map(type, net.modules())) == list(map(type, overflowing_mlp().modules()))
    assert len({weight.dtype for weight in net.parameters()}) == 1
    gone = weakref.ref(guard)
    del guard
    gc.collect()
    assert gone() is None
    train(fabric, None, model, optimizer, regression(1))


def test_a_backward_pass_that_bypasses_fabric_names_its_line():
    _, guard, model, _ = set_up(make_fabric("16-true"), mlp())
    with guard, pytest.raises(UsageError, match=r"fabric\.backward\(loss\)"):
        guard.run(lambda x: model(x).sum().backward(), torch.ones(2, 4))


def test_attaching_too_late_too_early_or_twice_is_refused():
    fabric, net = make_fabric(), mlp()
    with attach(fabric, net), pytest.raises(UsageError, match=r"has a guard already.*ModuleList"):
        attach(fabric, mlp())
    attach(fabric, net).close()
    for model in (fabric.setup(net), net):
        with pytest.raises(UsageError, match=r"too late.*before the first fabric\.setup"):
            attach(fabric, model)
    with pytest.raises(UsageError, match=r"too early.*after fabric\.launch"):
        attach(make_fabric(strategy="ddp", devices=2), net)
    with pytest.raises(TypeError, match=r"attach\(fabric, model\)"):
        attach(make_fabric())


def test_deepspeed_and_fsdp_are_refused_by_name():
    """Neither can run here, so each is put in the place of the strategy."""
    strategies = {"DeepSpeed": object.__new__(DeepSpeedStrategy), "FSDP": L.fabric.strategies.FSDPStrategy()}
    strategies["DeepSpeed"]._precision = None
    for name, strategy in strategies.items():
        fabric = make_fabric()
        fabric._strategy = strategy
        with pytest.raises(UnsupportedSetup, match=f"does not support {name}.*strategy='ddp'"):
            attach(fabric, mlp())


@pytest.mark.parametrize("package", [L.fabric, lightning_fabric], ids=lambda package: package.__name__)
def test_the_trainers_callback_and_plugin_name_the_right_line(package):
    with pytest.raises(UnsupportedSetup, match=r"AmpGuard is a callback.*attach\(fabric, model\)"):
        make_fabric(package=package, callbacks=[AmpGuard()]).setup(mlp())
    fabric, net = make_fabric(package=package, callbacks=[AmpGuard()]), mlp()
    with pytest.raises(UnsupportedSetup, match=r"attach\(fabric, model\)"):
        train(fabric, None, fabric.setup_module(net), fabric.setup_optimizers(adam(net.parameters())), regression(1))
    with pytest.raises(ValueError, match=r"Give Fabric its own.*MixedPrecision\('16-mixed', 'cpu'\)"):
        package.Fabric(accelerator="cpu", plugins=[CpuFp16()]).setup(mlp())


# Two ranks


def launched(precision):
    fabric = make_fabric(precision, strategy=DDPStrategy(process_group_backend="gloo"), devices=2)
    fabric.launch()
    return fabric


def on_two_ranks(rank, precision, *, faults, guarded=True, accumulate=1):
    batches = regression(8, nan_in=[5] if faults and rank == 1 else [], seed=rank)
    if faults and rank == 0:
        batches[2][0][0] = 6e4 * mlp()[0].weight[0].detach().sign()
    net = mlp(nn.LayerNorm(16))
    with torch.no_grad():
        net[0].weight.mul_(4)
    fabric, guard, model, optimizer = set_up(launched(precision), net, guarded=guarded)

    def forward_backward(x, y):
        fabric.backward(F.mse_loss(model(x), y))

    for index, batch in enumerate(batches, 1):
        with fabric.no_backward_sync(model, enabled=index % accumulate != 0):
            guard.run(forward_backward, *batch) if guarded else forward_backward(*batch)
        if index % accumulate == 0:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
    fabric.save("run.ckpt", {"model": model})
    fabric.load("run.ckpt", {"model": model})
    if guarded:
        guard.close()
    return net.state_dict(), guard and guard.fp32_modules, guard and [(i.cause, i.rank) for i in guard.incidents]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_overflow_on_one_rank_and_nan_on_the_other_leave_them_equal(
    pair, precision, accumulate, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    first, second = pair.run(on_two_ranks, precision, faults=True, accumulate=accumulate)
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)  # NaN would not be equal
    assert first[1:] == second[1:] == ({"0": "all"}, [("precision", 0), ("data", 1)])


def test_a_healthy_run_on_two_ranks_equals_the_unguarded_one(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guarded, unguarded = (
        pair.run(on_two_ranks, "16-mixed", faults=False, guarded=each, accumulate=2)[1] for each in (True, False)
    )
    torch.testing.assert_close(guarded[0], unguarded[0], rtol=0, atol=0)


def sets_up_a_part(rank):
    fabric, nets = launched("16-mixed"), nn.ModuleList([mlp(), mlp()])
    with attach(fabric, nets), pytest.raises(UnsupportedSetup) as refusal:
        fabric.setup(nets[0])
    return str(refusal.value)


def test_a_wrapper_for_each_of_two_models_is_refused_with_the_way_out(pair):
    assert all("Put the parts into one module" in message for message in pair.run(sets_up_a_part))


# What the guard relies on, and Fabric does not document


@pytest.mark.parametrize("apart", [False, True], ids=["setup", "setup_module"])
def test_fabric_calls_its_plugin_and_strategy_in_this_order(apart):
    def spy(target, name):
        original = getattr(target, name)
        setattr(target, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))

    fabric, net, calls = make_fabric("32-true"), mlp(), []
    names = ["convert_module", "setup_module", "convert_input", "forward_context", "unscale_gradients"]
    for name in (*names, "optimizer_step", "log_dict"):
        spy({"setup_module": fabric.strategy, "log_dict": fabric}.get(name, fabric.strategy.precision), name)
    optimizer = adam(net.parameters())
    assert fabric._models_setup == 0
    if apart:
        model, optimizer = fabric.setup_module(net), fabric.setup_optimizers(optimizer)
    else:
        model, optimizer = fabric.setup(net, optimizer)
    assert fabric._models_setup == 1
    fabric.backward(model(torch.ones(4)).sum())
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    fabric.log("loss", 1.0)
    with fabric.autocast():
        assert calls == [*names, "optimizer_step", "log_dict", "forward_context"]


def test_the_mixed_precision_plugin_uses_whichever_scaler_it_holds_at_the_time():
    fabric, _, model, optimizer = set_up(make_fabric(), mlp(), guarded=False)
    plugin = fabric.strategy.precision
    plugin.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
    train(fabric, None, model, optimizer, regression(1))
    assert (type(plugin), plugin.precision, plugin.scaler.get_scale()) == (MixedPrecision, "16-mixed", 8.0)


def test_the_summarys_paths_fit_the_model_that_setup_returned():
    fabric, net = make_fabric("16-true"), overflowing_mlp()
    with attach(fabric, net) as guard:
        model = fabric.setup(net)
        guard.evaluate(model, x := regression()[0][0])
    assert model(x).isfinite().all() and not remove_pins(model)(x).isfinite().all()
    assert guard.fp32_modules_in(model) == guard.fp32_modules == {"0": "all"}
    assert keep_in_fp32(model, ["0"]).to(torch.float16)(x).isfinite().all()
