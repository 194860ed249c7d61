"""Weights that turn non-finite in the optimizer."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from amp_recipes import AmpGuard, Guard, NonFiniteCheck, NumericsError
from tests.toys import DEVICE, Toy, fit, mlp, regression, summary


def corrupted_at(step, corrupt):
    """Adam, with a simulated fault in one of its updates."""

    def make(module):
        optimizer = torch.optim.Adam(module.parameters())
        optimizer.register_step_post_hook(lambda *_: corrupt(module, optimizer) if module.global_step == step else None)
        return optimizer

    return Toy(mlp(), regression(), optimizer=make)


def corrupt_weight(module, optimizer):
    module.net[2].bias.data[0] = torch.inf


@pytest.mark.parametrize("precision", ["16-mixed", "32-true", "16-true"])
@pytest.mark.parametrize("step", [2, 5])
def test_a_corrupted_update_stops_the_run(precision, step):
    guard = AmpGuard()
    with pytest.raises(NumericsError, match=r"after the update net\.2\.bias is not"):
        fit(corrupted_at(step, corrupt_weight), guard, precision=precision)
    assert summary(guard) == [(step, "optimizer", "net.2", "stopped")]
    assert guard.incidents[0].phase == "update"


def test_no_checkpoint_is_written_afterwards_and_the_last_good_one_is_named(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_on_exception=True)
    with pytest.raises(NumericsError) as caught:
        fit(corrupted_at(3, corrupt_weight), AmpGuard(), saver, enable_checkpointing=True)
    (path,) = tmp_path.iterdir()
    assert f"The last good checkpoint is {path}" in str(caught.value)
    assert all(tensor.isfinite().all() for tensor in torch.load(path)["state_dict"].values())


def test_corrupted_optimizer_state_is_found_too():
    def corrupt_state(module, optimizer):
        optimizer.state[module.net[0].weight]["exp_avg_sq"][0, 0] = torch.inf

    with pytest.raises(NumericsError, match=r"'exp_avg_sq' of net\.0\.weight"):
        fit(corrupted_at(2, corrupt_state), AmpGuard())


def test_a_gradient_whose_square_overflows_is_found_at_its_step():
    def loss(module, batch):
        return module.net(batch[0]).mean() * (1e25 if module.global_step == 2 else 1.0)

    guard = AmpGuard()
    with pytest.raises(NumericsError, match="exp_avg_sq"):
        fit(Toy(mlp(), regression(), loss=loss), guard, precision="32-true")
    assert guard.incidents[0].step == 2


def test_adam_on_fp16_weights_is_told_to_use_masters():
    with pytest.raises(NumericsError, match=r"Add MasterWeights\(\)"):
        fit(Toy(mlp(), regression()), NonFiniteCheck(), precision="16-true")


def test_a_weight_that_is_non_finite_by_design_is_not_the_optimizers_doing():
    def loss(module, batch):
        return -(module.net(batch[0]).repeat(1, 2) + module.forbidden).log_softmax(-1)[:, 0].mean()

    guard, model = AmpGuard(), Toy(mlp(), regression(), loss=loss)
    model.forbidden = torch.nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]))
    assert fit(model, guard).global_step == 6
    assert guard.incidents == []


@pytest.mark.parametrize(("corrupted", "count", "named"), [(0, 40, 20), (-1, 40, 32), (-1, 24, 23)])
def test_a_large_models_update_is_checked_on_a_failure_at_every_16th_and_at_the_end(corrupted, count, named):
    """Only the first weight shows in the loss."""
    model = torch.nn.ParameterList(torch.ones(1) for _ in range(40)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    optimizer.register_step_post_hook(lambda *_: model[corrupted].data.fill_(torch.inf) if update == 20 else None)
    with pytest.raises(NumericsError) as caught, Guard(model, dtype=torch.bfloat16, audit_every=0) as guard:
        for update in range(count):  # noqa: B007
            optimizer.zero_grad()
            guard.run(lambda: (model[0] + model[-1].tanh()).sum().backward())
            guard.scaler.step(optimizer)
    assert (caught.value.incident.cause, caught.value.incident.step) == ("optimizer", named)
