"""Memory over a long run in which every tenth batch is bad: `python -m benchmarks.long_run`.

The bad batches take turns: a NaN in the data, a simulated transient fault, and a simulated 0 / 0 in a module's code.
It exits with 1 if memory grows by more than the guard's list of incidents explains.
"""

import argparse
import gc
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from amp_recipes import AmpGuard, CpuFp16
from benchmarks.campaign.injection import SimulatedFault
from benchmarks.campaign.models import Batch, Task, make_batch
from benchmarks.campaign.plan import Fault, Setup

BAD_EVERY, READINGS = 10, 10
BALLAST = 2**18  # fp32 values in each batch: 1 MiB, so that one batch held for each incident could not be missed
MOST_GROWTH = 10.0  # MiB, from the first reading to the last


class Reading(NamedTuple):
    step: int
    incidents: int
    resident_mib: float
    tensors: int
    objects: int


class MemoryWatch(Callback):
    def __init__(self, guard: AmpGuard, every: int) -> None:
        self.readings: list[Reading] = []
        self._guard, self._every = guard, every

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *args: Any) -> None:
        step = args[-1] + 1
        if step % self._every == 0:
            gc.collect()
            objects = gc.get_objects()
            tensors = sum(issubclass(type(each), torch.Tensor) for each in objects)
            resident = psutil.Process().memory_info().rss / 2**20
            self.readings.append(Reading(step, len(self._guard.incidents), resident, tensors, len(objects)))


def batches(setup: Setup, steps: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(setup.seed)
    for _ in range(steps + 1):  # Lightning holds the next batch at each reading, so at the last one too
        yield {**make_batch(setup, generator), "ballast": torch.ones(BALLAST)}


def measure(steps: int) -> tuple[list[Reading], AmpGuard]:
    setup, guard = Setup("convolutional", "16-mixed"), AmpGuard()
    task, watch = Task(setup), MemoryWatch(guard, steps // READINGS)
    bad = tuple(range(BAD_EVERY // 2, steps, BAD_EVERY))
    faults = [
        Fault("data", "forward", "net.0", "inputs", bad[0::3]),
        Fault("transient", "forward", "net.1", "relu", bad[1::3], dtype=torch.float16),
        Fault("math", "forward", "net.2", "0 / 0", bad[2::3]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu",
            plugins=[CpuFp16()],
            callbacks=[*(SimulatedFault(fault, task) for fault in faults), guard, watch],
            max_epochs=1,
            default_root_dir=folder,  # with the default logger, so that TensorBoard's events are written too
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(task, batches(setup, steps))
    return watch.readings, guard


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_run", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    if steps < READINGS * BAD_EVERY or steps % (READINGS * BAD_EVERY):
        parser.error(f"--steps must be a positive multiple of {READINGS * BAD_EVERY}; got {steps}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    readings, guard = measure(steps)
    print("| batch | incidents | resident MiB | live tensors | Python objects |\n| ---: | ---: | ---: | ---: | ---: |")
    for each in readings:
        print(f"| {each.step} | {each.incidents} | {each.resident_mib:.1f} | {each.tensors} | {each.objects} |")
    first, last = readings[0], readings[-1]
    growth, tensors = last.resident_mib - first.resident_mib, last.tensors - first.tensors
    causes = ", ".join(f"{count} {cause}" for cause, count in guard.status.causes.items())
    print(
        f"\nGrowth: {growth:+.1f} MiB and {tensors:+} tensors. Incidents: {causes}. {time.process_time():.0f} s of CPU."
    )
    return 0 if growth <= MOST_GROWTH and tensors <= 0 and last.incidents == steps // BAD_EVERY else 1


if __name__ == "__main__":
    sys.exit(main())
