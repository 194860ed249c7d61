"""A step that returns None, or leaves out its backward pass, for a NaN or on purpose."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from amp_recipes import AmpGuard, Guard
from tests.distributed.two_ranks import agreed, train
from tests.integrations.lightning.models import PIN, Net, assert_same, fit, make_batches, story
from tests.toys import DEVICE, overflowing_mlp, regression

pytestmark = pytest.mark.filterwarnings("ignore:.*returned `None`")

CHECKS = {
    "isfinite": lambda loss: loss.isfinite(),
    "isnan and isinf": lambda loss: not (torch.isnan(loss) or torch.isinf(loss)),
    "item": lambda loss: math.isfinite(loss.item()),
    "comparison": lambda loss: loss < 1e4,
}


class Careful(Net):
    def __init__(self, accepts, *, manual=False, **options):
        super().__init__(**options)
        self.accepts, self.automatic_optimization = accepts, not manual

    def training_step(self, batch, batch_idx):
        if "empty" in batch:
            return None
        loss = self.loss(batch)
        if "unwanted" in batch or not self.accepts(loss):
            return None
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss


each_way = pytest.mark.parametrize("manual", [False, True], ids=["automatic", "manual"])


@each_way
@pytest.mark.parametrize("check", CHECKS)
def test_none_for_a_nan_is_cured_or_skipped_as_if_the_loss_had_been_returned(check, manual):
    batches = make_batches({2: "overflow", 3: "nan"})
    state = fit(Careful(CHECKS[check], manual=manual), batches, guard := AmpGuard())
    assert story(guard) == [(2, "precision", "pinned"), (3, "data", "skipped")]
    assert (guard.fp32_modules, guard.status.skipped_batches) == (PIN, 1)
    assert_same(state, fit(Careful(lambda _: True, manual=manual), batches, AmpGuard()))


@each_way
@pytest.mark.parametrize("options", [{}, {"replay": False}])
def test_none_on_purpose_changes_nothing(manual, options):
    def model():
        return Careful(CHECKS["isfinite"], manual=manual, dropout=0.2, norm=torch.nn.BatchNorm1d)

    batches = make_batches(count=6)
    batches[0]["unwanted"] = batches[2]["empty"] = batches[3]["unwanted"] = True
    assert_same(fit(model(), batches, guard := AmpGuard(**options)), fit(model(), batches))
    assert (guard.incidents, guard.status.skipped_batches, guard.status.retried_steps) == ([], 0, 0)


@pytest.mark.parametrize(("reason", "most"), [("empty", 0), ("unwanted", 30)])
def test_a_habit_of_returning_none_costs_few_replays(reason, most):
    model, guard, replays = Careful(CHECKS["item"]), AmpGuard(audit_every=0), []
    step = model.training_step
    model.training_step = lambda batch, batch_idx: replays.append(guard.replaying) or step(batch, batch_idx)
    fit(model, [{**batch, reason: True} for batch in make_batches(count=60)], guard)
    assert replays.count(False) == 60
    assert replays.count(True) <= most


def test_none_for_a_nan_in_a_plain_loop_is_cured_or_skipped():
    model = overflowing_mlp().to(DEVICE)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []

    def forward_backward(x, y):
        with guard.autocast():
            loss = F.mse_loss(model(x), y)
        if not loss.isfinite():
            return None
        guard.scaler.scale(loss).backward()
        return loss

    with Guard(model, dtype=torch.float16, audit_every=0, init_scale=1024) as guard:
        for x, y in regression(4, nan_in=[2]):
            optimizer.zero_grad()
            losses.append(guard.run(forward_backward, x.to(DEVICE), y.to(DEVICE)))
            guard.scaler.step(optimizer)
            guard.scaler.update()
    assert story(guard) == [(0, "precision", "pinned"), (2, "data", "skipped")]
    assert [loss is None for loss in losses] == [False, False, True, False]


class Together(Careful):
    """All ranks leave out a batch whose loss is not finite on one."""

    def __init__(self):
        super().__init__(None, manual=True)

    def accepts_everywhere(self, loss):
        return self.all_gather(loss.isfinite().float()).all()

    def setup(self, stage):
        self.accepts = self.accepts_everywhere


def test_none_on_all_ranks_for_an_overflow_on_one_is_cured(pair):
    guarded = agreed(pair.run(train, partial(AmpGuard, audit_every=0), {1: {2: "overflow"}}, model=Together))
    assert (guarded.story, guarded.updates) == ([(1, 2, "precision", "pinned")], [[1]] * 6)
