"""What a healthy step costs with the guard, and with other tools that look for NaN.

    python -m benchmarks.speed [--models resnet18 transformer mlp] [--setups ...] [--rounds 3]

Short runs of each variant take turns in one process, and each figure is a ratio of medians to stock Lightning's.
The guard's figures include its audit, as the extra time of an audited step spread over the steps between two audits.
"""

import argparse
from collections import defaultdict
from statistics import median

import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from transformers.debug_utils import DebugUnderflowOverflow

from amp_recipes import AmpGuard
from amp_recipes.guard.audit import DEFAULT_AUDIT_EVERY
from benchmarks.harness import Timed, announce, fit, print_row

SETUPS = {"no-scaler": "32-true", "scaler": "16-mixed", "masters": "16-true"}
WARM_UP = 2


def resnet18():
    return torchvision.models.resnet18(num_classes=10), (torch.randn(32, 3, 64, 64), torch.randint(10, (32,))), 6


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    net = nn.Sequential(nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 1000))
    return net, (torch.randint(1000, (32, 64)), torch.randint(1000, (32, 64))), 6


def mlp():
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return net, (torch.randn(64, 64), torch.randint(10, (64,))), 400


MODELS = {model.__name__: model for model in (resnet18, transformer, mlp)}


def cross_entropy(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, -2), batch[1].flatten())


def check_output(module, inputs, output):
    if isinstance(output, torch.Tensor) and not output.isfinite().all():
        raise FloatingPointError(type(module).__name__)


def run(make, precision, variant):
    torch.manual_seed(0)
    net, batch, steps = make()
    # This epsilon keeps stock Lightning finite on fp16 weights.
    model, callbacks = Timed(net, cross_entropy, lr=1e-5, eps=1e-4), []
    if variant == "guard":
        callbacks.append(AmpGuard())
    elif variant == "DebugUnderflowOverflow":
        DebugUnderflowOverflow(net)
    elif variant == "isfinite hooks":
        for module in net.modules():
            module.register_forward_hook(check_output)
    fit(model, (WARM_UP + steps) * [batch], precision, callbacks, detect_anomaly=variant == "anomaly mode")
    assert not any(guard.incidents for guard in callbacks)
    return model.clock


def measure(make, precision, variants, rounds):
    whole, outside, first = defaultdict(list), defaultdict(list), defaultdict(list)
    for turn in range(rounds):
        for variant in variants if turn % 2 else reversed(variants):
            clock = run(make, precision, variant)
            first[variant].append(clock.steps[0])
            whole[variant] += clock.steps[WARM_UP:]
            outside[variant] += [step - model for step, model in zip(clock.steps, clock.in_model, strict=True)][
                WARM_UP:
            ]
    stock = median(whole["stock"])
    audit = max(min(first["guard"]) - min(first["stock"]), 0) / DEFAULT_AUDIT_EVERY
    own = median(outside["guard"]) - median(outside["stock"]) + audit
    ratios = [(median(whole[variant]) + audit * (variant == "guard")) / stock for variant in variants[1:]]
    return f"{1000 * stock:.3g} ms", f"{own / stock:.1%}", *(f"{ratio:.2f}" for ratio in ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--guard-only", action="store_true", help="leave out the other tools")
    options = parser.parse_args()
    variants = ["stock", "guard"] + ["anomaly mode", "DebugUnderflowOverflow", "isfinite hooks"] * (
        not options.guard_only
    )
    announce()
    print_row("model", "set-up", "stock step", "guard's own time", *variants[1:], header=True)
    for name in options.models:
        for setup in options.setups:
            print_row(name, setup, *measure(MODELS[name], SETUPS[setup], variants, options.rounds))


if __name__ == "__main__":
    main()
