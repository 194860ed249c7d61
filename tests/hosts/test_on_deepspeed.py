"""The scenarios of this folder that apply to DeepSpeed, on two gloo ranks.

The others expect fp32 weights or inputs, one rank's counts, or a scale and masters that the guard keeps.
"""

import inspect

import pytest

from tests.hosts import test_causes as causes
from tests.hosts import test_companions as companions
from tests.hosts import test_divergence as divergence
from tests.hosts import test_healthy_runs as healthy
from tests.hosts import test_lasting_pins as lasting
from tests.hosts import test_outliers as outliers
from tests.hosts import test_resume_and_logs as resume
from tests.hosts import test_updates as updates
from tests.hosts.deepspeed_driver import DeepSpeed, DeepSpeedAccelerate, at_stage
from tests.toys import mlp, overflowing_mlp

FP16 = "16-true"
BF16 = "bf16-true"
# The default run takes each at one stage and in one host.
CHIEF = [
    (healthy.test_a_healthy_run_equals_the_unguarded_one, FP16, "all at once"),
    (healthy.test_a_healthy_run_equals_the_unguarded_one, BF16, "accumulation"),
    (causes.test_an_overflow_is_pinned_and_the_run_equals_one_pinned_by_hand, 2),
    (causes.test_an_overflow_in_the_backward_pass_that_no_scale_cures_is_pinned,),
    (causes.test_an_exception_that_only_half_precision_causes_is_pinned, FP16),
    (causes.test_a_simulated_transient_fault_is_retried_and_leaves_no_trace, "tanh_backward", 1),
    (causes.test_a_bad_weight_stops_the_run,),
    (causes.test_an_update_that_ruins_the_weights_stops_the_run_before_a_checkpoint, FP16, 3),
    (causes.test_an_evaluation_is_cured, FP16),
    (resume.test_stop_and_resume_equals_an_unbroken_run, FP16),
    (resume.test_stop_and_resume_equals_an_unbroken_run, BF16),
    (updates.test_a_run_with_skipped_batches_equals_one_without_them, BF16, [2, 3, 5]),
    (updates.test_an_accumulation_of_skipped_batches_alone_makes_no_update,),
    (lasting.test_the_trained_model_works_until_its_pins_are_removed, FP16),
]
FURTHER = [
    (healthy.test_a_healthy_run_equals_the_unguarded_one, "32-true", "clipping"),
    (healthy.test_a_healthy_run_equals_the_unguarded_one, FP16, "fused"),
    (healthy.test_a_healthy_evaluation_equals_the_unguarded_one,),
    (causes.test_an_overflow_in_the_loss_code_is_pinned_as_the_empty_path, FP16),
    (causes.test_the_audit_pins_an_overflow_that_a_norm_hides, FP16),
    (causes.test_a_simulated_faulty_kernel_is_pinned,),
    (causes.test_a_simulated_transient_fault_is_retried_and_leaves_no_trace, "tanh", 2),
    (causes.test_bad_data_is_skipped_and_named,),
    (causes.test_a_nan_loss_with_finite_gradients_is_reported_and_counts,),
    (causes.test_without_replays_no_batch_runs_twice_and_the_cause_may_be_unknown,),
    (causes.test_an_evaluation_that_cannot_be_cured_is_reported_and_unchanged,),
    (resume.test_a_guarded_run_goes_on_from_an_unguarded_one_and_the_other_way,),
    (updates.test_the_rest_of_an_accumulation_counts_without_its_skipped_batch, FP16, [0, 3, 6]),
    (updates.test_the_rest_of_an_accumulation_counts_without_its_skipped_batch, FP16, [2, 5, 8]),
    (lasting.test_a_model_without_a_pin_is_left_as_it_was,),
    (lasting.test_the_hosts_save_holds_the_pins_if_there_are_any, overflowing_mlp),
    (lasting.test_the_hosts_save_holds_the_pins_if_there_are_any, mlp),
    (outliers.test_one_wild_value_is_skipped_and_named_and_leaves_neither_a_scale_nor_a_pin, FP16, 0, 6e4),
    (outliers.test_a_burst_of_nan_that_a_grad_scaler_outlasts_does_not_stop_the_run,),
    (divergence.test_it_stops_the_run_on_request,),
    (companions.test_an_overflow_in_a_teacher_is_named_and_pinned_there_alone, FP16),
]
SETUPS = [(DeepSpeed, 3), (DeepSpeed, 2), (DeepSpeedAccelerate, 3), (DeepSpeed, 1), (DeepSpeedAccelerate, 2)]


def named(value):
    return getattr(value, "__name__", str(value)).removeprefix("test_")


def on_a_rank(rank, driver, stage, scenario, arguments, folder):
    fixtures = {"tmp_path": folder} if "tmp_path" in inspect.signature(scenario).parameters else {}
    scenario(at_stage(driver, stage), *arguments, **fixtures)


def run(pair, folder, setup, case):
    pair.run(on_a_rank, *setup, case[0], case[1:], folder)


def test_the_chief_scenarios_pass(pair, tmp_path):
    for index, case in enumerate(CHIEF):
        (folder := tmp_path / str(index)).mkdir()
        run(pair, folder, SETUPS[index % len(SETUPS)], case)


@pytest.mark.slow
@pytest.mark.parametrize("case", CHIEF + FURTHER, ids=lambda case: "-".join(map(named, case)))
@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: "".join(map(named, setup)))
def test_each_scenario_passes_at_each_stage(pair, tmp_path, setup, case):
    run(pair, tmp_path, setup, case)
