"""The guard's Python in a healthy micro-batch, and an estimate of what that costs on a fast GPU.

    python -m benchmarks.healthy_step [--baseline COMMIT] [--loads ResNet BERT]

The module trees are the real ones, with tiny weights, on the simulated device. The Python is measured. The forward
pass, the backward pass and the update stand for assumed times on an H100, so the slowdowns are estimates.
The unguarded loop, the guarded one and the baseline's each have a process, and take turns of a few updates.
"""

import argparse
import logging
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from tests import simulated
from tests.simulated.clocks import BYTES_A_MS, Clocks, time_a_trap

USERS_LOOP_MS = 1.0
WARM_UP = 132  # micro-batches, after which scans of the model's state are rare
TURNS = 5
A_TURN = 16  # updates, since some of the guard's work comes once in so many


class Load(NamedTuple):
    """``forward`` and ``backward`` are the milliseconds of the host and of the device."""

    build: object
    forward: tuple
    backward: tuple
    weights: float
    micro_batches: int = 1


def resnet():
    import torchvision

    with torch.device("meta"):
        return torchvision.models.resnet50()


def of_transformers(name, **sizes):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(vocab_size=8, **sizes))


def lora(layers=16):
    import peft

    base = of_transformers(
        "LlamaForCausalLM", hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=layers
    )
    config = peft.LoraConfig(r=2, target_modules=r".*layers\.(\d|1[0-5])\..*_proj")
    return peft.get_peft_model(base.bfloat16(), config)


bert = partial(of_transformers, "BertModel", hidden_size=12, intermediate_size=8)
gpt2 = partial(of_transformers, "GPT2LMHeadModel", n_embd=12, n_positions=8)
LOADS = {
    "ResNet-50, 256 images": Load(resnet, (3.5, 25), (4.5, 50), 25.6e6),
    "BERT-base, 32 x 128": Load(bert, (7, 5), (8, 10), 110e6),
    "GPT-2, compiled, 16 x 1024": Load(gpt2, (1.5, 12), (2, 24), 124e6, 4),
    "1B with LoRA, 4 x 1024": Load(lora, (28, 38), (30, 45), 11.3e6, 4),
    "the same, with 160 frozen layers": Load(partial(lora, 160), (28, 38), (30, 45), 11.3e6, 4),
}


def tiny(model):
    """Give each weight and buffer four values on the simulated device."""
    return model.train()._apply(lambda tensor: torch.ones(4, dtype=tensor.dtype).to("sim:0"))


def updates(model, load, make_guard):
    """Yield, for each, the milliseconds of Python in a micro-batch, and the estimated ones of the whole of it."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    a_weight = 4 * load.weights / len(weights)
    clocks = Clocks(a_trap=time_a_trap(), bytes_of=lambda tensor: a_weight if tensor.numel() == 4 else tensor.nbytes)
    run_backward = torch.autograd._engine_run_backward

    class Fused(torch.optim.Optimizer):
        def step(self):
            with clocks.standing_for(0.005 * len(weights), 28 * load.weights / BYTES_A_MS):
                pass

    def backward(*args, **kwargs):
        with clocks.standing_for(*load.backward):
            return run_backward(*args, **kwargs)

    def forward_backward(batch):
        with clocks.standing_for(*load.forward):
            loss = torch.cat(weights).sum() * 1e-3
        loss.backward()

    torch.autograd._engine_run_backward = backward
    optimizer = Fused(weights, {"lr": 0.0})
    guard = make_guard and make_guard(model, dtype=torch.bfloat16, audit_every=0)
    step = guard.protect(forward_backward) if guard else forward_backward
    update = partial(guard.scaler.step, optimizer) if guard else optimizer.step
    batch = torch.ones(2**15).to("sim:0")
    try:
        while True:
            before = clocks.python, clocks.device
            with clocks:
                optimizer.zero_grad()
                for _ in range(load.micro_batches):
                    clocks.host += USERS_LOOP_MS
                    step(batch)
                update()
            yield (clocks.python - before[0]) / load.micro_batches, (clocks.device - before[1]) / load.micro_batches
    finally:
        if guard:
            guard.close()
        torch.autograd._engine_run_backward = run_backward


_models = {}  # built once, before the processes fork
_running = ExitStack()


def begin(name, package):
    """In a process of its own, warm a loop up with the guard of the folder ``package``, or with none."""
    global _updates
    _running.close()
    if package:
        sys.path.insert(0, package)
    _updates = updates(_models[name], LOADS[name], package and __import__("amp_recipes").Guard)
    _running.callback(_updates.close)
    take_turn(WARM_UP // LOADS[name].micro_batches)


def take_turn(count):
    """Return the means of so many updates."""
    return [statistics.mean(column) for column in zip(*islice(_updates, count), strict=True)]


def measure(name, processes):
    """Return, for each package, the Python that its guard adds to a micro-batch, and the estimated slowdown."""
    found = {package: [] for package in processes}
    for package, process in processes.items():
        process.submit(begin, name, package).result()
    for _ in range(TURNS):
        for package, process in processes.items():
            found[package].append(process.submit(take_turn, A_TURN).result())
    (python, whole), *guarded = (list(map(statistics.median, zip(*rows, strict=True))) for rows in found.values())
    return [(each[0] - python, each[1] / whole - 1) for each in guarded]


def report(names, baseline):
    with ExitStack() as stack:
        packages = [None, "."]
        if baseline:
            packages.append(stack.enter_context(tempfile.TemporaryDirectory()))
            archive = subprocess.check_output(["git", "archive", baseline, "amp_recipes"])
            subprocess.run(["tar", "-x", "-C", packages[-1]], input=archive, check=True)
        fork = multiprocessing.get_context("fork")
        processes = {package: stack.enter_context(ProcessPoolExecutor(1, fork)) for package in packages}
        for name in names:
            (python, slowdown), *others = measure(name, processes)
            line = f"{name}: {python:.2f} ms of Python; estimated slowdown {slowdown:.0%}"
            for theirs, their_slowdown in others:
                line += (
                    f". That is {python / theirs:.0%} of the baseline's {theirs:.2f} ms ({their_slowdown:.0%} slower)"
                )
            print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="a commit whose guard is measured too")
    parser.add_argument("--loads", nargs="+", default=[""], help="parts of the names of those to measure")
    arguments = parser.parse_args()
    simulated.load()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    names = [name for name in LOADS if any(part in name for part in arguments.loads)]
    _models.update({name: tiny(LOADS[name].build()) for name in names})
    report(names, arguments.baseline)


if __name__ == "__main__":
    main()
