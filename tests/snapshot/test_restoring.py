"""A failed attempt leaves nothing behind, or the guard stops and names what it left."""

import gc
import logging
import random
import weakref

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from amp_recipes import AmpGuard, NumericsError
from tests.snapshot.stateful import KINDS, LARGE, Stateful, random_pieces
from tests.toys import DEVICE, Toy, assert_same_state, fit, mlp, regression, summary, trainer


def stateful_toy(pieces, batches):
    def loss(module, batch):
        x, y, index = batch
        return F.mse_loss(module.net[2](module.kept(module.net[:2](x), index)), y)

    model = Toy(mlp(), batches, loss=loss)
    model.kept = Stateful(pieces, DEVICE)
    return model


def numbered(count, bad):
    return [[x, y, index] for index, (x, y) in enumerate(regression(count, nan_in=[bad]))]


def with_and_without(pieces, count, bad):
    batches = numbered(count, bad)
    guarded, unguarded = stateful_toy(pieces, batches), stateful_toy(pieces, batches[:bad] + batches[bad + 1 :])
    fit(guarded, guard := AmpGuard())
    fit(unguarded)
    assert summary(guard)[0][::3] == (bad, "skipped")
    return guarded, unguarded, guard.incidents[0].message


@pytest.mark.parametrize("seed", range(25))
def test_a_skipped_batch_leaves_the_state_of_a_run_without_it(seed):
    bad = random.Random(-seed).randint(1, 12)
    guarded, unguarded, message = with_and_without(random_pieces(seed, 14, bad), 14, bad)
    assert guarded.kept.state() == unguarded.kept.state()
    assert_same_state(guarded, unguarded)
    assert "are unchanged" in message


def test_a_count_in_the_hyperparameters_leaves_out_replays_and_skipped_batches():
    def loss(module, batch):
        module.hparams.seen += 1
        return F.mse_loss(module.net(batch[0]), batch[1])

    model = Toy(mlp(), regression(4, nan_in=[2]), loss=loss)
    model.hparams.seen = 0
    fit(model, AmpGuard())
    assert model.hparams.seen == 3


@pytest.mark.parametrize("kind", [kind for kind in KINDS if KINDS[kind].counted])
def test_large_state_that_the_failed_batch_is_the_first_to_write_is_restored_from_its_spare_copy(kind):
    guarded, unguarded, message = with_and_without([(kind, LARGE, {7})], 8, 7)
    assert guarded.kept.state() == unguarded.kept.state() and "are unchanged" in message


@pytest.mark.parametrize("kind", [*(kind for kind in KINDS if not KINDS[kind].counted), "buffer"])
def test_state_that_cannot_be_restored_stops_the_run_and_is_not_saved(kind, monkeypatch, tmp_path):
    if kind == "buffer":
        monkeypatch.setattr("amp_recipes.snapshot.scan.SPARE_BYTES", 0)
    run = trainer(guard := AmpGuard())
    with pytest.raises(NumericsError, match=r"has changed kept\.state_0, which could not be restored"):
        run.fit(stateful_toy([(kind, LARGE, {7})], numbered(9, 7)))
    assert summary(guard)[0][::3] == (7, "stopped")
    with pytest.raises(NumericsError):
        run.save_checkpoint(tmp_path / "run.ckpt")


@pytest.mark.parametrize("kind", ["table", "buffer"])
def test_beside_such_state_an_overflow_of_the_scale_is_handled_as_by_a_grad_scaler(kind, caplog, monkeypatch):
    monkeypatch.setattr("amp_recipes.snapshot.scan.SPARE_BYTES", 0)
    batches = [[x, y * (3000 if index == 7 else 1), index] for index, (x, y) in enumerate(regression(9))]
    guarded, unguarded = (stateful_toy([(kind, LARGE, {7})], batches) for _ in range(2))
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        fit(guarded, guard := AmpGuard())
    fit(unguarded)
    assert (guard.incidents, guard.status.skipped_batches, guard.status.loss_scale) == ([], 1, 512)
    assert guarded.kept.state() == unguarded.kept.state()
    assert_same_state(guarded, unguarded)
    assert "Not restored: kept.state_0" in caplog.text


def test_a_buffer_that_is_made_anew_each_epoch_is_still_restored():
    def renew(_, module):
        module.kept.state_0 = torch.zeros_like(module.kept.state_0)

    model = stateful_toy([("buffer through data", LARGE, range(6))], numbered(6, 0))
    fit(model, AmpGuard(), LambdaCallback(on_train_epoch_start=renew), max_epochs=3)
    assert model.kept.state_0.isfinite().all() and model.kept.state_0.any()


