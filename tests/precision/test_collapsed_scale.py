"""A loss scale that has collapsed is not taken over, and one that is low for a reason is."""

import math

import pytest
import torch

from amp_recipes import AmpGuard, LossScaling
from tests.precision.test_loss_scaling import one_weight
from tests.toys import fit, trainer

pytestmark = pytest.mark.filterwarnings("error:The loss scale had collapsed")
FAINT = 2.0**-14  # a gradient that a scale of 1e-3 rounds away


def saved(path, slopes, *callbacks, edit=None, **options):
    """The checkpoint of one epoch, with the scale of each scaler in it replaced by ``edit``."""
    fit(one_weight(slopes), *callbacks, **options).save_checkpoint(path)
    checkpoint = torch.load(path)
    for scaler in (checkpoint.get("MixedPrecision"), checkpoint.get("amp_recipes", {}).get("loss_scale")):
        if scaler and edit is not None:
            scaler["scale"] = edit
    torch.save(checkpoint, path)
    return path


def resumed(path, slopes, guard, **options):
    model = one_weight(slopes)
    trainer(guard, max_epochs=2, **options).fit(model, ckpt_path=path)
    return model.net.weight.item()


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("scale", [0.0, 6e-11, 2.0**-16, 1e-3])
def test_a_collapsed_scale_starts_afresh_and_loses_no_gradient(tmp_path, scale, guarded, precision):
    first = ([AmpGuard()], precision) if guarded else ([], "16-mixed")
    path = saved(tmp_path / "run.ckpt", [0, 0], *first[0], edit=scale, precision=first[1])
    with pytest.warns(UserWarning, match=f"had collapsed to {scale:.3g}, ") as caught:
        weight = resumed(path, [FAINT, FAINT], guard := AmpGuard(), precision=precision)
    assert sum("had collapsed" in str(warning.message) for warning in caught) == 1
    assert (weight, guard.status.skipped_batches) == (-2 * FAINT, 0)
    assert guard.status.loss_scale >= 1024


@pytest.mark.parametrize("bad_batches", [12, 40, 170])
def test_the_scale_of_an_unguarded_run_that_has_just_failed_is_recovered(tmp_path, bad_batches):
    path = saved(tmp_path / "run.ckpt", [math.nan] * bad_batches)
    with pytest.warns(UserWarning, match="had collapsed"):
        weight = resumed(path, [FAINT] * bad_batches, LossScaling(min_scale=4))
    assert weight == -bad_batches * FAINT


def test_a_scaler_that_collapsed_earlier_in_the_process_is_recovered():
    plugin = fit(one_weight([math.nan] * 20)).precision_plugin
    with pytest.warns(UserWarning, match="had collapsed"):
        fit(model := one_weight([FAINT]), AmpGuard(), plugins=[plugin])
    assert model.net.weight.item() == -FAINT


def test_a_collapse_that_a_guarded_run_took_over_is_recovered(tmp_path):
    path = saved(tmp_path / "run.ckpt", [1, 1], AmpGuard(init_scale=2.0**-16))
    with pytest.warns(UserWarning, match="had collapsed"):
        resumed(path, [1, 1], guard := AmpGuard(init_scale=256))
    assert guard.scale_history == [(0, 2.0**-16), (2, 256)]


@pytest.mark.parametrize(
    ("slope", "options", "precision"),
    [
        (2**26, {}, "16-mixed"),
        (2**26, {"backoff_factor": 0.3}, "16-mixed"),
        (3, {"init_scale": 1e-3}, "16-mixed"),
        (3, {"init_scale": 1e-3}, "16-true"),
        (3, {"max_scale": 1e-3}, "16-true"),
    ],
)
def test_a_low_scale_that_the_guard_or_the_user_chose_resumes_as_an_unbroken_run(tmp_path, slope, options, precision):
    slopes, whole, parted = [slope, 0.7], AmpGuard(**options), AmpGuard(**options)
    fit(model := one_weight(slopes), whole, max_epochs=2, precision=precision)
    path = saved(tmp_path / "run.ckpt", slopes, AmpGuard(**options), precision=precision)
    assert resumed(path, slopes, parted, precision=precision) == model.net.weight.item()
    assert parted.status.loss_scale == pytest.approx(whole.status.loss_scale)
    assert whole.status.loss_scale < 2.0**-6


@pytest.mark.parametrize(("start", "slope"), [(1.0, 2**18), (2.0**-10, 1)])
def test_a_healthy_unguarded_run_below_one_keeps_its_scale(tmp_path, start, slope):
    slopes = [slope] * 5
    unguarded = fit(model := one_weight(slopes), scale=start, max_epochs=2)
    path = saved(tmp_path / "run.ckpt", slopes, scale=start)
    assert resumed(path, slopes, guard := AmpGuard(), scale=start) == model.net.weight.item()
    assert guard.status.loss_scale == unguarded.precision_plugin.scaler.get_scale() < 1
