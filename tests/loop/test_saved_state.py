"""Saving and loading a plain loop's guard."""

import io
import itertools

import pytest
import torch

from amp_recipes import NumericsError, remove_pins
from tests.loop.loops import BF16, FP16, FP32, adam, batches, guarded, mlp, no_false_alarm, overflowing_mlp, train
from tests.toys import DEVICE, assert_same_state, summary, timeless

pytestmark = no_false_alarm


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)


class Run:
    def __init__(self, weights=FP16, dtype=FP16, **options):
        self.model, self._weights = overflowing_mlp().to(weights), weights
        self.optimizer = adam(self.model)
        self.guard = guarded(self.model, dtype, **options)
        self.scaler = self.guard.scaler

    def train(self, first, last):
        train(self.guard, self.model, batches(6, nan_in=[1], dtype=self._weights)[first:last], self.optimizer)
        return self

    def save(self):
        parts = ("model", "optimizer", "guard", "scaler")
        return through_a_file({part: getattr(self, part).state_dict() for part in parts})

    def load(self, state, order=("model", "optimizer", "guard")):
        for part in order:
            getattr(self, part).load_state_dict(through_a_file(state[part]))  # an optimizer keeps the tensors
        return self


def assert_same_run(first, second):
    first, second = first.save(), second.save()
    for state in (first, second):
        state["tensors"] = [state["model"], state["optimizer"]["state"], state["guard"].pop("masters")]
        state["tensors"] += [state["guard"].pop("optimizer_state"), state["guard"].pop("remainders")]
    torch.testing.assert_close(first["tensors"], second["tensors"], rtol=0, atol=0)
    assert timeless(first["guard"]) == timeless(second["guard"])


@pytest.mark.parametrize(("weights", "dtype"), [(FP32, FP16), (FP16, FP16), (BF16, BF16)])
@pytest.mark.parametrize("holder", ["guard", "scaler"])
def test_the_states_can_be_loaded_in_any_order(holder, weights, dtype):
    unbroken, state = Run(weights, dtype).train(0, 6), Run(weights, dtype).train(0, 3).save()
    for order in itertools.permutations(["model", "optimizer", holder]):
        assert_same_run(Run(weights, dtype).load(state, order).train(3, 6), unbroken)


def test_a_state_that_is_saved_again_before_any_step_loses_nothing():
    state = Run().load(Run().train(0, 3).save()).save()
    assert_same_run(Run().load(state).train(3, 6), Run().train(0, 6))


def test_a_state_that_is_saved_after_close_loses_nothing():
    first = Run().train(0, 3)
    first.guard.close()
    assert_same_run(Run().load(first.save()).train(3, 6), Run().train(0, 6))


@pytest.mark.parametrize("order", [("model", "optimizer", "guard"), ("guard", "optimizer", "model")])
def test_a_running_loop_can_go_back_to_an_earlier_state(order):
    run = Run().train(0, 3)
    state = run.save()
    assert_same_run(run.train(3, 6).load(state, order).train(3, 6), Run().train(0, 6))


def test_a_ruined_run_saves_nothing_until_it_has_gone_back():
    run = Run().train(0, 3)
    state = run.save()
    run.optimizer.param_groups[0]["lr"] = torch.inf
    run.train(3, 4)
    for holder in (run.guard, run.scaler):
        with pytest.raises(NumericsError, match="the optimizer wrote"):
            holder.state_dict()
    assert_same_run(run.load(state).train(3, 6), Run().train(0, 6))


def test_an_optimizer_that_is_loaded_without_the_guards_state_warns():
    run = Run().load(Run().train(0, 3).save(), ["model", "optimizer"])
    with pytest.warns(UserWarning, match="state was loaded in half precision"):
        run.train(3, 4)


def test_weights_that_are_loaded_later_win_over_the_masters():
    run = Run().load(Run().train(0, 3).save(), ["guard"])
    run.model.load_state_dict((other := overflowing_mlp().half()).state_dict())
    run.guard.close()
    assert_same_state(remove_pins(run.model), other)


def test_torchs_scaler_and_the_guards_read_each_others_state():
    ordinary = torch.amp.GradScaler(DEVICE.type, 64.0, growth_interval=7)
    run = Run(FP32)
    run.scaler.load_state_dict(ordinary.state_dict())
    other = torch.amp.GradScaler(DEVICE.type)
    other.load_state_dict(run.train(0, 3).save()["scaler"])
    assert other.state_dict() == {**ordinary.state_dict(), "_growth_tracker": 2}


def test_the_empty_state_of_a_disabled_scaler_changes_nothing():
    run = Run(FP32)
    run.scaler.load_state_dict(torch.amp.GradScaler(DEVICE.type, enabled=False).state_dict())
    assert run.scaler.get_scale() == 1024


def test_a_scale_that_is_edited_in_the_scalers_state_is_taken():
    state = Run().train(0, 3).save()
    state["scaler"]["scale"] = 32.0
    run = Run().load(state, ["scaler"])
    assert (run.scaler.get_scale(), run.guard.fp32_modules) == (32, {"0": "all"})


@pytest.mark.parametrize(("saved", "loaded"), [(FP16, BF16), (BF16, FP16)])
def test_a_run_can_resume_in_another_dtype(saved, loaded):
    run = Run(FP32, loaded).load(Run(FP32, saved).train(0, 3).save(), ["model", "optimizer", "scaler"]).train(3, 6)
    assert (1, "data", "0", "skipped") in summary(run.guard)
    assert run.scaler.get_scale() == (1024 if loaded == FP16 else 1)


def test_the_state_of_another_model_warns_of_the_pins_that_do_not_fit():
    guard = guarded(torch.nn.ModuleDict({"net": mlp().half()}))
    with pytest.warns(UserWarning, match="pins of '0' are ignored"):
        guard.load_state_dict(Run().train(0, 3).save()["guard"])


@pytest.mark.parametrize(
    ("holder", "damage", "message"),
    [
        ("guard", lambda state: None, "it must be a valid dictionary"),
        ("guard", lambda state: {}, "format_version is missing"),
        ("guard", lambda state: {**state, "format_version": 99}, "Upgrade amp-recipes"),
        ("guard", lambda state: {**state, "step": -1}, "step must be greater than or equal to 0; got -1"),
        ("guard", lambda state: {**state, "masters": {"0.weight": [1.0]}}, r"masters\['0.weight'\] must be .* Tensor"),
        ("guard", lambda state: {**state, "optimizer_state": 1}, "optimizer_state must be a valid dictionary"),
        ("scaler", lambda state: None, "it must be a valid dictionary"),
        ("scaler", lambda state: {"scale": 2.0}, "growth_factor is missing"),
        ("scaler", lambda state: {**state, "scale": float("nan")}, "scale must be a finite number"),
        ("scaler", lambda state: {**state, "amp_recipes": {}}, "format_version is missing"),
    ],
)
def test_a_damaged_state_is_refused_by_its_field_and_changes_nothing(holder, damage, message):
    run, state = Run(), Run().train(0, 3).save()
    with pytest.raises(ValueError, match=message):
        getattr(run, holder).load_state_dict(damage(state[holder]))
    assert_same_run(run, Run())
