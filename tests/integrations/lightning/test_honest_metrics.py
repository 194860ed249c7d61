"""An evaluation batch whose outputs are NaN, and cannot be cured, is no prediction."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAUROC, MulticlassPrecision, MulticlassRecall

from amp_recipes import AmpGuard
from tests.distributed.two_ranks import ddp_trainer
from tests.toys import Toy, loader, mlp, regression, trainer


class Scored(Toy):
    def __init__(self):
        super().__init__(mlp(), regression())
        self.shared = MetricCollection([MulticlassPrecision(2), MulticlassRecall(2)])
        self.listed = MulticlassAUROC(2)

    def validation_step(self, batch):
        logits, labels = self.net(batch[0]).float(), batch[1].argmax(1)
        self.shared.update(logits.argmax(1), labels)
        self.listed.update(logits, labels)
        self.log_dict(self.shared)
        self.log("auroc", self.listed)
        self.log("zeros", (logits.argmax(1) == 0).float().mean())
        self.log("val_loss", F.cross_entropy(logits, labels))


def validate(model, batches, *callbacks):
    return trainer(*callbacks).validate(model, loader(batches), verbose=False)[0]


@pytest.mark.parametrize("bad", [[0], [1, 2, 5]])
def test_scores_are_those_of_the_clean_batches_and_a_nan_loss_stays_nan(bad):
    scores = validate(Scored(), regression(nan_in=bad), AmpGuard())
    clean = validate(Scored(), [batch for index, batch in enumerate(regression()) if index not in bad])
    assert math.isnan(scores.pop("val_loss"))
    assert scores == {name: value for name, value in clean.items() if name != "val_loss"}


def test_without_a_clean_batch_every_score_is_nan_until_the_next_evaluation():
    scores = validate(model := Scored(), regression(2, nan_in=[0, 1]), guard := AmpGuard())
    assert len(scores) == 5 and all(map(math.isnan, scores.values()))
    assert validate(model, regression(), guard) == validate(Scored(), regression())


def test_a_bad_batch_does_not_end_the_run_through_early_stopping():
    run = trainer(AmpGuard(), EarlyStopping("zeros", patience=5), max_epochs=3)
    run.fit(Scored(), val_dataloaders=loader(regression(3, nan_in=[1])))
    assert run.current_epoch == 3


def test_a_nan_that_the_step_logs_by_design_costs_no_other_score():
    class Undefined(Scored):
        def validation_step(self, batch):
            super().validation_step(batch)
            self.log("ratio", batch[1].sum() * 0 / torch.zeros((), device=self.device))

    scores = validate(Undefined(), regression(), AmpGuard())
    assert math.isnan(scores.pop("ratio"))
    assert scores == validate(Scored(), regression())


def scores_on(rank, batches, make_guard):
    run = ddp_trainer(*([make_guard()] if make_guard else []))
    return run.validate(Synced(), loader(batches[rank]), verbose=False)[0]


class Synced(Scored):
    def validation_step(self, batch):
        predicted = self.net(batch[0]).argmax(1)
        self.shared.update(predicted, batch[1].argmax(1))
        self.log_dict(self.shared)
        self.log("zeros", (predicted == 0).float().mean(), sync_dist=True)


def test_a_bad_batch_on_one_rank_stays_out_of_the_scores_of_both(pair):
    guarded = pair.run(scores_on, [regression(3, seed=2), regression(3, nan_in=[2])], AmpGuard)
    assert guarded == pair.run(scores_on, [regression(3, seed=2), regression(3)[:2]], None)
