"""The ways in which a step reaches its companions, and what a restore does to each kind."""

import copy
import gc
import logging
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel

from amp_recipes import Guard, diagnose, remove_pins
from tests.toys import DEVICE, Apply, mlp, overflowing_mlp, regression, summary

GLOBAL_TEACHER = None


def train(model, loss, batches, *, scale=1024.0, guard=None):
    def forward_backward(x, y):
        with guard.autocast():
            value = loss(x, y)
        guard.scaler.scale(value).backward()

    guard = guard or Guard(model.to(DEVICE), init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, y in batches:
        optimizer.zero_grad()
        guard.run(forward_backward, x.to(DEVICE), y.to(DEVICE))
        guard.scaler.step(optimizer)
        guard.scaler.update()
    return guard


def overflowing_at(index, count):
    batches = regression(count)
    batches[index][0] *= 1e5
    return batches


def normed():
    return mlp(nn.LayerNorm(16))


class Distiller:
    def __init__(self, teacher):
        self.teacher = teacher

    def targets(self, x):
        return self.teacher(x)


def by_global(teacher, monkeypatch):
    monkeypatch.setitem(globals(), "GLOBAL_TEACHER", teacher)
    return lambda x: GLOBAL_TEACHER(x)


def by_item(teacher, _):
    teachers = {"big": [teacher]}
    return lambda x: teachers["big"][0](x)


def by_attribute(teacher, _):
    parts = SimpleNamespace(teacher=teacher)
    return lambda x: parts.teacher(x)


def by_method(teacher, _):
    distiller = Distiller(teacher)
    return lambda x: distiller.targets(x)


def by_partial(teacher, _):
    return partial(lambda frozen, x: frozen(x), teacher)


@pytest.mark.parametrize(
    ("way", "name"),
    [
        (by_global, "GLOBAL_TEACHER"),
        (by_item, "teachers['big'][0]"),
        (by_attribute, "parts.teacher"),
        (by_method, "distiller.teacher"),
        (by_partial, "frozen"),
    ],
)
def test_a_module_is_named_as_the_code_reaches_it(way, name, monkeypatch):
    model = mlp()
    targets = way(overflowing_mlp().to(DEVICE), monkeypatch)
    with train(model, lambda x, _: F.mse_loss(model(x), targets(x).detach()), regression(2)) as guard:
        assert summary(guard) == [(0, "precision", f"{name}.0", "pinned")]


def test_a_companion_named_like_a_child_of_the_model_is_kept_apart():
    model, head = nn.Sequential(), overflowing_mlp().to(DEVICE)
    model.add_module("head", mlp())
    with train(model, lambda x, _: F.mse_loss(model(x), head(x).detach()), regression(2)) as guard:
        assert (guard.fp32_modules, guard.fp32_modules_in(head)) == ({}, {"0": "all"})


def test_an_average_that_is_evaluated_has_its_callers_name_and_the_models_pins():
    model = overflowing_mlp().to(DEVICE)
    ema, averaged, x = copy.deepcopy(model), AveragedModel(model), regression()[0][0].to(DEVICE)
    with Guard(model) as guard, guard.autocast(), torch.no_grad():
        assert guard.evaluate(ema, x).isfinite().all()
        assert (guard.fp32_modules, guard.fp32_modules_in(ema)) == ({}, {"0": "all"})
        expected = guard.evaluate(model, x)
        assert guard.evaluate(averaged, x).equal(expected)
        assert guard.fp32_modules_in(averaged) == {"module.0": "all"}
    assert [incident.module for incident in guard.incidents] == ["ema.0", "0"]


def test_a_companions_pins_stay_on_it_after_the_run():
    model, teacher, x = mlp(), overflowing_mlp().to(DEVICE), regression()[0][0].to(DEVICE)
    train(model, lambda x, _: F.mse_loss(model(x), teacher(x).detach()), regression(2)).close()
    with torch.autocast(DEVICE.type, torch.float16):
        assert teacher(x).isfinite().all() and not remove_pins(teacher)(x).isfinite().all()
    assert type(model[0]) is nn.Linear


def test_an_average_outside_the_model_whose_updates_are_rounded_away_is_named():
    def loss(x, y):
        for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 1e-3)
        return F.mse_loss(model(x.bfloat16()), y.bfloat16())

    model = mlp().to(DEVICE, torch.bfloat16)
    ema = mlp(seed=1).to(DEVICE, torch.bfloat16).requires_grad_(False)
    with train(model, loss, regression(64), guard=Guard(model, dtype=torch.bfloat16)) as guard:
        (incident,) = guard.incidents
    assert incident.cause == "rounding" and incident.module.startswith("ema.")


def test_diagnose_names_a_companion():
    def step():
        with torch.autocast(DEVICE.type, torch.float16):
            return F.mse_loss(model(x), teacher(x).detach())

    model, teacher, x = mlp().to(DEVICE), overflowing_mlp().to(DEVICE), regression()[0][0].to(DEVICE)
    incident = diagnose(model, step)
    assert incident.module == "teacher.0" and 'keep_in_fp32(teacher, ["0"])' in incident.message
    assert type(teacher[0]) is nn.Linear


