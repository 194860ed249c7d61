import pytest

from amp_recipes import AmpGuard, Fp32Fallback, LossScaling, MasterWeights, NonFiniteCheck
from tests.toys import Toy, fit, mlp, regression


@pytest.mark.parametrize(
    ("callback", "options", "error", "message"),
    [
        (AmpGuard, {"patiense": 3}, TypeError, "Did you mean patience"),
        (NonFiniteCheck, {"fp32_modules": ["a"]}, TypeError, "AmpGuard has it"),
        (MasterWeights, {"anything": 1}, TypeError, "It takes none"),
        (AmpGuard, {"patience": 0}, ValueError, "1 or more; got 0"),
        (AmpGuard, {"patience": True}, TypeError, "whole number"),
        (AmpGuard, {"max_rollbacks": None}, TypeError, "whole number"),
        (AmpGuard, {"replay": "no"}, TypeError, "True or False"),
        (Fp32Fallback, {"max_fp32_share": 30}, ValueError, "from 0 to 1"),
        (Fp32Fallback, {"fp32_modules": {"net": "some"}}, ValueError, "'own' or 'all'"),
        (Fp32Fallback, {"fp32_modules": [mlp()]}, TypeError, "named by its path"),
        (LossScaling, {"backoff_factor": 2}, ValueError, "between 0 and 1"),
        (LossScaling, {"init_scale": float("nan")}, ValueError, "positive number"),
        (LossScaling, {"min_scale": 8, "max_scale": 4}, ValueError, "min_scale=8 is above max_scale=4"),
    ],
)
def test_a_wrong_option_is_refused_with_what_is_valid(callback, options, error, message):
    with pytest.raises(error, match=message):
        callback(**options)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [AmpGuard(fp32_modules=["nett.2"])], r"nearest paths are 'net\.2'"),
        (lambda: [AmpGuard(fp32_modules=["net"], max_fp32_share=0.5)], "above max_fp32_share"),
        (lambda: [NonFiniteCheck(patience=2), Fp32Fallback(patience=3)], "Two callbacks set patience"),
    ],
)
def test_options_that_do_not_fit_the_run_fail_before_training(callbacks, message):
    model = Toy(mlp(), regression())
    with pytest.raises(ValueError, match=message):
        fit(model, *callbacks())
    assert model.global_step == 0
