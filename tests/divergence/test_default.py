"""With no copy of the weights, the guard speaks only of the unmistakable, and keeps the way back open."""

import re

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F

from amp_recipes import AmpGuard, Guard, NumericsError
from amp_recipes.divergence.loss_history import LossHistory
from amp_recipes.incident import Position
from tests.divergence.runs import adam, batches, final_loss, sgd, spike, with_outlier
from tests.hosts.plain_driver import PlainLoop
from tests.toys import DEVICE, Toy, fit, mlp


def longest_extreme(losses):
    course, longest = LossHistory(), 0
    for step, loss in enumerate(losses):
        course.note(loss, step, Position(), None)
        longest = max(longest, course.rise.extreme if course.rise else 0)
    return longest


def heavy_tailed():
    return (torch.randn(5000, generator=torch.Generator().manual_seed(0)) * 1.7).exp().tolist()


@pytest.mark.parametrize(
    "losses",
    [
        heavy_tailed(),
        [0.0] * 5 + [0.01 * step for step in range(500)],
        [2.0] * 5 + [0.01] * 50 + [40.0] * 300,
        [5.0 - 10 * step for step in range(500)],
        [1.0] * 20 + [1e9] + [1.0] * 20,
    ],
    ids=["heavy tails", "from zero", "a harder task", "falling below zero", "one outlier"],
)
def test_losses_that_are_no_divergence(losses):
    assert longest_extreme(losses) < 2


@pytest.mark.parametrize("growth", [1.05, 1.3, 10])
def test_a_loss_that_keeps_growing_is_unmistakable_however_slowly_it_grows(growth):
    assert longest_extreme([1.0] * 50 + [min(growth**step, 1e30) for step in range(250)]) >= 5


def test_the_message_says_where_it_began_and_how_far_it_went():
    guard, model = AmpGuard(), Toy(mlp(), batches(15), optimizer=lambda toy: adam(toy.parameters()))
    model.on_train_batch_start = lambda *_: (
        model.trainer.optimizers[0].param_groups[0].update(lr=30.0 if model.global_step == 22 else 0.02)
    )
    fit(model, guard, precision="bf16-mixed", max_epochs=2)
    (incident,) = guard.incidents
    figures = r"The loss went from (\S+) to (\S+), and the gradient norm from (\S+) to (\S+)\.\s"
    before, after, gradient_before, gradient_after = map(float, re.search(figures, incident.message).groups())
    assert "The rise began at step 23 (epoch 1, batch 8)" in incident.message
    assert (before < 2, after > 1e3, gradient_before < 3, gradient_after > 1e3) == (True,) * 4
    assert "Lower the learning rate" in incident.message
    assert (guard.status.loss_is_high, guard.loss_is_high) == (True, True)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_the_overflows_that_follow_are_put_down_to_it_and_pin_nothing(precision):
    run = PlainLoop(mlp(), precision=precision, make_optimizer=sgd, scale=16.0)  # at which the outlier fits
    with pytest.raises(NumericsError, match=r"(?s)began at step 20.*only follows from that"):
        run.train(with_outlier(batches(60), 20, 300.0 if precision == "16-mixed" else 3000.0))
    assert ({cause for _, cause, _, _ in run.incidents}, run.pins) == ({"divergence"}, {})


def test_weights_that_one_update_has_blown_up_are_not_blamed_on_an_op():
    run = PlainLoop(mlp(), precision="bf16-mixed", make_optimizer=adam, scheduler=spike(3, rate=1e25))
    with pytest.raises(NumericsError, match="The weights have grown beyond a million"):
        run.train(batches(20))


def saved_losses(directory):
    losses = {}
    for path in directory.rglob("*.ckpt"):
        model = Toy(mlp(), [])
        model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
        losses[path.relative_to(directory).as_posix()] = final_loss(model.net)
    return losses


@pytest.mark.parametrize("name", ["{step}", "latest"])
def test_the_last_checkpoint_from_before_the_rise_survives_and_is_the_one_called_good(name, tmp_path):
    guard, data = AmpGuard(), with_outlier(batches(60), 22)
    saver = ModelCheckpoint(tmp_path, name, every_n_train_steps=4, enable_version_counter=False)
    with pytest.raises(NumericsError) as stop:
        fit(
            Toy(mlp(), data, optimizer=lambda toy: sgd(toy.parameters())),
            guard,
            saver,
            precision="bf16-mixed",
            enable_checkpointing=True,
        )
    kept = f"before-divergence/{name.format(step='step=20')}.ckpt"
    assert {path: loss < 1 for path, loss in saved_losses(tmp_path).items() if loss < 1 or path == kept} == {kept: True}
    assert f"The last good checkpoint is {tmp_path / kept}." in str(stop.value)


