"""What a user's own Trainer gets from adding AmpGuard."""

import math

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from amp_recipes import AmpGuard, NumericsError, diagnose
from amp_recipes.reporting import read_incidents
from tests.reporting.scripted import Board, said
from tests.toys import DEVICE, mixed_precision, placed

GAIN = 1000.0


class Amplifier(LightningModule):
    """In fp16, its layer overflows on an input above 65."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.layer.weight, GAIN)

    def training_step(self, batch):
        return self.layer(batch).float().mean() / GAIN

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def fit(directory, inputs, *callbacks, ckpt_path=None, max_epochs=1, **options):
    trainer = Trainer(
        callbacks=list(callbacks),
        logger=TensorBoardLogger(directory, name="", version=""),
        max_epochs=max_epochs,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **placed(options, "16-mixed"),
    )
    trainer.fit(Amplifier(), DataLoader(torch.tensor(inputs).unsqueeze(1)), ckpt_path=ckpt_path)
    return trainer


def first_step_at(value, curve):
    return next(step for step, found in curve if found == value)


def test_the_story_of_a_run_is_logged_at_the_steps_where_it_happened(tmp_path, caplog):
    guard = AmpGuard(init_scale=1024.0)
    fit(tmp_path, [1.0, 1.0, 100.0, 1.0, 1.0, math.nan, 1.0], guard, log_every_n_steps=1000)

    board = Board(tmp_path)
    assert first_step_at(1, board.curve("amp/cause/precision")) == 2
    assert first_step_at(1, board.curve("amp/fp32_share")) == 2
    assert first_step_at(1, board.curve("amp/retried_steps")) == 2
    assert first_step_at(1, board.curve("amp/cause/data")) == 5
    assert first_step_at(1, board.curve("amp/skipped_batches")) == 5
    assert board.curve("amp/loss_scale")[0] == (0, 1024)
    assert [step for step, _ in board.texts("amp/incidents/")] == [2, 5]
    assert "<code>layer</code>" in board.texts("amp/fp32_modules")[0][1]
    assert read_incidents(tmp_path) == list(guard.incidents)
    assert said(caplog)[:-1] == [incident.message for incident in guard.incidents]


def test_a_stop_is_in_every_output(tmp_path, caplog):
    with pytest.raises(NumericsError) as stop:
        fit(tmp_path, [1.0, *[math.nan] * 9], AmpGuard(patience=8))
    assert read_incidents(tmp_path)[-1] == stop.value.incident
    assert Board(tmp_path).curve("amp/nonfinite_events")[-1] == (stop.value.incident.step, 8)
    assert stop.value.incident.message in said(caplog)
    assert "7 training batches skipped" in said(caplog)[-1]


def test_a_resumed_run_adds_to_the_log_and_to_the_counts(tmp_path):
    inputs = [1.0, math.nan, 1.0]
    fit(tmp_path, inputs, AmpGuard()).save_checkpoint(tmp_path / "last.ckpt")
    fit(tmp_path, inputs, AmpGuard(), ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert [incident.cause for incident in read_incidents(tmp_path)] == ["data", "data"]
    counts = [count for _, count in Board(tmp_path).curve("amp/skipped_batches")]
    assert counts == sorted(counts) and counts[-1] == 2


def test_a_saved_batch_gives_diagnose_the_same_incident(tmp_path):
    guard = AmpGuard(save_batches=1)
    fit(tmp_path, [1.0, 100.0], guard)
    (file,) = tmp_path.glob("batch-*.pt")
    model, batch = Amplifier().to(DEVICE), torch.load(file, DEVICE)

    def step():
        with mixed_precision().forward_context():
            return model.training_step(batch)

    found, (original,) = diagnose(model, step), guard.incidents
    assert (found.cause, found.module, found.op) == (original.cause, original.module, original.op)


def test_the_audit_warns_once_before_a_layer_overflows(tmp_path, caplog):
    guard = AmpGuard(audit_every=1, init_scale=1.0)
    fit(tmp_path, [1.0, 40.0, 50.0], guard)
    board = Board(tmp_path)
    expected = [65504 / (GAIN * value) for value in (1, 40, 50)]
    assert [room for _, room in board.curve("amp/min_headroom")] == pytest.approx(expected, rel=0.01)
    assert [share for _, share in board.curve("amp/grad_underflow")] == [0, 0, 0]
    assert sum("layer reached" in line for line in said(caplog)) == 1
    assert not guard.incidents


class CorruptRankOne(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if (trainer.global_rank, batch_idx) == (1, 1):
            batch.fill_(math.nan)


def fit_with_rank_one_corrupt(rank, folder):
    fit(folder, [1.0] * 6, CorruptRankOne(), AmpGuard(save_batches=1), strategy="ddp", devices=2)


def test_rank_zero_logs_another_ranks_incident_and_that_rank_saves_its_batch(pair, tmp_path):
    pair.run(fit_with_rank_one_corrupt, tmp_path)
    assert [(incident.rank, incident.step) for incident in read_incidents(tmp_path)] == [(1, 1)]
    (file,) = tmp_path.glob("batch-*.pt")
    assert file.name == "batch-rank1-1-train-step1.pt"
    assert torch.load(file).isnan().all()
    assert len(Board(tmp_path).texts("amp/incidents/")) == 1
