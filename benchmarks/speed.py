"""What a healthy step costs with the guard, and with other tools that look for NaN.

    python -m benchmarks.speed [--models resnet18 transformer mlp] [--setups ...] [--rounds 3] [--guard-only]

Short runs of each variant take turns in one process: under Lightning with AmpGuard, and in a plain loop with Guard.
Each figure compares medians with those of the same host, unguarded.
The guard's own time is that outside forward, backward and the optimizer's arithmetic, less the unguarded host's.
The set-ups are `32-true` (no-scaler), `16-mixed` (scaler) and `16-true` (masters), where the unguarded run keeps none.
The guard's figures include its audit, as the extra time of an audited step spread as in a run of 10,000 steps.
They include a sixteenth of the extra time of step 16, since a large model's weights are checked so often.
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
from benchmarks.harness import Timed, announce, fit, loop, print_row

SETUPS = {"no-scaler": "32-true", "scaler": "16-mixed", "masters": "16-true"}
OTHER_TOOLS = ["anomaly mode", "DebugUnderflowOverflow", "isfinite hooks"]
HOSTS = ["Lightning", "plain loop"]
WARM_UP = 16  # steps, in which the guard checks the weights after every update
STEPS_AN_AUDIT = 10_000 / 7  # at steps 0, 8, 32, 128, 512, 2,048 and 6,144


def resnet18():
    return torchvision.models.resnet18(num_classes=10), (torch.randn(32, 3, 64, 64), torch.randint(10, (32,))), 6


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    net = nn.Sequential(nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 1000))
    return net, (torch.randint(1000, (32, 64)), torch.randint(1000, (32, 64))), 6


def mlp():
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return net, (torch.randn(64, 64), torch.randint(10, (64,))), 100


MODELS = {model.__name__: model for model in (resnet18, transformer, mlp)}


def cross_entropy(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, -2), batch[1].flatten())


def check_output(module, inputs, output):
    if isinstance(output, torch.Tensor) and not output.isfinite().all():
        raise FloatingPointError(type(module).__name__)


def run(make, precision, host, variant):
    torch.manual_seed(0)
    net, batch, steps = make()
    # This epsilon keeps an unguarded run finite on fp16 weights.
    model, batches = Timed(net, cross_entropy, lr=1e-5, eps=1e-4), (WARM_UP + steps) * [batch]
    if variant == "DebugUnderflowOverflow":
        DebugUnderflowOverflow(net)
    elif variant == "isfinite hooks":
        for module in net.modules():
            module.register_forward_hook(check_output)
    if host == "Lightning":
        guard = AmpGuard() if variant == "guard" else None
        fit(model, batches, precision, [guard] if guard else [], detect_anomaly=variant == "anomaly mode")
    else:
        guard = loop(model, batches, precision, guarded=variant == "guard")
    assert guard is None or not guard.incidents
    return model.clock


def measure(make, precision, tools, rounds):
    """Yields a row for each host. The other tools run under Lightning alone."""
    runs = [(host, variant) for host in HOSTS for variant in ("unguarded", "guard")]
    runs += [("Lightning", tool) for tool in tools]
    clocks = defaultdict(list)
    for turn in range(rounds):
        for host, variant in runs if turn % 2 else reversed(runs):
            clocks[host, variant].append(run(make, precision, host, variant))
    for host in HOSTS:
        unguarded, guarded = clocks[host, "unguarded"], clocks[host, "guard"]
        step = whole_step(unguarded)
        audit = max(first_step(guarded) - first_step(unguarded), 0) / STEPS_AN_AUDIT
        checking = median(clock.steps[WARM_UP] - clock.in_model[WARM_UP] for clock in guarded)
        rare = audit + max(checking - outside_model(guarded), 0) / WARM_UP
        own = outside_model(guarded) - outside_model(unguarded) + rare
        times = f"{1000 * step:.2f} ms", f"{1000 * own:.2f} ms", f"{own / step:.1%}"
        others = (f"{whole_step(clocks[host, tool]) / step:.2f}" if clocks[host, tool] else "" for tool in tools)
        yield host, *times, f"{(whole_step(guarded) + rare) / step:.2f}", *others


def first_step(clocks):
    return min(clock.steps[0] for clock in clocks)


def whole_step(clocks):
    return median(step for clock in clocks for step in clock.steps[WARM_UP:])


def outside_model(clocks):
    pairs = (zip(clock.steps[WARM_UP:], clock.in_model[WARM_UP:], strict=True) for clock in clocks)
    return median(step - model for run in pairs for step, model in run)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--guard-only", action="store_true", help="leave out the other tools")
    options = parser.parse_args()
    tools = [] if options.guard_only else OTHER_TOOLS
    announce()
    print_row("model", "set-up", "host", "unguarded step", "guard's own time", "share", "guard", *tools, header=True)
    for name in options.models:
        for setup in options.setups:
            for row in measure(MODELS[name], SETUPS[setup], tools, options.rounds):
                print_row(name, setup, *row)


if __name__ == "__main__":
    main()
