"""Audits come early, then ever more rarely; again for a longer batch; and in evaluation too."""

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, Guard
from tests.audit import models
from tests.hosts.plain_driver import PlainLoop
from tests.toys import DEVICE, Apply, Toy, fit, is_traced, loader, mixed_precision, mlp, regression, summary, trainer


def recording(traced):
    return mlp(Apply(lambda x: traced.append(is_traced()) or x))


def audited(traced):
    return [index for index, was in enumerate(traced) if was]


@pytest.mark.parametrize(("precision", "expected"), [("bf16-mixed", [0, 8, 32]), ("32-true", [])])
def test_the_gaps_widen_and_a_resumed_run_audits_the_same_batches(precision, expected, tmp_path):
    traced, batches = [], regression(40)
    PlainLoop(recording(traced), precision=precision).train(batches[:5], save_to=tmp_path / "saved")
    PlainLoop(recording(traced), precision=precision).train(batches[5:], resume_from=tmp_path / "saved")
    assert audited(traced) == expected


def test_a_batch_twice_as_long_as_any_before_is_audited():
    traced = []
    batches = [[x, x[..., :2]] for x in (torch.randn(2, length, 4) for length in (8, 12, 16, 16, 9, 31, 32))]
    PlainLoop(recording(traced), precision="bf16-mixed").train(batches)
    assert audited(traced) == [0, 2, 6]


def test_each_function_that_evaluates_is_audited_once_until_the_model_has_trained():
    traced = []
    net, x = recording(traced).to(DEVICE), torch.randn(8, 4).to(DEVICE)
    with Guard(net, dtype=torch.bfloat16) as guard, guard.autocast(), torch.no_grad():
        for function in (lambda x: net(x), lambda x: net(x).argmax(-1)):
            for _ in range(3):
                guard.evaluate(function, x)
    assert audited(traced) == [0, 3]


class Collecting(Toy):
    """Its validation returns and logs nothing, and goes wrong once the model has trained for a while."""

    def __init__(self):
        super().__init__(mlp(), regression(8))
        self.waves, self.collected = models.Waves(), []

    def validation_step(self, batch, index, dataloader_idx=0):
        self.waves.start = 3000 * (self.global_step > 8) if self.trainer.state.fn == "fit" else 3000 * dataloader_idx
        self.collected.append(self.waves(self.net[0](batch[0])))

    def val_dataloader(self):
        return loader(regression(2))


def test_validation_is_audited_again_as_training_goes_on():
    guard, model = AmpGuard(), Collecting()
    fit(model, guard, precision="bf16-mixed", max_epochs=4)
    assert summary(guard) == [(32, "rounding", "waves", "pinned")]
    assert (guard.incidents[0].stage, guard.incidents[0].epoch, len(model.collected)) == ("validate", 3, 8)


def test_each_data_loader_has_its_first_batch_audited():
    guard = AmpGuard()
    trainer(guard, precision="bf16-mixed").validate(Collecting(), [loader(regression(2))] * 2, verbose=False)
    assert summary(guard) == [(0, "rounding", "waves", "pinned")]


def test_a_method_other_than_forward_is_audited():
    class Encoder(nn.Module):
        def encode(self, x):
            return models.Variance.forward(self, x)

    net = nn.ModuleDict({"first": nn.Linear(4, 16), "encoder": Encoder()}).to(DEVICE)
    with Guard(net, dtype=torch.bfloat16) as guard, guard.autocast(), torch.no_grad():
        guard.evaluate(lambda x: net.encoder.encode(net.first(x)), torch.randn(8, 4).to(DEVICE))
    assert guard.fp32_modules == {"encoder": "all"}


def test_an_audited_evaluation_keeps_the_autocast_of_an_ops_parts():
    """Under `inference_mode` the audit sees `cross_entropy` whole, whose last part CUDA's autocast runs in fp32."""

    class Classifier(Toy):
        def validation_step(self, batch, index):
            losses.append(nn.functional.cross_entropy(self.net(batch[0]), batch[1].argmax(1)))

    losses = []
    for callbacks in ([], [AmpGuard()]):
        trainer(*callbacks, plugins=[mixed_precision()]).validate(
            Classifier(mlp(), []), loader(regression(2)), verbose=False
        )
    torch.testing.assert_close(losses[2:], losses[:2], rtol=0, atol=0)


def test_a_layer_that_has_lost_its_gradient_calls_for_an_audit():
    net = mlp(Apply(lambda x: x * (x * x).mean(-1, keepdim=True).rsqrt()))
    batches = [[x * (2000 if index >= 34 else 1), y + 1] for index, (x, y) in enumerate(regression(52))]
    ((step, *what),) = PlainLoop(net, precision="16-mixed").train(batches).incidents
    assert (34 <= step <= 50, what) == (True, ["precision", "1", "pinned"])


def test_gradients_that_keep_vanishing_by_design_call_for_ever_fewer_audits():
    traced = []
    net = recording(traced)
    net.append(Apply(lambda x: x * (len(traced) % 4 > 0)))
    PlainLoop(net, precision="bf16-mixed").train(regression(120))
    assert 3 < len(audited(traced)) <= 7
