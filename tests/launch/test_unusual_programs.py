"""What a program can do without the launcher, it can do with it."""

import copy
import gc
import weakref
from contextlib import suppress
from types import GeneratorType

import pytest
import torch
from torch import nn

from tests.toys import DEVICE

KIND = torch.device(DEVICE).type


def loud(*middle):
    """It overflows fp16 on inputs of some thousands."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), *(middle or [nn.LayerNorm(8)]), nn.Linear(8, 64))
    model[1].weight.data *= 300
    return model.to(DEVICE)


def inputs(size=1.0):
    return (size * torch.randn(4, 8, generator=torch.Generator().manual_seed(1))).to(DEVICE)


def actions(incidents):
    return [incident.action for incident in incidents]


def test_a_layer_that_keeps_its_input_and_ends_the_pass_keeps_each_input_once(launched):
    class Catcher(nn.Module):
        def forward(self, x):
            caught.append(x)
            raise ValueError

    def program():
        model = loud(Catcher()).half()
        for _ in range(3):
            with suppress(ValueError), torch.no_grad():
                model(inputs().half())

    caught = []
    assert launched(program)[1] == [] and len(caught) == 3


@pytest.mark.parametrize("error", [AssertionError(), ValueError("The loss is NaN.")], ids=["assert", "raise"])
def test_a_models_own_check_for_nan_is_still_cured(launched, error):
    class Check(nn.Module):
        def forward(self, x):
            losses = {"first": x * 1e3}
            if not losses["first"].isfinite().all():
                raise copy.copy(error)
            return losses["first"] / 1e6

    output, incidents = launched(lambda: loud(Check()).half()(inputs().half()))
    assert output.isfinite().all() and set(actions(incidents)) == {"pinned"}


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_model_that_writes_to_anothers_output_passes_the_right_gradient_back(launched, in_a_list):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = loud()

        def forward(self, features):
            return self.layers((features[0] if in_a_list else features).mul_(2).relu_())

    def gradient(in_half):
        decoder = Decoder()
        encoder = nn.Linear(8, 8).to(DEVICE)
        features = encoder(inputs(3000))
        with torch.autocast(KIND, torch.float16, enabled=in_half):
            output = decoder([features] if in_a_list else features)
        output.float().square().sum().backward()
        return encoder.weight.grad

    cured, incidents = launched(lambda: gradient(True))
    assert actions(incidents) == ["pinned"]
    assert (cured - gradient(False)).norm() < 0.02 * cured.norm()


def test_a_pin_leaves_the_graph_of_an_earlier_call_usable(launched):
    def program():
        model = loud(nn.BatchNorm1d(8), nn.LayerNorm(8)).half()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        critic = nn.Linear(1, 1).to(DEVICE)
        for size in (0.01, 3000, 3000):
            optimizer.zero_grad()
            first = model(inputs(0.01).half()).float().mean()
            critic(first.detach()[None]).backward()
            second = model(inputs(size).half()).float().mean()
            (first - second).backward()
            optimizer.step()
        return second, model[2].running_var

    (last, variance), incidents = launched(program)
    assert 65504 < variance.max() < torch.inf
    assert last.isfinite() and set(actions(incidents)) == {"pinned"}


def test_a_call_may_let_go_of_an_input_and_leaves_its_cured_writes_in_the_others(launched):
    class Adds(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = loud()[:3]

        def forward(self, hidden, state):
            hidden += self.layers(state["memory"])
            state["memory"] = None
            return hidden

    def program():
        model = Adds()
        for size in (1, 3000):
            hidden = inputs().requires_grad_() + 0
            state = {"memory": inputs(size).requires_grad_() + 0}
            with torch.autocast(KIND, torch.float16):
                output = model(hidden, state)
            assert state == {"memory": None} and torch.equal(hidden, output)

    assert actions(launched(program)[1]) == ["pinned"]


def test_a_model_gets_the_very_generator_that_it_is_given(launched):
    class Streams(nn.Linear):
        def forward(self, frames):
            return type(frames)

    assert launched(lambda: Streams(1, 1)(frame for frame in ()))[0] is GeneratorType


class Wrapper(torch.optim.Optimizer):
    def __init__(self, weights):
        self.inner = torch.optim.AdamW(weights)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, Wrapper])
def test_a_loop_may_read_the_gradients_of_an_update_that_was_left_out(launched, kind):
    def program():
        model = loud()
        optimizer = kind(model.parameters())
        model(inputs(torch.nan)).mean().backward()
        optimizer.step()
        return model

    model, _ = launched(program)
    assert all(map(torch.equal, model.parameters(), loud().parameters()))
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.cpu_only("TorchScript does not know the simulated device")
def test_a_pinned_model_can_be_scripted_and_keeps_its_pin(launched):
    def program():
        model = loud().half()
        model(inputs(3000).half())
        return model, torch.jit.script(model)

    (model, scripted), _ = launched(program)
    assert torch.equal(scripted(inputs().half()), loud().half()(inputs().half()))
    assert "pinned" in repr(model) and model[1].weight.dtype == torch.float32


def test_a_pins_output_can_be_written_into_a_half_precision_table(launched):
    def program():
        model = loud()[:3].half()
        output = model(inputs(3000).half()).detach()
        rows = torch.arange(4, device=DEVICE)
        tables = torch.zeros(3, 4, 8, dtype=torch.float16, device=DEVICE)
        tables[0][rows] = output
        tables[1] = tables[1].index_add(0, rows, output)
        tables[2].index_copy_(0, rows, output)
        return output, tables

    (output, tables), _ = launched(program)
    assert output.dtype == torch.float32 and torch.equal(tables, output.half().expand(3, 4, 8))


def test_a_large_model_that_was_dropped_is_freed_when_the_program_empties_the_cache(launched):
    def program():
        model = nn.Embedding(2**19, 8).to(DEVICE)
        model(torch.zeros(1, dtype=torch.long, device=DEVICE))
        weight = weakref.ref(model.weight)
        torch.cuda.empty_cache()
        del model
        torch.cuda.empty_cache()
        return weight()

    gc.disable()
    try:
        assert launched(program)[0] is None
    finally:
        gc.enable()
