"""A loop as in accelerate's examples, with `attach` or without."""

from contextlib import contextmanager

import torch
from accelerate import Accelerator

from tests.hosts.attached import FP32_OUTPUTS, Attached
from tests.hosts.hugging_face import ON_CPU, forget_accelerate, on_device
from tests.toys import loader


@contextmanager
def fresh_state():
    forget_accelerate()
    try:
        with on_device():
            yield
    finally:
        forget_accelerate()


def force_fp16(accelerator, scaler):
    """What accelerate does by itself on a GPU. On a CPU it ignores fp16."""
    accelerator.native_amp, accelerator.scaler = True, scaler


class Accelerate(Attached):
    not_applicable = (("test_an_overflow_in_the_loss_code_is_pinned_as_the_empty_path", "16-mixed", FP32_OUTPUTS),)

    def train(self, batches, *, resume_from=None, save_to=None):
        with self._accelerating() as accelerator:
            self.optimizer = self.make_optimizer(self.net.parameters())
            scheduler = self.scheduler and self.scheduler(self.optimizer)
            net, optimizer, scheduler = accelerator.prepare(self.net, self.optimizer, scheduler)
            if resume_from:
                accelerator.load_state(resume_from)

            @self.protect
            def forward_backward(batch):
                with accelerator.autocast():
                    loss = self.loss(net, batch)
                accelerator.backward(loss)
                return loss

            torch.manual_seed(0)
            for batch in accelerator.prepare_data_loader(loader(batches), device_placement=False):
                with accelerator.accumulate(net):
                    forward_backward(self.in_weight_dtype(batch))
                    if self.clip and accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(net.parameters(), self.clip)
                    optimizer.step()
                    if scheduler:
                        scheduler.step()
                    optimizer.zero_grad()
            if self.precision == "16-mixed":
                self.final_scale = accelerator.scaler.get_scale()
            if save_to:
                accelerator.save_state(save_to)
        return self

    def evaluate(self, batches):
        with self._accelerating() as accelerator:
            return self.predict(accelerator.prepare(self.net), map(self.in_weight_dtype, batches))

    @contextmanager
    def _accelerating(self):
        self.net.to(self.weight_dtype)
        mixed = {"16-mixed": "fp16", "bf16-mixed": "bf16"}.get(self.precision, "no")
        with fresh_state():
            accelerator = Accelerator(cpu=ON_CPU, mixed_precision=mixed, gradient_accumulation_steps=self.accumulate)
            if mixed == "fp16":
                force_fp16(accelerator, self.own_scaler())
            with self.attached(accelerator, self.net):
                yield accelerator
