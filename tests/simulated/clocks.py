"""Two clocks for the simulated device, the host's and its own, which show how long it would stand idle.

The costs are assumptions for an H100, so every figure from here is an estimate.
"""

import time
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# All in milliseconds
TO_START = 0.01  # from a launch to the start of its kernel
A_LAUNCH = 0.015  # of the host's time, for an eager op
A_LISTED_TENSOR = 0.001  # likewise, for each tensor of a foreach op
A_READ = 0.02  # from the last kernel's end until the host goes on
BYTES_A_MS = 2.5e9

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_has_compatible_shallow_copy_type"}


def thread_ms():
    return time.thread_time_ns() / 1e6


class Clocks(TorchDispatchMode):
    """An op is queued and the host goes on. A read waits for the queue.

    Args:
        python_clock: Returns the host's time. What passes between two ops counts as Python.
        a_trap: What it takes of that time to bring an op here, which is no one's Python. See :func:`time_a_trap`.
        bytes_of: Returns the size of what a tensor stands for, so that a tiny model can play a large one.

    Attributes:
        host: The host's time so far, of which ``python`` was spent in Python.
        device: When the device will have done all that is queued, after standing ``idle`` for that long.
    """

    def __init__(self, python_clock=thread_ms, a_trap=0.0, bytes_of=lambda tensor: tensor.nbytes):
        super().__init__()
        self._python_clock = python_clock
        self._a_trap = a_trap
        self._bytes_of = bytes_of
        self._last = None
        self.host = self.python = self.device = self.idle = 0.0
        self.reads = 0

    def __enter__(self):
        self._last = self._python_clock()
        return super().__enter__()

    @contextmanager
    def standing_for(self, host_ms, device_ms):
        """What runs inside takes these times, whatever it is."""
        with self._stopped(), _disable_current_modes():
            self._queue(host_ms, device_ms)
            yield

    def wait(self):
        self.host = max(self.host, self.device) + A_READ

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self._last += self._a_trap
        with self._stopped():
            result = op(*args, **(kwargs or {}))
            self._count(op, args, result)
            return result

    def _count(self, op, args, result):
        listed = (each if isinstance(each, list | tuple) else [each] for each in (*args, result))
        tensors = [leaf for each in listed for leaf in each if isinstance(leaf, torch.Tensor)]
        on_device = [tensor for tensor in tensors if not tensor.is_cpu]
        name = op.overloadpacket.__name__
        if on_device and (name == "_local_scalar_dense" or (name == "_to_copy" and result.is_cpu)):
            self.reads += 1
            self.wait()
        elif on_device and not op.is_view and name not in _NO_KERNEL:
            self._queue(A_LAUNCH + A_LISTED_TENSOR * len(tensors), sum(map(self._bytes_of, on_device)) / BYTES_A_MS)

    @contextmanager
    def _stopped(self):
        spent = self._python_clock() - self._last
        self.python += spent
        self.host += spent
        self._last = None
        try:
            yield
        finally:
            self._last = self._python_clock()

    def _queue(self, host_ms, device_ms):
        start = max(self.device, self.host + TO_START)
        self.host += host_ms
        end = max(start + device_ms, self.host + TO_START)  # its last kernel cannot end before it is launched
        self.idle += end - self.device - device_ms
        self.device = end


def time_a_trap(ops=200):
    """Return the milliseconds that an op takes to reach ``Clocks`` and to come back, beyond its time without it."""
    tensor = torch.ones(4, device="sim:0")
    extra = []
    for _ in range(5):
        with Clocks() as clocks:
            list(map(torch.Tensor.detach, [tensor] * ops))
        began = thread_ms()
        list(map(torch.Tensor.detach, [tensor] * ops))
        extra.append((clocks.python - (thread_ms() - began)) / ops)
    return min(extra)
