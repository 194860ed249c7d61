"""Most tests compile with a backend that only counts, or with aot_eager; one uses Inductor."""

from functools import partial

import pytest
import torch

from amp_recipes import AmpGuard, keep_in_fp32
from tests.integrations.lightning.models import (
    PIN,
    Net,
    TwoOptimizers,
    assert_same,
    each_guard,
    fit,
    loader,
    make_batches,
    make_trainer,
    story,
)

pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.cpu_only("the simulated device has no compiler")]


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class CountingBackend:
    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.calls += 1
            return graph(*args)

        return run


def whole(model, **options):
    return torch.compile(model, **options)


def part(model, **options):
    model.wide = torch.compile(model.wide, **options)
    return model


def in_place(model, **options):
    model.wide.compile(**options)
    return model


def method(model, **options):
    model.features = torch.compile(model.features, **options)
    return model


each_way = pytest.mark.parametrize("compiled", [whole, part, in_place, method])


@each_way
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true"])
def test_the_guard_adds_no_graph_break_and_no_compilation_to_healthy_steps(compiled, precision):
    counts = []
    for callbacks in ([], [AmpGuard()]):
        torch.compiler.reset()
        model = compiled(Net(), backend=(backend := CountingBackend()))
        fit(model, make_batches(), *callbacks, validation=make_batches(), precision=precision)
        counts.append((backend.graphs, backend.calls))
    assert counts[0] == counts[1]
    assert counts[0][1] >= 10


@each_guard
def test_each_callback_skips_and_retries_in_a_compiled_model_as_if_nothing_had_happened(make_guard):
    model = partial(Net, dropout=0.2, norm=torch.nn.BatchNorm1d)
    state = fit(whole(model(), backend="aot_eager"), make_batches({2: "nan"}), guard := make_guard())
    assert story(guard) == [(2, "data", "skipped")]
    assert_same(state, fit(whole(model(), backend="aot_eager"), make_batches(without=[2])))


@each_way
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_pin_takes_effect_and_the_code_stays_compiled(compiled, precision):
    batches = make_batches({1: "overflow", 3: "overflow"})
    model = compiled(Net(), backend=(backend := CountingBackend()), fullgraph=True)
    calls = []
    model.on_train_batch_end = lambda *_: calls.append(backend.calls)
    state = fit(model, batches, guard := AmpGuard(init_scale=1024), precision=precision)
    assert [(i.step, i.module, i.action) for i in guard.incidents] == [(1, "wide", "pinned")]
    assert guard.fp32_modules == PIN
    assert calls[-1] == calls[-2] + 1
    torch.testing.assert_close(state, fit(Net(), batches, precision="32-true"), rtol=0, atol=1e-3, check_dtype=False)


@each_way
def test_an_overflow_in_compiled_evaluation_is_cured(compiled):
    batches = loader(make_batches({1: "overflow"}, count=3))
    predicted = make_trainer(guard := AmpGuard()).predict(compiled(Net(), backend="aot_eager"), batches)
    assert guard.fp32_modules == PIN
    assert_same(predicted[1:], make_trainer().predict(keep_in_fp32(Net(), PIN), batches)[1:])


@pytest.mark.slow
def test_a_compiled_manual_step_steps_no_optimizer_for_a_bad_batch():
    state = fit(whole(TwoOptimizers(), backend="eager"), make_batches({2: "nan"}), guard := AmpGuard())
    assert story(guard) == [(4, "data", "skipped")]
    assert_same(state, fit(whole(TwoOptimizers(), backend="eager"), make_batches(without=[2])))


@pytest.mark.slow
def test_a_pin_takes_effect_under_inductor():
    batches = make_batches({1: "overflow", 3: "overflow"})
    state = fit(part(Net()), batches, guard := AmpGuard())
    assert story(guard) == [(1, "precision", "pinned")]
    torch.testing.assert_close(state, fit(Net(), batches, precision="32-true"), rtol=0, atol=1e-3)
