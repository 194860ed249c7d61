"""The guard with no arguments, on a pretrained model that fp16 really breaks."""

import math

import pytest

pytest.importorskip("transformers")

from benchmarks.zoo.controls import untrained
from benchmarks.zoo.fine_tuning import fine_tune
from benchmarks.zoo.models import ZOO

pytestmark = pytest.mark.hub


@pytest.mark.slow
def test_flan_t5_small_follows_fp32_with_only_its_overflowing_layers_pinned():
    task, steps = ZOO["flan-t5-small"].load(), 3
    task = task._replace(batches=task.batches[:1])  # the same batch again shows at once whether the model learns
    reference = fine_tune(task, steps)
    assert untrained(task, steps).distance(reference) > 0.02
    assert math.isnan(fine_tune(task, steps, "autocast").losses[0])

    guarded = fine_tune(task, steps, "autocast", guarded=True)
    assert guarded.distance(reference) < 0.01
    assert guarded.updates == steps
    assert guarded.pins
    assert all(path.endswith("DenseReluDense.wo") for path in guarded.pins)
    # T5 also takes log(0) in its position buckets, and does not use the result.
    assert {(incident.cause, incident.op, incident.action) for incident in guarded.incidents} == {
        ("precision", "mm", "pinned")
    }
