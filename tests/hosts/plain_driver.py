"""A loop as in torch's AMP examples, with `Guard` or with torch's own scaler and autocast."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch

from amp_recipes import Guard
from amp_recipes.numerics.cpu.cuda_policy import cuda_autocast_policy
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from tests.hosts.driver import Driver
from tests.toys import DEVICE

DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32}


class Unguarded:
    """Torch's own tools, under the names that a Guard gives them."""

    skipped, updated = False, True

    def __init__(self, dtype, scaler, *, mixed=True):
        self.scaler = scaler
        self._as_on_a_gpu = DEVICE.type == "cpu" and scaler.is_enabled()  # as with the CpuFp16 plugin
        enabled = mixed and dtype != torch.float32
        self.autocast = partial(torch.autocast, DEVICE.type, dtype, enabled, cache_enabled=not self._as_on_a_gpu)
        self._kernels = ExitStack()

    def __enter__(self):
        if self._as_on_a_gpu:
            self._kernels.enter_context(cuda_autocast_policy())
            self._kernels.enter_context(fast_half_kernels())
        return self

    def __exit__(self, *_):
        self._kernels.close()

    def protect(self, function):
        return function

    def evaluate(self, function, *args):
        return function(*args)


class PlainLoop(Driver):
    def train(self, batches, *, resume_from=None, save_to=None):
        with self._guarding() as guard:
            net, scaler = self.net, guard.scaler
            self.optimizer = optimizer = self.make_optimizer(net.parameters())
            scheduler = self.scheduler and self.scheduler(optimizer)
            parts = [part for part in (net, optimizer, scheduler, scaler) if part]
            if resume_from:
                for part, state in zip(parts, torch.load(resume_from, "cpu", weights_only=True), strict=True):
                    part.load_state_dict(state)

            @guard.protect
            def forward_backward(batch):
                with nullcontext() if self.precision == "bf16-true" else guard.autocast():
                    loss = self.loss(net, batch) / self.accumulate
                scaler.scale(loss).backward()
                return loss

            torch.manual_seed(0)
            for first in range(0, len(batches), self.accumulate):
                optimizer.zero_grad()
                for batch in batches[first : first + self.accumulate]:
                    forward_backward(self._placed(batch))
                if self.clip:
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(net.parameters(), self.clip)
                scaler.step(optimizer)
                scaler.update()
                if scheduler and guard.updated:
                    scheduler.step()
            if self.precision == "16-mixed":
                self.final_scale = scaler.get_scale()
            if save_to:
                torch.save([part.state_dict() for part in parts], save_to)
        return self

    def evaluate(self, batches):
        def predict(batch):
            with guard.autocast():
                return self.net(batch[0])

        self.net.eval()
        with self._guarding() as guard, torch.inference_mode():
            return [guard.evaluate(predict, self._placed(batch)).cpu() for batch in batches]

    @contextmanager
    def _guarding(self):
        name, kind = self.precision.split("-")
        self._weight_dtype = DTYPES[name] if kind == "true" else torch.float32
        self.net.to(DEVICE, self._weight_dtype)
        if self.options is not None:
            self.guard = Guard(self.net, dtype=DTYPES[name], log_dir=self.log_dir, **self.guard_options)
        with self.guard or Unguarded(DTYPES[name], self.own_scaler(), mixed=kind == "mixed") as guard:
            yield guard

    def _placed(self, batch):
        return [x.to(DEVICE, self._weight_dtype if x.is_floating_point() else None, non_blocking=True) for x in batch]