def test_what_no_step_writes_is_not_copied_at_each_step():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            copies.extend([model.global_step] * (isinstance(result, torch.Tensor) and result.shape == (LARGE,)))
            return result

    class Array(np.ndarray):
        def copy(self):
            copies.append(model.global_step)
            return super().copy()

    def average(_, module, *__):  # between steps, as a moving average is updated
        with torch.utils._python_dispatch._disable_current_modes():
            module.kept.state_1.data.add_(1)

    copies = []
    model = stateful_toy([("buffer", LARGE, ()), ("frozen weight", LARGE, ())], numbered(16, 0)[1:])
    model.kept.array = np.zeros(LARGE).view(Array)
    with Copies():
        fit(model, AmpGuard(), LambdaCallback(on_train_batch_end=average))
    assert 0 in copies and not set(copies) & set(range(9, 15))


def test_a_teacher_that_a_hook_updates_is_neither_named_nor_rolled_back():
    def average(_, module, *__):
        module.kept.state_0.data.add_(1)

    model = stateful_toy([("frozen weight", LARGE, ())], numbered(8, 7))
    fit(model, guard := AmpGuard(), LambdaCallback(on_train_batch_end=average))
    assert "are unchanged" in guard.incidents[0].message
    assert model.kept.state_0.unique().tolist() == [8]


def test_the_guard_keeps_nothing_alive_that_the_model_has_dropped():
    def drop(trainer, module, *_):
        if trainer.global_step == 3:
            watched = weakref.ref(module.outputs[0]["logits"])
            module.outputs.clear()
            gc.collect()
            freed.append(watched() is None)

    model, freed = Toy(mlp(), regression()), []
    model.outputs = [{"logits": torch.zeros(LARGE)} for _ in range(200)]
    fit(model, AmpGuard(), LambdaCallback(on_train_batch_end=drop))
    assert freed == [True]


@pytest.mark.parametrize("held_by", ["trainer", "model"])
def test_a_scheduler_that_the_step_advances_advances_once_for_a_batch(held_by):
    def optimizer(module):
        made = torch.optim.SGD(module.parameters(), 0.1)
        schedulers.append(torch.optim.lr_scheduler.LambdaLR(made, lambda step: 0.9**step))
        if held_by == "model":
            module.scheduler = schedulers[0]
            return made
        return {"optimizer": made, "lr_scheduler": {"scheduler": schedulers[0], "frequency": 100}}

    def loss(module, batch):
        schedulers[0].step()
        return F.mse_loss(module.net(batch[0]), batch[1])

    schedulers, batches = [], regression(nan_in=[2])
    batches[4][0] *= 1e5
    fit(Toy(mlp(nn.LayerNorm(16)), batches, loss=loss, optimizer=optimizer), guard := AmpGuard())
    assert [incident.action for incident in guard.incidents] == ["skipped", "pinned"]
    assert schedulers[0].last_epoch == 5


def test_a_model_may_hold_its_guard_and_its_incidents():
    class Own(AmpGuard):
        pass

    model = Toy(mlp(), regression(nan_in=[2, 3]))
    model.guard = Own()
    model.incidents = model.guard.incidents
    fit(model, model.guard)
    assert [incident.step for incident in model.incidents] == [2, 3]
    assert model.guard.status.skipped_batches == 2


@pytest.mark.parametrize("run", [1, 2, 3])
def test_ctrl_c_in_any_run_of_a_bad_batch_saves_sound_statistics(run, tmp_path):
    def loss(module, batch):
        output = module.net(batch[0])
        runs.extend([1] * (module.global_step == 2))
        if len(runs) == run:
            raise KeyboardInterrupt
        return F.mse_loss(output, batch[1])

    runs, saver = [], ModelCheckpoint(tmp_path, save_last=True, save_on_exception=True)
    model = Toy(mlp(nn.BatchNorm1d(16)), regression(nan_in=[2]), loss=loss)
    with pytest.raises(SystemExit):
        fit(model, AmpGuard(), saver, enable_checkpointing=True)
    state = torch.load(tmp_path / "last.ckpt", map_location="cpu")["state_dict"]
    assert state["net.1.running_mean"].isfinite().all() and state["net.1.num_batches_tracked"] == 2
