"""What the user's module hooks have collected is taken back with a failed attempt."""

from functools import partial

import pytest

from tests.loop.loops import batches, guarded, overflowing_mlp, train


class Collector:
    def __init__(self, outputs):
        self.outputs = outputs

    def __call__(self, module, inputs, output):
        self.outputs.append(output.detach())


def collect(outputs, module, inputs, output):
    outputs.append(output.detach())


@pytest.mark.parametrize(
    "hook_for",
    [
        lambda outputs: lambda module, inputs, output: outputs.append(output.detach()),
        lambda outputs: partial(collect, outputs),
        Collector,
        lambda outputs: Collector(outputs).__call__,
    ],
    ids=["closure", "partial", "object", "method"],
)
def test_a_hook_keeps_one_finite_output_of_each_batch(hook_for):
    model, outputs = overflowing_mlp(), []
    model[-1].register_forward_hook(hook_for(outputs))
    with guarded(model) as guard:
        train(guard, model, batches(4, nan_in=[3]))
    assert [incident.action for incident in guard.incidents] == ["pinned", "skipped"]
    assert len(outputs) == 3 and all(output.isfinite().all() for output in outputs)


def test_a_hooks_count_of_calls_tells_what_has_really_run():
    model, calls = overflowing_mlp(), []
    model[-1].register_forward_hook(lambda *_: calls.append(True))
    with guarded(model) as guard:
        train(guard, model, batches(1))
    assert len(calls) > 2
