"""What the drivers of the hosts that take `attach` share."""

from contextlib import ExitStack, contextmanager

import torch

from amp_recipes import attach
from amp_recipes.numerics.cpu.cuda_policy import cuda_autocast_policy
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from tests.hosts.driver import Driver
from tests.toys import DEVICE

FP32_OUTPUTS = "the host casts the model's outputs to fp32, so this loss does not overflow"


class Attached(Driver):
    @property
    def weight_dtype(self):
        return {"16-true": torch.float16, "bf16-true": torch.bfloat16}.get(self.precision, torch.float32)

    def in_weight_dtype(self, batch):
        return [x.to(DEVICE, self.weight_dtype if x.is_floating_point() else None, non_blocking=True) for x in batch]

    @contextmanager
    def attached(self, *host_and_model):
        with ExitStack() as stack:
            if (
                self.precision == "16-mixed" and DEVICE.type == "cpu"
            ):  # CUDA's rules, as the other hosts have them from CpuFp16
                stack.enter_context(cuda_autocast_policy())
                stack.enter_context(fast_half_kernels())
            if self.options is not None:
                self.guard = stack.enter_context(attach(*host_and_model, log_dir=self.log_dir, **self.guard_options))
            yield

    def protect(self, function):
        return self.guard.protect(function) if self.guard else function

    def predict(self, net, batches):
        def predict(batch):
            return net(batch[0])

        net.eval()
        with torch.inference_mode():
            outputs = [self.guard.evaluate(predict, batch) if self.guard else predict(batch) for batch in batches]
        return [output.cpu() for output in outputs]
