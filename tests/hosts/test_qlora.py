"""A few of the scenarios on QLoRA, for the default run. `test_qlora_scenarios.py` has them all."""

import pytest

from tests.hosts import test_causes, test_resume_and_logs
from tests.hosts.qlora import as_qlora  # noqa: F401

pytestmark = pytest.mark.cpu_only("bitsandbytes has no kernels for the simulated device")


def test_an_overflow_of_a_4_bit_layer_is_pinned(host):
    test_causes.test_an_overflow_is_pinned_and_the_run_equals_one_pinned_by_hand(host, accumulate=2)


def test_a_resumed_qlora_run_equals_an_unbroken_one(host, tmp_path):
    test_resume_and_logs.test_stop_and_resume_equals_an_unbroken_run(host, "16-mixed", tmp_path)
