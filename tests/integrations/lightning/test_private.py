"""Each of these fails when a private name of Lightning's, or its meaning, moves."""

import inspect
from contextlib import ExitStack
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.core.optimizer import do_nothing_closure
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from amp_recipes.integrations.lightning import private
from tests.integrations.lightning.models import ByHand, Net, TwoOptimizers, loader, make_batches, make_trainer


@pytest.fixture
def stack():
    with ExitStack() as patches:
        yield patches


def trainer_with(*callbacks, **options):
    return make_trainer(*callbacks, precision="32-true", **options)


def fit(trainer, model, count=4):
    trainer.fit(model, loader(make_batches(count=count)), loader(make_batches(count=1)))


def test_the_constants_are_attributes_of_a_lightning_module():
    (model := Net()).save_hyperparameters({"size": 1})
    assert vars(model).keys() >= private.MODULE_CONSTANTS


def test_a_closure_is_a_forward_pass_a_zero_grad_and_a_backward_pass(stack):
    trainer, model, seen, losses = trainer_with(accumulate_grad_batches=2), Net(), [], []

    def run(parts):
        result = parts.forward()
        if parts.zero_grad:
            parts.zero_grad()
            assert model.head.bias.grad is None
        parts.backward(result.closure_loss)
        assert model.head.bias.grad is not None
        seen.append((list(parts.arguments), parts.zero_grad is not None, private.is_accumulating(trainer)))
        Closure.warning_cache.clear()
        with pytest.warns(UserWarning, match="returned `None`"):
            parts.warn_of_no_loss()
        return private.result_without_graph(torch.tensor(7.0), {"note": 1})

    private.guard_closures(stack, trainer, run)
    model.on_train_batch_end = lambda outputs, *_: losses.append(outputs)
    fit(trainer, model)
    assert seen == [(["batch", "batch_idx"], first, first) for first in (True, False, True, False)]
    assert losses == [{"loss": 7.0, "note": 1}] * 4


@pytest.mark.parametrize("detect", [False, True])
def test_anomaly_detection_is_seen(detect):
    assert private.detects_anomalies(trainer_with(detect_anomaly=detect)) is detect


def test_the_batch_iterator_is_known_and_tells_its_progress():
    seen = []

    class Fetches(Net):
        def training_step(self, dataloader_iter):
            batch, index, _ = next(dataloader_iter)
            seen.append(
                (private.is_batch_iterator(dataloader_iter), index, dataloader_iter.fetched, dataloader_iter.done)
            )
            assert not private.is_batch_iterator(batch)
            return self.loss(self.on_device(batch))

    fit(trainer_with(), Fetches(), count=2)
    assert seen == [(True, 0, 1, False), (True, 1, 2, True)]


def test_a_manual_step_can_be_replaced_and_its_count_put_back(stack):
    trainer, steps = trainer_with(), []

    def run(original, arguments):
        before = private.manual_step_count(trainer).state_dict()
        original(arguments)
        private.manual_step_count(trainer).load_state_dict(before)
        output = original(arguments)
        steps.append((trainer.global_step, list(output)))
        return output

    private.guard_manual_steps(stack, trainer, run)
    fit(trainer, TwoOptimizers(), count=2)
    assert steps == [(2, ["loss"]), (4, ["loss"])]


def test_the_schedulers_step_only_through_the_guarded_call(stack):
    trainer, model, intervals = trainer_with(), ByHand(), set()
    model.automatic_optimization, model.training_step = True, lambda batch: model.loss(batch)
    private.guard_schedulers(stack, trainer, lambda original, interval, **_: intervals.add(interval))
    fit(trainer, model)
    assert intervals == {"step", "epoch"}
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 0


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@pytest.mark.parametrize("count", [0, 1])
def test_an_evaluation_without_batches_is_noticed(stack, stage, count):
    trainer, calls = trainer_with(), []
    private.after_empty_evaluations(stack, trainer, lambda: calls.append(stage))
    getattr(trainer, stage)(Net(), loader(make_batches(count=count)))
    assert len(calls) == 1 - count


@pytest.mark.parametrize("callback", [WeightAveraging(), StochasticWeightAveraging(0.1)], ids=["averaging", "swa"])
def test_the_averaged_model_is_found(callback):
    callback.setup(trainer_with(), model := Net(), "fit")
    assert [p.shape for p in private.averaged_model(callback).parameters()] == [p.shape for p in model.parameters()]
    assert private.averaged_model(L.Callback()) is None


