import random
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.snapshot.companions import Entry
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.snapshot.snapshot import Snapshot


def snapshot_of(model, batch=None):
    return Snapshot(ModelState(ModuleTree(model), torch.device("cpu")), Entry(inputs={"batch": batch}), training=True)


class Custom(nn.Module):
    pass


@dataclass(slots=True)
class Slotted:
    value: object


class Tally:
    def __init__(self):
        self.count = 0


def test_a_modules_own_state_comes_back_in_the_same_objects():
    model = Custom()
    model.inner = Custom()
    model.inner.calls, model.tally, model.recent = 0, Tally(), deque([1], maxlen=2)
    model.by_name, model.long = defaultdict(list, a=[1]), list(range(10_000))
    model.register_buffer("mean", torch.zeros(2))
    mean, by_name, snapshot = model.mean, model.by_name, snapshot_of(model)
    for _ in range(2):
        model.inner.calls += 1
        model.tally.count += 1
        model.recent.extend([2, 3])
        model.by_name["a"].append(2)
        model.by_name["b"].append(2)
        model.long.append(0)
        model.mean = model.mean.add_(1) + 1
        model.new = True
        snapshot.restore()
        assert (model.inner.calls, model.tally.count, list(model.recent), len(model.long)) == (0, 0, [1], 10_000)
        assert model.by_name is by_name and by_name == {"a": [1]}
        assert model.mean is mean and mean.tolist() == [0, 0]
        assert not hasattr(model, "new")


def test_a_batch_comes_back_whatever_the_step_did_to_it():
    x, array, expanded = torch.ones(3), np.ones(2), torch.tensor([torch.nan]).expand(4)
    batch = {"x": x, "more": Slotted([array, expanded])}
    snapshot = snapshot_of(Custom(), batch)
    batch.pop("x").mul_(2).unsqueeze_(0).requires_grad_()
    array += 1
    batch["more"].value = None
    snapshot.restore()
    assert batch["x"] is x and x.tolist() == [1, 1, 1] and not x.requires_grad
    assert batch["more"].value[0].tolist() == [1, 1]


@pytest.mark.parametrize("write", [lambda t: t.data.add_(1), lambda t: setattr(t, "data", t.data + 1)])
def test_weights_and_large_buffers_are_copied_once_they_are_seen_to_change(write):
    model = Custom()
    model.teacher, model.constant = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    model.register_buffer("queue", torch.zeros(2**19))
    state = ModelState(ModuleTree(model), torch.device("cpu"))
    first = Snapshot(state, Entry(), training=True)
    with first.attempt():
        write(model.teacher), write(model.queue)
    first.restore()
    second = Snapshot(state, Entry(), training=True)
    write(model.teacher), write(model.queue)
    second.restore()
    assert model.teacher.sum() == model.queue.sum() == 0
    assert second.memento.value_of(model.constant) is None


@pytest.mark.parametrize("normals_before", [0, 1, 2])
def test_every_generator_draws_the_same_again(normals_before):
    model = Custom()
    model.generators = (torch.Generator(), np.random.default_rng(0), random.Random(0))

    def draw():
        own = (
            torch.rand((), generator=model.generators[0]),
            model.generators[1].random(),
            model.generators[2].random(),
        )
        return torch.rand(()), random.random(), np.random.randn(), own

    np.random.seed(0)
    for _ in range(normals_before):  # NumPy keeps every second normal number aside
        np.random.randn()
        snapshot_of(model)
    snapshot = snapshot_of(model)
    first = draw()
    snapshot.restore()
    assert draw() == first
