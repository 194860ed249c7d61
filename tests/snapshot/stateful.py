"""State of many kinds and sizes that a step writes to, for the tests of rollback."""

import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

LARGE = 40_000  # elements, or items: more than is copied without asking


class Tally:
    def __init__(self, size):
        self.count, self.table = 0, torch.zeros(size)


def _buffer(module, name, size, device):
    module.register_buffer(name, torch.zeros(size))


def _set(make):
    return lambda module, name, size, device: setattr(module, name, make(size, device))


def _replace(module, name, value, index):
    setattr(module, name, getattr(module, name) + value)


def _tally(module, name, value, index):
    tally = getattr(module, name)
    tally.count += 1
    tally.table[index] += value.cpu()


def _item(convert):
    def write(module, name, value, index):
        held = getattr(module, name)
        held[index % len(held)] = convert(value)

    return write


def _with(action):
    return lambda module, name, value, index: action(getattr(module, name), value, index)


@dataclass
class Kind:
    """`counted`: torch counts the write, so that even the first one can be undone at any size."""

    make: object
    write: object
    counted: bool = False


KINDS = {
    "buffer": Kind(_buffer, _item(lambda value: value), counted=True),
    "buffer through data": Kind(_buffer, _with(lambda t, value, _: t.data.add_(value))),
    "replaced buffer": Kind(_buffer, _replace, counted=True),
    "frozen weight": Kind(
        _set(lambda size, _: nn.Parameter(torch.zeros(size), requires_grad=False)),
        _with(lambda t, value, _: t.lerp_(value, 0.1)),
        counted=True,
    ),
    "list of tensors": Kind(
        _set(lambda size, device: [torch.zeros(4, device=device) for _ in range(min(size, 200))]),
        _with(lambda items, value, index: items[-1 - index % 3].add_(value)),
        counted=True,
    ),
    "dict of lists": Kind(
        _set(lambda size, _: {label: [] for label in range(min(size, 1100))}),
        _with(lambda lists, value, index: lists[index % 5].append(value)),
    ),
    "history": Kind(_set(lambda size, _: [0.5] * size), _with(lambda h, v, _: h.append(float(v))), counted=True),
    "table": Kind(_set(lambda size, _: dict.fromkeys(range(size), 0.5)), _item(float)),
    "queue": Kind(_set(lambda size, _: deque([0.5] * size, size)), _with(lambda q, v, _: q.append(float(v)))),
    "array": Kind(_set(lambda size, _: np.zeros(size)), _item(float)),
    "object": Kind(_set(lambda size, _: Tally(size)), _tally, counted=True),
    "unregistered module": Kind(
        _set(lambda size, device: [nn.BatchNorm1d(2).to(device)]),
        _with(lambda held, value, _: held[0](torch.stack([value, 2 * value]).expand(2, 2))),
        counted=True,
    ),
}


class Stateful(nn.Module):
    """Passes its input on, and writes its mean to each piece of state at the batches in that piece's schedule."""

    def __init__(self, pieces, device):
        super().__init__()
        self.names = [f"state_{number}" for number in range(len(pieces))]
        for name, (kind, size, _) in zip(self.names, pieces, strict=True):
            KINDS[kind].make(self, name, size, device)
        self.pieces = lambda: pieces

    def forward(self, x, index):
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            for name, (kind, _, schedule) in zip(self.names, self.pieces(), strict=True):
                if index in schedule:
                    KINDS[kind].write(self, name, x.float().mean(), index)
        return x

    def state(self):
        return {name: _plain(getattr(self, name)) for name in self.names}


def _plain(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, nn.Module | Tally):
        return _plain(value.state_dict() if isinstance(value, nn.Module) else vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | deque) else value


def random_pieces(seed, count, bad):
    """Pieces that batch ``bad`` writes to. For a large one whose writes are not counted, that is not the first time."""
    draw, pieces = random.Random(seed), []
    for kind in draw.sample(sorted(KINDS), 5):
        size = draw.choice([17, 65, 3000, LARGE])
        exact_at_once = KINDS[kind].counted or (size < 100 and kind != "dict of lists")
        first = draw.randint(0, bad if exact_at_once else 1)
        pieces.append((kind, size, {*range(first, count, draw.randint(1, 3)), bad}))
    return pieces