def test_the_average_reaches_the_model_only_through_the_guarded_calls(stack):
    transfers, averaging, plain = [], WeightAveraging(), Net()
    private.guard_average_transfers(stack, averaging, lambda original, model: transfers.append(model))
    fit(trainer_with(averaging), model := Net())
    fit(trainer_with(), plain)
    assert transfers == [model] * 3
    assert torch.equal(model.head.weight, plain.head.weight)


def test_ddp_is_rebuilt_around_the_lightning_module():
    class Recording(DDPStrategy):
        root_device = torch.device("cpu")

        def _setup_model(self, model):
            return nn.Sequential(model)

    strategy = Recording()
    assert strategy._pl_static_graph_delay_done is False
    strategy.connect(model := Net())
    strategy.configure_ddp()
    old = strategy.model
    new = private.rebuild_ddp(SimpleNamespace(strategy=strategy))
    assert new is strategy.model is not old
    assert new[0] is model


def test_a_spawned_worker_hands_back_the_parcel_and_the_amended_weights():
    trainer = trainer_with(strategy="ddp_spawn", devices=2)
    trainer.strategy.connect(Net())
    trainer.state.fn, launcher = "fit", trainer.strategy.launcher
    private.send_to_main_process(trainer, "name", "parcel", lambda _, state: state.update(added=torch.ones(1)))
    assert "self._collect_rank_zero_results(" in inspect.getsource(type(launcher))
    output = launcher._collect_rank_zero_results(trainer, None)
    assert output.extra["name"] == "parcel"
    assert "added" in torch.load(output.weights_path)
    trainer.strategy.checkpoint_io.remove_checkpoint(output.weights_path)


def logged_through(log, send):
    """What an epoch ends with if `send(call, batch_idx)` passes on what `log(model, batch, batch_idx)` logged."""

    def on_batch(trainer, model, outputs, batch, batch_idx):
        calls = []
        end = private.divert_logs(
            trainer, lambda *call, **options: calls.append(private.LogCall(trainer, *call, options))
        )
        log(model, batch, batch_idx)
        end()
        for call in calls:
            send(call, batch_idx)

    trainer, model = trainer_with(LambdaCallback(on_train_batch_end=on_batch), limit_val_batches=0), Net()
    model.mean = torchmetrics.MeanMetric()
    fit(trainer, model)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def log_index(model, batch, batch_idx):
    model.log("index", float(batch_idx), on_epoch=True)


def test_a_diverted_value_counts_only_once_it_is_sent():
    assert logged_through(log_index, lambda call, index: index < 2 and call.send()) == {
        "index": 0.5,
        "index_step": 1.0,
        "index_epoch": 0.5,
    }


@pytest.mark.parametrize(
    ("weightless", "shown"),
    [(private.LogCall.send_without_weight, 3.0), (lambda call: call.send_stand_in([8, 10]), 9.0)],
)
def test_a_value_without_weight_shows_in_its_step_alone(weightless, shown):
    logged = logged_through(log_index, lambda call, index: weightless(call) if index in (0, 3) else call.send())
    assert (logged["index_step"], logged["index_epoch"]) == (shown, 1.5)


def test_a_metric_is_sent_with_the_step_value_that_it_had_when_it_was_logged():
    def log(model, batch, batch_idx):
        model.mean(1.0)
        model.log("mean", model.mean)
        model.mean(5.0)

    assert logged_through(log, lambda call, _: call.send()) == {"mean": 1.0}


def test_the_batch_size_is_read_before_the_step_can_empty_the_batch():
    def log(model, batch, batch_idx):
        log_index(model, batch, batch_idx)
        if batch_idx:
            batch["x"] = batch["x"][:1]

    assert logged_through(log, lambda call, _: call.send())["index_epoch"] == 1.5


def test_a_call_of_a_closure_can_be_undone():
    closure = Closure(lambda: private.result_without_graph(torch.ones(()), {}))
    undo = private.undoing_calls(closure)
    closure()
    undo()
    with pytest.raises(Exception, match="hasn't been executed"):
        closure.consume_result()


def test_the_closure_that_lightning_supplies_is_known():
    assert private.is_stand_in_closure(do_nothing_closure)
    assert not private.is_stand_in_closure(lambda: None)
