"""Work that is done on many tensors at once gives what it would give one tensor at a time."""

import copy

import pytest
import torch
from torch import nn

from amp_recipes import Guard
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.masters.masters import Masters
from amp_recipes.snapshot.gradients import Gradients
from amp_recipes.tracing import output_peaks
from tests import simulated
from tests.toys import DEVICE, Apply


def odd_weights():
    torch.manual_seed(0)
    shapes = [(), (3,), (0,), (64, 8), (5, 7), (200, 200)]
    values = [*map(torch.randn, shapes), torch.randn(4, 6).t(), torch.tensor([-torch.inf, 1.0001, 1e5, 1e-9])]
    values.append(torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last))
    return nn.ParameterList(values).to(DEVICE)


def assert_equal(first, second):
    torch.testing.assert_close(list(first), list(second), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("keep_dtype", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masters_equal_a_reference_whatever_is_written_and_whichever_weights_have_gradients(dtype, keep_dtype):
    model, masters, generator = odd_weights(), Masters(), torch.Generator().manual_seed(0)
    exact, strides = [w.detach().clone() for w in model], [w.stride() for w in model]
    with masters.narrowing(model):
        model.to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0**-12)
    for step in range(12):
        chosen = (torch.rand(len(model), 2, generator=generator) < torch.tensor([0.7, 0.3])).tolist()
        for index, (weight, (trains, written)) in enumerate(zip(model, chosen, strict=True)):
            weight.grad = torch.randn(weight.shape, generator=generator).to(weight) if trains else None
            if written and weight.numel():
                first, value = (0,) * weight.dim(), torch.nan if step == 4 else 7.0 + step
                weight.data[first] = exact[index][first] = value
            if trains:
                exact[index] -= 2.0**-12 * weight.grad.float()
        gradients = [weight.grad for weight in model]
        with masters.updating(optimizer, ModuleTree(model), keep_dtype=keep_dtype):
            optimizer.step()
        assert_equal(map(masters.value, model), exact)
        assert_equal(model, (value.to(dtype) for value in exact))
        assert_equal((weight.grad for weight in model), gradients)
    assert [w.stride() for w in model if w.numel()] == [s for w, s in zip(model, strides, strict=True) if w.numel()]
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in model)


def test_an_update_leaves_alone_the_tensor_that_was_offered_as_a_master():
    model, masters = nn.Linear(4, 4, bias=False).to(DEVICE).half(), Masters()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(2):
        masters.offer(model.weight, offered := model.weight.detach().float())
        before, model.weight.grad = offered.clone(), torch.ones_like(model.weight)
        with masters.updating(optimizer, ModuleTree(model), keep_dtype=False):
            optimizer.step()
        assert_equal([offered, masters.value(model.weight)], [before, before - 1])


@pytest.mark.parametrize("factor", [1.0, 48.0])
def test_accumulated_gradients_equal_a_reference_and_can_be_restored(factor):
    weights = list(odd_weights().half())
    weights[1].data = weights[1].data.float()
    gradients, sums = Gradients(weights, in_fp32=True), None
    for _ in range(3):
        gradients.mark()
        gradients.before_backward(factor=factor)
        new = [torch.randn(weight.shape).to(weight) for weight in weights]
        torch.autograd.backward(weights, copy.deepcopy(new))
        gradients.after_backward(widen=False)
        marked, sums = sums, new if sums is None else [s.float() * factor + n for s, n in zip(sums, new, strict=True)]
        assert_equal(gradients.present(), sums)
    gradients.restore()
    assert_equal(gradients.present(), marked)


@pytest.mark.simulated
def test_an_update_with_masters_takes_little_memory_in_passing():
    model, masters = nn.ParameterList(torch.ones(64, 256).unbind()).to(DEVICE).half(), Masters()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    live = []
    for step in range(4):
        for weight in model[: 64 - step % 2]:
            weight.grad = torch.ones_like(weight)
        with simulated.counting() as usage, masters.updating(optimizer, ModuleTree(model), keep_dtype=False):
            optimizer.step()
        live.append(simulated.live_bytes())
    assert usage.peak_bytes <= 1.4 * 64 * 256
    assert len(set(live)) == 1


class Hiding(nn.Module):
    """Its first layer overflows on a large input, and ``hide`` then makes the result finite."""

    def __init__(self, hide):
        super().__init__()
        self.first, self.hide, self.last = nn.Linear(4, 4), hide, nn.Linear(4, 4)
        nn.init.constant_(self.first.weight, 100.0)

    def forward(self, x):
        return self.last(self.hide(self.first(x)).clamp(-1, 1)).argmax(-1)


HIDING = {
    "a copy": torch.sigmoid,
    "in place": torch.sigmoid_,
    "an in-place layer": nn.ReLU6(inplace=True),
    "through a view": lambda x: x.view(-1).clamp_(max=1).view_as(x),
    "only when needed": lambda x: x if x.isfinite().all() else x.nan_to_num_(),
    "after an in-place layer that hides nothing": nn.Sequential(nn.ReLU(inplace=True), Apply(torch.tanh_)),
}


def evaluate(model, sizes, mode=torch.inference_mode):
    with Guard(model.to(DEVICE)) as guard:

        def predict(x):
            with mode(), guard.autocast():
                return model(x)

        for size in sizes:
            guard.evaluate(predict, torch.full((2, 4), size, device=DEVICE))
    return guard


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("how", HIDING)
def test_an_overflow_in_a_later_evaluation_batch_is_seen_however_it_is_hidden(how, mode):
    hide = HIDING[how]
    model, calls = Hiding(hide), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    evaluate(model, [0.01, 0.01], mode)
    assert len(calls) == 2
    evaluate(model, [0.01, 0.01, 1000.0], mode)
    assert len(calls) > 2 + 3  # it was replayed


def test_an_infinite_mask_that_is_added_in_place_raises_no_alarm():
    model, calls = Hiding(lambda x: x.add_(torch.inf)), []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    assert not evaluate(model, [0.01] * 3).incidents
    assert len(calls) == 3


@pytest.mark.simulated
def test_the_outputs_that_wait_for_their_check_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(output_peaks, "HELD_BYTES", 4 * 4096)
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(30)), nn.Linear(4, 1)).to(DEVICE), torch.ones(256, 4).to(DEVICE)
    with Guard(model, dtype=torch.float32) as guard, torch.no_grad():
        guard.evaluate(model, x)
        with simulated.counting() as usage:
            guard.evaluate(model, x)
    assert 4 * x.nbytes <= usage.peak_bytes <= 8 * x.nbytes
