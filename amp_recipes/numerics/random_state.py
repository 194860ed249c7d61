"""The global random generators of torch, Python and NumPy."""

from __future__ import annotations

import ctypes
import random
from typing import Any

import numpy as np
import torch

_MT19937_BYTES = 625 * 4  # its key and its position


class _NumpyState:
    """``np.random.get_state`` takes a tenth of a small model's step, so call it only when the state has moved."""

    def __init__(self) -> None:
        self._memory: bytes | None = None
        self._state: Any = None
        self._generator: Any = None
        self._view: Any = None  # of the generator's memory

    def get(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if generator is not self._generator:
            self._generator, self._view = generator, None
            if type(generator) is np.random.MT19937:
                self._view = (ctypes.c_char * _MT19937_BYTES).from_address(generator.ctypes.state_address)
        memory = None if self._view is None else self._view.raw
        # Drawing the spare normal number changes the state, but not the bit generator.
        if memory is None or memory != self._memory or self._state["has_gauss"]:
            self._memory, self._state = memory, np.random.get_state(legacy=False)
        return self._state


_numpy_state = _NumpyState()


class RandomState:
    """The generators as they are now, ``device``'s included."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = _numpy_state.get()
        self._torch = torch.get_rng_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)
