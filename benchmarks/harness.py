"""What the speed, memory and diagnosis benchmarks share: a quiet Trainer, a plain loop, a clock, a count of bytes."""

import logging
import platform
import tempfile
import time
import warnings
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import lightning as L
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from amp_recipes import CpuFp16, Guard
from amp_recipes.numerics.cpu.cuda_policy import cuda_autocast_policy
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from amp_recipes.torch_hooks.kernel_overrides import call_without_cpu_autocast, wrap_kernel
from amp_recipes.torch_hooks.private_autograd import around_backward

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def announce():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{platform.machine()} CPU"
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, Lightning {L.__version__}\n")


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    # With one thread, CPU time is the same measure, and other processes disturb it less.
    return time.thread_time() if DEVICE == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def _bf16_through_fp32(kernel, *args, **kwargs):
    """As a GPU computes it. A CPU without bf16 units is many times slower in bf16 itself."""
    if any(arg.dtype != torch.bfloat16 for arg in args if torch.is_tensor(arg)):
        return kernel(*args, **kwargs)
    result = call_without_cpu_autocast(kernel, *(a.float() if torch.is_tensor(a) else a for a in args), **kwargs)
    return apply_to_collection(result, torch.Tensor, torch.Tensor.bfloat16)


@contextmanager
def fast_kernels():
    with fast_half_kernels(), ExitStack() as stack:
        for name in ("convolution", "convolution_backward", "mm", "addmm", "bmm"):
            stack.enter_context(wrap_kernel(f"aten::{name}", "CPU", _bf16_through_fp32))
        yield


def fit(model, batches, precision, callbacks=(), **options):
    """One pass over ``batches``. On a CPU, fp16 is real and has fast kernels."""
    on_cpu = DEVICE == "cpu"
    options |= {"plugins": [CpuFp16()]} if on_cpu and precision == "16-mixed" else {"precision": precision}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as root, fast_kernels() if on_cpu and "16" in precision else nullcontext():
        trainer = L.Trainer(
            accelerator=DEVICE,
            devices=1,
            max_epochs=1,
            callbacks=list(callbacks),
            default_root_dir=root,
            **quiet,
            **options,
        )
        trainer.fit(model, DataLoader(batches, batch_size=None))


def loop(model, batches, precision, *, guarded):
    """What :func:`fit` does with a :class:`Timed`, as a plain loop. Returns the guard, if there is one."""
    dtype = torch.float32 if precision == "32-true" else torch.float16
    stored, clock = torch.float16 if precision == "16-true" else torch.float32, model.clock
    net, optimizer = model.net.to(DEVICE, stored), model.configure_optimizers()
    batches = [[t.to(DEVICE, stored if t.is_floating_point() else None) for t in batch] for batch in batches]
    mixed, guard = precision == "16-mixed", None
    scaler = torch.amp.GradScaler(DEVICE, enabled=mixed)
    autocast = partial(torch.autocast, DEVICE, dtype, cache_enabled=DEVICE != "cpu") if mixed else nullcontext

    def forward_backward(*batch):
        with autocast(), clock.running():
            loss = model.loss_of(net, batch)
        scaler.scale(loss).backward()
        return loss

    with ExitStack() as stack:
        if DEVICE == "cpu" and dtype == torch.float16:
            stack.enter_context(fast_half_kernels())
            stack.enter_context(cuda_autocast_policy() if mixed else nullcontext())
        # A Guard makes its checks inside loss.backward(). This comes below them, so they are not the model's time.
        stack.enter_context(around_backward(clock.running))
        if guarded:
            guard = stack.enter_context(Guard(net, dtype=dtype))
            scaler, autocast, forward_backward = guard.scaler, guard.autocast, guard.protect(forward_backward)
        for batch in batches:
            clock.on_train_batch_start()
            optimizer.zero_grad()
            forward_backward(*batch)
            scaler.step(optimizer)
            scaler.update()
        clock.on_train_epoch_end()
    return guard


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print_row(*["---"] * len(cells))


class Timed(L.LightningModule):
    """Times each whole step, and the part of it that is the model's: forward, backward and the optimizer's arithmetic.

    The rest is Lightning's, the scaler's and, if there is one, the guard's.
    """

    def __init__(self, net, loss, optimizer=torch.optim.AdamW, **settings):
        super().__init__()
        self.net, self.loss_of = net, loss
        self.make_optimizer = lambda: optimizer(self.parameters(), **settings)
        clock = Clock()
        self.configure_callbacks = lambda: [clock]  # as an attribute, the guard would roll it back with the model

    @property
    def clock(self):
        return self.configure_callbacks()[0]

    def training_step(self, batch):
        with self.clock.running():
            loss = self.loss_of(self.net, batch)
        self.clock.forwards[-1] += 1
        return loss

    def backward(self, loss):
        with self.clock.running():  # the callback makes its checks around this hook
            loss.backward()

    def on_before_optimizer_step(self, optimizer):
        self.clock.start()

    def configure_optimizers(self):
        optimizer = self.make_optimizer()
        # With a scaler the optimizer begins later than the hook above; without one, it calls that hook itself.
        optimizer.register_step_pre_hook(lambda *_: self.clock.start())
        optimizer.register_step_post_hook(lambda *_: self.clock.stop())
        return optimizer


class Clock(L.Callback):
    """Holds, for each step, its seconds, the model's seconds in it, and its forward passes."""

    def __init__(self):
        self.steps, self.in_model, self.forwards = [], [], []
        self._step_began = self._part_began = None

    def on_train_batch_start(self, *_):
        self.on_train_epoch_end()
        self.in_model.append(0.0)
        self.forwards.append(0)

    def on_train_epoch_end(self, *_):
        moment = now()
        if self._step_began is not None:
            self.steps.append(moment - self._step_began)
        self._step_began = moment

    def start(self):
        self._part_began = now()

    def stop(self):
        self.in_model[-1] += now() - self._part_began

    @contextmanager
    def running(self):
        self.start()
        yield
        self.stop()


class LiveBytes(TorchDispatchMode):
    """The bytes of all live tensors that an op has made or read, and their peak, on any device."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._known = weakref.WeakSet()

    def add(self, tensors):
        for storage in (t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _free(self, size):
        self.live -= size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.add(tree_leaves((args, result)))
        return result


class StepPeaks(L.Callback):
    """The peak of a :class:`LiveBytes` in each step."""

    def __init__(self, live):
        self.live, self.peaks = live, []

    def on_train_batch_start(self, *_):
        self.live.peak = self.live.live

    def on_train_batch_end(self, *_):
        self.peaks.append(self.live.peak)
