"""What a failed step costs, in healthy steps of the same run.

    python -m benchmarks.diagnosis

It downloads google/flan-t5-small. The audit is off, so that the failed step is an ordinary one.
"""

from statistics import median

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from amp_recipes import AmpGuard
from benchmarks.harness import Timed, announce, fit, print_row
from benchmarks.speed import cross_entropy, mlp, resnet18

PAIRS = {
    "Translate to German: The bridge is closed until the river falls.": "Die Brücke ist gesperrt, bis der Fluss fällt.",
    "Answer the question: which season comes after autumn?": "Winter",
    "Summarize: The train left late, stopped twice, and reached the coast at dusk.": "The train was slow.",
    "Is this review positive? The soup was cold and the waiter forgot us.": "No",
}


def flan_t5():
    """Its first step overflows."""
    tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    batch = dict(tokenizer(list(PAIRS), text_target=list(PAIRS.values()), padding=True, return_tensors="pt"))
    net = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small").train()
    torch.manual_seed(0)
    model, guard = Timed(net, lambda net, batch: net(**batch).loss, lr=1e-5), AmpGuard(audit_every=0)
    fit(model, 6 * [batch], "16-mixed", [guard])
    assert guard.incidents[0].step == 0 and guard.fp32_modules
    return model.clock


def healthy(clock, values):
    return median(value for value, runs in list(zip(values, clock.forwards, strict=True))[1:] if runs == 1)


def repeated_bad_data(make):
    torch.manual_seed(0)
    net, (inputs, labels), steps = make()
    batches = [
        (inputs.index_fill(0, torch.tensor(1), torch.nan) if i % 2 else inputs, labels) for i in range(2 * steps)
    ]
    model, guard = Timed(net, cross_entropy, lr=1e-5), AmpGuard(audit_every=0)
    fit(model, batches, "16-mixed", [guard])
    assert guard.status.skipped_batches == steps
    return median(model.clock.steps[3::2]) / healthy(model.clock, model.clock.steps)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return x + 0.01 * self.layer(x)


def deep(layers, gain):
    """With ``gain``, the fourth batch overflows the first layer's output: alone, or with every layer after it."""
    torch.manual_seed(0)
    first = [nn.Linear(16, 16)] + [nn.LayerNorm(16)] * (gain == "one")
    net = nn.Sequential(*first, *(Residual() for _ in range(layers)), nn.LayerNorm(16))
    batches = [torch.randn(8, 16) * (1e6 if gain and step == 3 else 1) for step in range(4 if gain else 20)]
    model = Timed(net, lambda net, x: F.l1_loss(net(x), x.sign()), lr=1e-5)
    guard = AmpGuard(audit_every=0)
    fit(model, batches, "16-mixed", [guard])
    assert bool(guard.fp32_modules) == bool(gain)
    return model.clock


def main():
    announce()
    print_row("measure", "value", header=True)
    clock = flan_t5()
    print_row("flan-t5-small: first NaN to a cured step", f"{clock.steps[0] / healthy(clock, clock.steps):.1f} steps")
    for make in (resnet18, mlp):
        print_row(f"{make.__name__}: a known bad-data fault again", f"{repeated_bad_data(make):.1f} steps")
    own = {}
    for layers in (100, 1000):
        clock = deep(layers, None)
        own[layers] = median(step - model for step, model in zip(clock.steps, clock.in_model, strict=True))
    print_row("1,000 layers against 100: time outside the model", f"{own[1000] / own[100]:.1f} times")
    for gain in ("one", "all"):
        replays = " and ".join(str(deep(layers, gain).forwards[-1] - 1) for layers in (100, 1000))
        print_row(
            f"replays at 100 and 1,000 layers, {'one layer overflows' if gain == 'one' else 'all overflow'}", replays
        )


if __name__ == "__main__":
    main()
