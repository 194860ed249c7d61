"""A non-finite value that is logged outside the steps is reported by its name."""

import pytest
import torch
import torchmetrics

from amp_recipes import AmpGuard, NumericsError
from tests.toys import Toy, fit, loader, mlp, regression, summary, trainer


class Logging(Toy):
    def __init__(self, hook, batches=None):
        super().__init__(mlp(), batches or regression(2))
        setattr(self, hook, lambda: self.log("total", torch.full((100,), 1000.0).half().sum()))

    def validation_step(self, batch, index):
        self.log("fine", self.loss(batch), batch_size=1)

    def val_dataloader(self):
        return loader(regression(1))


@pytest.mark.parametrize(("hook", "stage"), [("on_validation_epoch_end", "validate"), ("on_train_epoch_end", "train")])
@pytest.mark.parametrize("epochs", [1, 3])
def test_it_is_named_once(hook, stage, epochs):
    guard = AmpGuard()
    fit(Logging(hook), guard, max_epochs=epochs)
    assert summary(guard) == [(2, "unknown", "", "reported")]
    assert guard.incidents[0].stage == stage
    assert "the logged value 'total' is inf" in guard.incidents[0].message


def test_a_metric_that_is_computed_when_the_epoch_ends_is_covered():
    class Correlated(Toy):
        def validation_step(self, batch, index):
            self.score.update(batch[1][:, 0] * 0, batch[1][:, 0])
            self.log("score", self.score, batch_size=1)

        val_dataloader = Logging.val_dataloader

    guard, model = AmpGuard(), Correlated(mlp(), regression(1))
    model.score = torchmetrics.CosineSimilarity()
    model.score.update = lambda a, b, update=model.score.update: update(a[None], b[None])
    fit(model, guard)
    assert "the logged value 'score' is NaN" in guard.incidents[0].message


def test_stop_on_incident_stops():
    with pytest.raises(NumericsError, match="'total' is inf"):
        fit(Logging("on_validation_epoch_end"), AmpGuard(stop_on_incident=True))


def test_a_step_may_log_nan_by_design():
    class Sparse(Toy):
        def training_step(self, batch, index):
            self.log("error", batch[1][:0].mean(), on_step=True, on_epoch=True, batch_size=1)
            return self.loss(batch)

    fit(Sparse(mlp(), regression(2)), guard := AmpGuard(), max_epochs=2)
    assert guard.incidents == []


def test_a_wrong_metric_is_called_by_its_name():
    class Scored(Toy):
        def validation_step(self, batch, index):
            self.log("error", ((self.net(batch[0]) + 300).float() - 300).abs().mean())

    guard = AmpGuard()
    trainer(guard, precision="bf16-mixed").validate(Scored(mlp(), []), loader(regression(1)), verbose=False)
    assert "the logged 'error' is off by" in guard.incidents[0].message
