"""What the sanity check finds ends with it."""

import pytest

from amp_recipes import AmpGuard
from tests.integrations.lightning.models import PIN, Net, assert_same, fit, make_batches


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("own", [{}, {"head": "all"}])
def test_training_is_as_if_there_had_been_no_sanity_check(precision, own):
    def train(guard, **options):
        validation = make_batches({1: "overflow"}, count=2)
        options |= {"precision": precision, "check_val_every_n_epoch": 2}
        return fit(Net(), make_batches(), guard, validation=validation, **options)

    state = train(guard := AmpGuard(fp32_modules=own), num_sanity_val_steps=2)
    assert [(each.stage, each.action) for each in guard.incidents] == [("sanity_check", "pinned")]
    assert guard.fp32_modules == own
    assert_same(state, train(AmpGuard(fp32_modules=own)))


def test_a_pin_of_an_earlier_run_stays():
    fit(model := Net(), make_batches({1: "overflow"}), guard := AmpGuard())
    fit(model, make_batches(), guard, validation=make_batches(), num_sanity_val_steps=2)
    assert guard.fp32_modules == PIN
