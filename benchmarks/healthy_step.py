"""The guard's Python in a healthy micro-batch, and an estimate of what that costs on a fast GPU.

    python -m benchmarks.healthy_step [--baseline COMMIT]

The module trees are the real ones, with tiny weights, on the simulated device. The Python is measured. The forward
pass, the backward pass and the update stand for assumed times on an H100, so the slowdowns are estimates.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from typing import NamedTuple

import torch

from tests import simulated
from tests.simulated.clocks import BYTES_A_MS, Clocks

USERS_LOOP_MS = 1.0
WARM_UP = 36  # micro-batches, after which scans of the model's state are rare
UPDATES = 24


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
    "GPT-2, compiled, 16 x 1024": Load(gpt2, (1.5, 12), (2, 24), 124e6, 8),
    "1B with LoRA, 4 x 1024": Load(lora, (28, 38), (30, 45), 11.3e6, 4),
    "the same, with 160 frozen layers": Load(partial(lora, 160), (28, 38), (30, 45), 11.3e6, 4),
}


def tiny(model):
    """Give each weight and buffer four values on the simulated device."""
    return model.train()._apply(lambda tensor: torch.ones(4, dtype=tensor.dtype).to("sim:0"))


def run(model, load, *, guarded):
    """Return the milliseconds of Python in a micro-batch, and the estimated ones of the whole of it."""
    from amp_recipes import Guard

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    a_weight = 4 * load.weights / len(weights)
    clocks = Clocks(bytes_of=lambda tensor: a_weight if tensor.numel() == 4 else tensor.nbytes)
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
    guard = Guard(model, dtype=torch.bfloat16, audit_every=0) if guarded else None
    step = guard.protect(forward_backward) if guard else forward_backward
    update = partial(guard.scaler.step, optimizer) if guard else optimizer.step
    batch = torch.ones(2**15).to("sim:0")
    micro_batches = min(load.micro_batches, 4)
    python, whole = [], []
    with clocks:
        for _ in range(WARM_UP // micro_batches + UPDATES):
            before = clocks.python, clocks.device
            optimizer.zero_grad()
            for _ in range(micro_batches):
                clocks.host += USERS_LOOP_MS
                step(batch)
            update()
            python.append((clocks.python - before[0]) / micro_batches)
            whole.append((clocks.device - before[1]) / micro_batches)
    if guard:
        guard.close()
    torch.autograd._engine_run_backward = run_backward
    return statistics.median(python[-UPDATES:]), statistics.median(whole[-UPDATES:])


def measure(package):
    """Return, for each load, the Python that the guard in ``package`` adds, and the estimated slowdown."""
    simulated.load()
    sys.path.insert(0, package)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    found = {}
    for name, load in LOADS.items():
        model = tiny(load.build())
        plain, guarded = (run(model, load, guarded=each) for each in (False, True))
        found[name] = guarded[0] - plain[0], guarded[1] / plain[1] - 1
    return found


def in_own_process(package):
    command = [sys.executable, "-m", "benchmarks.healthy_step", "--package", package]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="a commit whose guard is measured too")
    parser.add_argument("--package", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.package:
        return print(json.dumps(measure(arguments.package)))
    ours, theirs = in_own_process("."), {}
    if arguments.baseline:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.check_output(["git", "archive", arguments.baseline, "amp_recipes"])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            theirs = in_own_process(folder)
    for name, (python, slowdown) in ours.items():
        line = f"{name}: {python:.2f} ms of Python; estimated slowdown {slowdown:.0%}"
        if theirs:
            line += f". That is {python / theirs[name][0]:.0%} of the baseline's Python ({theirs[name][1]:.0%} slower)"
        print(line)


if __name__ == "__main__":
    main()
