"""The global random generators of torch, Python and NumPy."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

_TWISTER_BYTES = 4 * 625  # NumPy's MT19937: 624 words and a position
_last_numpy_state: dict[bytes, Any] = {}


class RandomState:
    """The generators as they are now, ``device``'s included."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = _numpy_state()
        self._torch = torch.get_rng_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        """For a replay. Setting a CUDA generator also reseeds cuDNN's RNN dropout from it, so all replays agree."""
        self._restore_host()
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)

    def undo_draws(self) -> None:
        """For a step that goes on, whose RNN dropout must not be reseeded: leave alone a device that drew nothing."""
        on_device = self._on_device
        if on_device is None or on_device.equal(torch.get_device_module(self._device).get_rng_state(self._device)):
            self._restore_host()
        else:
            self.restore()

    def _restore_host(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        _last_numpy_state.clear()
        torch.set_rng_state(self._torch)


def _numpy_state() -> Any:
    """NumPy is slow to hand out its state, which most steps leave alone. The generator's bytes tell if it is new."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    raw = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    state = _last_numpy_state.get(raw)
    if state is None or state["has_gauss"]:  # a normal number that was drawn ahead is used up without a change of them
        _last_numpy_state.clear()
        state = _last_numpy_state[raw] = np.random.get_state(legacy=False)
    return state


def has_hidden_random_state(modules: Iterable[nn.Module], device: torch.device) -> bool:
    """Whether a replay has other masks than the first attempt: cuDNN's RNN dropout has a state that cannot be saved."""
    recurrent = (module for module in modules if isinstance(module, nn.RNNBase))
    return device.type != "cpu" and any(rnn.training and rnn.dropout > 0 and rnn.num_layers > 1 for rnn in recurrent)
