"""The global random generators of torch, Python and NumPy."""

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn


class RandomState:
    """The generators as they are now, ``device``'s included."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)  # the legacy form holds only the default generator
        self._torch = torch.get_rng_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        """Set all the generators back. That also reseeds cuDNN's RNN dropout, so all replays agree."""
        self._restore_on_cpu()
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)

    def undo_draws(self) -> None:
        """Set the generators back, but not that of a device that drew nothing, which would reseed its RNN dropout."""
        on_device = self._on_device
        if on_device is None or on_device.equal(torch.get_device_module(self._device).get_rng_state(self._device)):
            self._restore_on_cpu()
        else:
            self.restore()

    def _restore_on_cpu(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


def has_hidden_random_state(modules: Iterable[nn.Module], device: torch.device) -> bool:
    """Whether a replay has other masks than the first attempt: cuDNN's RNN dropout has a state that cannot be saved."""
    recurrent = (module for module in modules if isinstance(module, nn.RNNBase))
    return device.type != "cpu" and any(rnn.training and rnn.dropout > 0 and rnn.num_layers > 1 for rnn in recurrent)