def test_a_companion_that_is_replaced_between_two_looks_is_followed_and_let_go():
    def loss(x, _):
        return F.mse_loss(model(x), teacher(x).detach())

    def batches():
        nonlocal teacher
        yield from regression(10)
        teacher = mlp(nn.BatchNorm1d(16)).to(DEVICE)
        yield from regression(2, nan_in=[0])

    model, teacher = mlp(), mlp().to(DEVICE)
    first = weakref.ref(teacher)
    with train(model, loss, batches()):
        gc.collect()
        assert first() is None
    assert teacher[1].num_batches_tracked == 1 and teacher[1].running_mean.isfinite().all()


def test_a_model_with_a_guard_of_its_own_is_restored_but_not_pinned_by_another():
    model, critic = overflowing_mlp(), nn.BatchNorm1d(2).to(DEVICE)
    with Guard(critic), train(model, lambda x, y: F.mse_loss(critic(model(x)), y), regression(3)):
        assert critic.num_batches_tracked == 3 and type(critic) is nn.BatchNorm1d


def test_a_librarys_cache_keeps_nothing_of_a_failed_attempt():
    cache = pytest.importorskip("transformers").DynamicCache()

    def remember(x):
        cache.update(x.detach()[None, None], x.detach()[None, None], 0)
        return x

    model = mlp(Apply(remember), nn.LayerNorm(16))
    with train(model, lambda x, y: F.mse_loss(model(x), y), overflowing_at(6, 7)) as guard:
        assert [incident.action for incident in guard.incidents] == ["pinned"]
    assert cache.get_seq_length() == 7 * 8 and cache.layers[0].keys.isfinite().all()


def test_a_librarys_cache_that_the_model_makes_later_is_restored_too():
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.cache = 0, None

        def forward(self, x):
            self.calls += 1
            if self.calls > 9:
                self.cache = make_cache() if self.cache is None else self.cache
                self.cache.update(x.detach()[None, None], x.detach()[None, None], 0)
            return x

    make_cache = pytest.importorskip("transformers").DynamicCache
    model = mlp(Remembers(), nn.LayerNorm(16))
    train(model, lambda x, y: F.mse_loss(model(x), y), overflowing_at(12, 13)).close()
    assert model[1].cache.get_seq_length() == 4 * 8 and model[1].cache.layers[0].keys.isfinite().all()


def test_what_a_step_reaches_is_looked_at_without_running_its_code():
    class Touchy:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError(name)

    def loss(x, y):
        return F.mse_loss(model(x), y) * config.weight * len((touchy, gone, scripted, lazy, mixed))

    config = pytest.importorskip("omegaconf").OmegaConf.create({"weight": 0.2, "more": {"sizes": [1, 2]}})
    touchy, gone, lazy = Touchy(), weakref.proxy(nn.Identity()), nn.LazyLinear(2)
    scripted, mixed = torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), {1: touchy, None: [gone]}
    model = normed()
    with train(model, loss, overflowing_at(5, 6)) as guard:
        assert summary(guard) == [(5, "precision", "0", "pinned")]
    assert "more than once" not in guard.incidents[0].message


def test_arrays_and_a_hidden_state_in_variables_are_as_with_no_replay():
    def run(guarded_batches):
        def loss(x, y):
            nonlocal hidden
            output = model(x)
            hidden = output.detach().float() + (0 if hidden is None else hidden)
            total.data.add_(output.detach().float().sum())
            seen[:] += 1
            return F.mse_loss(output, y)

        model, hidden, total, seen = mlp(), None, torch.zeros((), device=DEVICE), np.zeros(2)
        train(model, loss, guarded_batches).close()
        return hidden.tolist(), total.item(), seen.tolist()

    batches = regression(8, nan_in=[0, 6])
    assert run(batches) == run(batches[1:6] + batches[7:])


def test_an_iterator_that_the_step_starts_again_loses_no_item():
    def loss(x, y):
        nonlocal stream
        try:
            item = next(stream)
        except StopIteration:
            stream = iter(range(3))
            item = next(stream)
        items.append(float(item))
        return F.mse_loss(model(x), y)

    model, stream, items = normed(), iter(range(3)), []
    train(model, loss, overflowing_at(3, 7)).close()
    assert items == [0, 1, 2, 0, 1, 2, 0] and type(stream) is type(iter(range(3)))


def test_a_step_may_ask_for_the_length_and_the_truth_of_an_iterator():
    def loss(x, y):
        seen.append((len(stream), bool(numbers), next(numbers)))
        return F.mse_loss(model(x), y)

    model, stream, numbers, seen = mlp(), iter(torch.utils.data.DataLoader(range(7))), iter(range(7)), []
    train(model, loss, regression(2)).close()
    assert seen == [(7, True, 0), (7, True, 1)]


