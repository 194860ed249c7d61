"""The global random generators of torch, Python and NumPy."""

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from amp_recipes.snapshot import threads


class RandomState:
    """The generators as they are now, those of ``devices`` included."""

    def __init__(self, *devices: torch.device) -> None:
        self._pool_times = threads.pool_times()
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)  # the legacy form holds only the default generator
        self._torch = torch.get_rng_state()
        self._on_devices = {device: _state_on(device) for device in devices if device.type != "cpu"}

    def restore(self) -> None:
        """Set all the generators back. That also reseeds cuDNN's RNN dropout, so all replays agree."""
        self._restore_on_cpu()
        for device, state in self._on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def undo_draws(self) -> None:
        """Set the generators back, but not that of a device that drew nothing, which would reseed its RNN dropout."""
        if all(state.equal(_state_on(device)) for device, state in self._on_devices.items()):
            self._restore_on_cpu()
        else:
            self.restore()

    def would_draw_anew(self) -> bool:
        """Return whether a replay may get other numbers than the run since, as a restore leaves the CPU's alone."""
        if not self._others_may_have_drawn():
            return False
        return not (self._torch.equal(torch.get_rng_state()) and self._python == random.getstate())

    def _others_may_have_drawn(self) -> bool:
        """A pool's worker may be between two tasks, so it counts if it has run at all since."""
        return threads.run_users_code() or not threads.pool_times().items() <= self._pool_times.items()

    def _restore_on_cpu(self) -> None:
        if self._others_may_have_drawn():  # they share these generators, and would repeat their draws
            return
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


def _state_on(device: torch.device) -> torch.Tensor:
    return torch.get_device_module(device).get_rng_state(device)


def has_hidden_random_state(modules: Iterable[nn.Module], device: torch.device) -> bool:
    """Whether a replay has other masks than the first attempt: cuDNN's RNN dropout has a state that cannot be saved."""
    recurrent = (module for module in modules if isinstance(module, nn.RNNBase))
    return device.type != "cpu" and any(rnn.training and rnn.dropout > 0 and rnn.num_layers > 1 for rnn in recurrent)