def test_a_checkpoint_of_weights_that_never_gave_a_good_loss_is_not_called_good(tmp_path):
    guard, model = AmpGuard(), Toy(mlp(), batches(32), optimizer=lambda toy: adam(toy.parameters()))
    model.on_train_batch_start = lambda _, index: (
        model.trainer.optimizers[0].param_groups[0].update(lr=30.0 if index == 19 else 0.02)
    )
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=10, save_top_k=-1)
    fit(model, guard, saver, precision="bf16-mixed", enable_checkpointing=True)
    assert f"The last good checkpoint is {tmp_path / 'step=10.ckpt'}." in guard.incidents[0].message


def test_a_rise_that_passes_leaves_no_copy_behind(tmp_path):
    model = Toy(mlp(), with_outlier(batches(40), 22), optimizer=lambda toy: torch.optim.SGD(toy.parameters(), 0.02))
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
    fit(model, AmpGuard(), saver, precision="bf16-mixed", enable_checkpointing=True, gradient_clip_val=1.0)
    assert [path.name for path in tmp_path.iterdir()] == ["step=40.ckpt"]


def history_of(losses):
    """Yield the history after each of the losses."""
    history = LossHistory()
    for step, loss in enumerate(losses):
        history.note(loss, step, Position(), None)
        yield history


LEARNING = [2.5 + 2 * 0.95**step for step in range(150)]


@pytest.mark.parametrize(
    ("losses", "reported"),
    [
        (LEARNING + [200.0] * 120, True),
        (LEARNING + [min(2.5 + 0.02 * step, 4.3) for step in range(220)], True),
        ([1.2] * 150 + [7.0] * 120, True),
        (LEARNING + [200.0] * 60 + LEARNING, False),
        (LEARNING + [2 + 20 * 0.99**step for step in range(400)], False),
        ([0.5] * 5 + [0.05 + 0.008 * step for step in range(1000)], False),
        (heavy_tailed(), False),
    ],
    ids=["a jump", "a slow way back", "a fine-tune", "heals", "a new task", "growing targets", "heavy tails"],
)
def test_a_loss_that_has_given_up_its_progress_counts_only_if_it_stays_there(losses, reported):
    assert any(history.stays_up for history in history_of(losses)) is reported


@pytest.mark.parametrize("signs", [[1], [1, -1, 1]], ids=["near zero", "changing sign"])
def test_the_loss_of_a_policy_gradient_is_never_high(signs):
    losses = [1e-8] * 5 + [0.002 * step * signs[step % len(signs)] for step in range(300)]
    assert not any(history.rise for history in history_of(losses))


def test_a_loss_that_stays_up_is_reported_once_and_a_later_overflow_is_put_down_to_it():
    data = batches(140)
    for batch in data[30:]:
        batch[1] = torch.tensor([[4.0, 4.0], [-4.0, -4.0]]).repeat(8, 1)  # nothing to learn
    data[-1][0] *= 1e6
    run = PlainLoop(mlp(), precision="16-mixed", make_optimizer=adam, scale=16.0).train(data)
    assert [what for _, *what in run.incidents] == [["divergence", None, "reported"], ["divergence", None, "skipped"]]
    assert "A new task can look the same" in run.guard.incidents[0].message


def test_a_loop_that_updates_its_weights_by_hand_is_watched_too():
    model = mlp().to(DEVICE)
    with Guard(model, dtype=torch.float32) as guard:
        for index, (x, y) in enumerate(batches(110)):
            model.zero_grad()
            guard.run(lambda x, y: F.mse_loss(model(x), y).backward(), x.to(DEVICE), y.to(DEVICE))
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.02 * weight.grad if index < 100 else -weight
    assert [incident.cause for incident in guard.incidents] == ["divergence"]


class StepsRawOptimizer(Toy):
    """Lightning does not count its steps."""

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()
        if batch_idx >= 30:
            self.net[0].weight.data.mul_(4)


def test_updates_that_the_host_does_not_count_are_watched_too():
    model = StepsRawOptimizer(mlp(), batches(42), optimizer=lambda toy: adam(toy.parameters()))
    model.automatic_optimization = False
    fit(model, guard := AmpGuard(), precision="32-true")
    assert [incident.cause for incident in guard.incidents] == ["divergence"]