def test_an_iterator_that_the_step_puts_inside_another_keeps_no_item_alive():
    def loss(x, y):
        nonlocal stream
        stream = stream or (item for item in source)
        drawn.append(weakref.ref(next(stream)))
        return F.mse_loss(model(x), y)

    model, source, stream, drawn = mlp(), map(torch.ones, range(9)), None, []
    with train(model, loss, regression(4)):
        gc.collect()
        assert [item() for item in drawn[:3]] == [None] * 3


def test_an_iterator_that_is_an_argument_or_in_one_gives_a_replay_the_same_items():
    def run(as_given):
        def forward_backward(parts, batch, *, scales):
            for (x, y), scale, weight in zip(parts, scales, batch["weights"][0], strict=True):
                with guard.autocast():
                    loss = scale * weight * F.mse_loss(model(x.to(DEVICE)), y.to(DEVICE))
                guard.scaler.scale(loss).backward()

        with Guard(model := normed().to(DEVICE), init_scale=1024) as guard:
            batch = {"weights": [as_given([0.25, 1.0, 0.5])]}
            guard.run(forward_backward, as_given(overflowing_at(1, 3)), batch, scales=as_given([1.0, 0.5, 0.25]))
        return summary(guard), model[0].weight.grad

    (incidents, gradient), (expected_incidents, expected) = run(iter), run(list)
    assert incidents == expected_incidents != [] and torch.equal(gradient, expected)


def test_a_batch_may_hold_an_array_with_a_reversed_axis_of_one():
    with Guard(model := mlp().to(DEVICE), dtype=torch.bfloat16) as guard:
        guard.run(lambda x, _: model(x).sum().backward(), torch.ones(4, device=DEVICE), np.ones((3, 1))[:, ::-1])
    assert guard.incidents == [] and model[0].weight.grad is not None


def test_after_a_skipped_batch_an_iterator_of_the_users_own_goes_on():
    class Stream:
        def __init__(self, items):
            self.items, self.position = items, 0

        def __iter__(self):
            return self

        def __next__(self):
            self.position += 1
            return self.items[self.position - 1][0].to(DEVICE)

    model, stream = mlp(), Stream(regression(nan_in=[2]))
    with train(model, lambda _, y: F.mse_loss(model(next(stream)), y), regression()) as guard:
        assert (guard.status.skipped_batches, stream.position) == (1, 6)


def test_a_count_in_a_variable_tells_every_run_and_the_incident_says_so():
    def loss(x, y):
        nonlocal runs
        runs += 1
        return F.mse_loss(model(x), y) * (torch.nan if runs == 3 else 1)  # a simulated one-off fault

    model, runs = mlp(), 0
    with train(model, loss, regression(4)) as guard:
        (incident,) = guard.incidents
    assert incident.cause == "transient" and "what it does to runs." in incident.message and runs > 4


def test_a_first_change_between_two_looks_is_named():
    def loss(x, y):
        if x.abs().max() > 100:
            wild.append(x)
        return F.mse_loss(model(x), y)

    model, wild = normed(), []
    with train(model, loss, overflowing_at(6, 7)) as guard:
        assert "what it does to wild." in guard.incidents[0].message


def test_a_step_that_asks_whether_it_replays_keeps_what_its_first_attempt_did(caplog):
    def loss(x, y):
        value = F.mse_loss(model(x), y)
        if not guard.replaying:
            losses.append(value.item())
        return value

    model, losses = overflowing_mlp().to(DEVICE), []
    with caplog.at_level(logging.WARNING, "amp_recipes"), Guard(model, init_scale=2.0**21) as guard:
        train(model, loss, regression(), guard=guard)
    assert (len(losses), guard.status.skipped_batches) == (6, 0) and "more than once" not in caplog.text


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand((), dtype=torch.float64).item()])
@pytest.mark.parametrize("in_pool", [False, True])
def test_another_threads_draws_are_not_repeated(draw, in_pool):
    def sample():
        while asked.acquire() and not done:
            drawn.append(draw())
            answered.release()

    def while_the_step_runs(*_):
        if in_pool:
            drawn.append(pool.submit(draw).result().hex())  # as text, or a restore would take it back
        else:
            asked.release()
            answered.acquire()

    drawn, done, asked, answered = [], False, threading.Semaphore(0), threading.Semaphore(0)
    model = overflowing_mlp()
    model.register_forward_pre_hook(while_the_step_runs)
    thread = threading.Thread(target=(lambda: None) if in_pool else sample)
    thread.start()
    try:
        with ThreadPoolExecutor(1) as pool:
            train(model, lambda x, y: F.mse_loss(model(x), y), regression(3), scale=2.0**21).close()
    finally:
        done = True
        asked.release()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 3


def test_a_step_in_an_installed_package_has_companions_too():
    source = "def step(x):\n    with torch.autocast(x.device.type, torch.float16):\n        return frozen(x)"
    names = {"__name__": "installed.steps", "torch": torch, "frozen": overflowing_mlp().to(DEVICE)}
    exec(compile(source, "/venv/site-packages/installed/steps.py", "exec"), names)
    with Guard(mlp().to(DEVICE)) as guard:
        guard.evaluate(names["step"], regression()[0][0].to(DEVICE))
    assert summary(guard) == [(0, "precision", "frozen.0", "pinned")]
