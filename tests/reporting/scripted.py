"""Drives a Reporter through a real Trainer, with records that a test writes out."""

from dataclasses import replace

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from amp_recipes.incident import Action, Cause, Incident, Status
from amp_recipes.integrations.lightning.loggers import TrainerReporter as Reporter
from tests.toys import placed


def incident(step=0, **fields):
    bad_batch = Incident(
        step, "train", "forward", Cause.DATA, "layer", "addmm", "model.py:7", Action.SKIPPED, f"step {step}: bad batch"
    )
    return replace(bad_batch, **fields)


def skipped(count, **fields):
    return Status(skipped_batches=count, causes={Cause.DATA: count}, **fields)


class Script(Callback):
    """Calls ``each_step(reporter, step)`` before every training batch."""

    def __init__(self, each_step, save_batches=0):
        self.each_step = each_step
        self.save_batches = save_batches

    def setup(self, trainer, pl_module, stage):
        self.reporter = Reporter(trainer, save_batches=self.save_batches)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.each_step(self.reporter, trainer.global_step)

    def teardown(self, trainer, pl_module, stage):
        self.reporter.close()


def run(directory, each_step, *, steps=1, save_batches=0, callbacks=(), **options):
    torch.manual_seed(0)
    options = {"logger": False, "enable_progress_bar": False, "devices": 1, **options}
    trainer = Trainer(
        default_root_dir=directory,
        max_steps=steps,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[Script(each_step, save_batches), *callbacks],
        **placed(options, "32-true"),
    )
    trainer.fit(BoringModel())
    return trainer


def bad_batch_at_every_step(reporter, step):
    reporter.save_batch(incident(step), torch.full((2,), float(step)))
    reporter.incident(incident(step), skipped(step + 1))


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "amp_recipes"]


class Board:
    """What TensorBoard reads from a run's directory."""

    def __init__(self, directory):
        self.events = EventAccumulator(str(directory), size_guidance={"scalars": 0, "tensors": 0}).Reload()

    def curve(self, tag):
        return [(event.step, event.value) for event in self.events.Scalars(tag)]

    def texts(self, prefix):
        """The steps and the rendered HTML of the texts whose tags begin so."""
        return [
            (event.step, markdown_to_safe_html(event.tensor_proto.string_val[0]))
            for tag in self.events.Tags()["tensors"]
            if tag.startswith(prefix)
            for event in self.events.Tensors(tag)
        ]
