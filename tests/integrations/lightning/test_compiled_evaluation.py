"""NaN outputs behind an `argmax` inside compiled code."""

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, keep_in_fp32
from tests.integrations.lightning.models import PIN, Checkpointed, Net, loader, make_batches, make_trainer, story
from tests.integrations.lightning.test_compile import CountingBackend, each_way, fresh_compiler, whole  # noqa: F401
from tests.toys import Apply

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.cpu_only("the simulated device has no compiler")]


class Chooses(Net):
    def predict_step(self, batch, batch_idx):
        return self(batch).argmax(1)

    def validation_step(self, batch, batch_idx):
        self.log("zeros", (self(batch).argmax(1) == 0).float().mean(), batch_size=8)


def predict(model, batches, *callbacks):
    return torch.cat(make_trainer(*callbacks).predict(model, loader(batches))).tolist()


@each_way
def test_an_overflow_is_cured(compiled):
    batches = make_batches({2: "overflow"}, count=4)
    predicted = predict(compiled(Chooses(), backend="aot_eager", fullgraph=True), batches, guard := AmpGuard())
    assert guard.fp32_modules == PIN
    assert predicted == predict(keep_in_fp32(Chooses(), PIN), batches) != predict(Chooses(), batches)


def test_bad_data_stays_out_of_a_logged_score():
    model, guard = whole(Chooses(), backend="eager"), AmpGuard()
    scores = make_trainer(guard).validate(model, loader(make_batches({1: "nan"})), verbose=False)
    assert story(guard) == [(0, "data", "reported")]
    assert scores == make_trainer().validate(Chooses(), loader(make_batches(without=[1])), verbose=False)


def test_a_checkpointed_block_stays_in_one_graph():
    model = whole(Checkpointed(reentrant=False), backend=(backend := CountingBackend()), fullgraph=True)
    make_trainer(AmpGuard()).predict(model, loader(make_batches()))
    assert (backend.graphs, backend.calls) == (1, 5)


def test_nan_that_the_model_masks_out_is_no_incident():
    def model():
        masked = Chooses()
        masked.body = nn.Sequential(Apply(torch.log), Apply(torch.nan_to_num), masked.body)
        return masked

    predicted = predict(whole(model(), backend="eager"), make_batches(), guard := AmpGuard())
    assert guard.incidents == []
    assert predicted == predict(model(), make_batches())


@pytest.mark.slow
def test_an_overflow_is_cured_under_inductor():
    predict(whole(Chooses()), make_batches({1: "overflow"}, count=2), guard := AmpGuard())
    assert guard.fp32_modules == PIN
