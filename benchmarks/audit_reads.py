"""How often an audit waits for the device, and an estimate of what that costs on a fast GPU.

    python -m benchmarks.audit_reads

The models are real but narrow, on the simulated device, so nearly all of their time is the host's. The reads are
counted. Each is given the time that tests/simulated/clocks.py assumes for an H100, so their share is an estimate.
"""

import torch

from tests import simulated

simulated.load()  # before amp_recipes, which looks for an accelerator as it is imported

import torchvision  # noqa: E402
import transformers  # noqa: E402

from amp_recipes import Guard  # noqa: E402
from benchmarks.harness import announce, fast_kernels, print_row  # noqa: E402
from tests.simulated.clocks import A_READ, thread_ms  # noqa: E402


def resnet18():
    net, images = torchvision.models.resnet18(num_classes=10).to("sim:0"), torch.randn(4, 3, 32, 32).to("sim:0")
    return net, lambda: net(images).square().mean()


def gpt2():
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=48)).to("sim:0")
    tokens = torch.randint(64, (2, 16)).to("sim:0")
    return net, lambda: net(tokens, labels=tokens).loss


def second_audit(net, loss_of):
    """The first one also fills caches."""

    def forward_backward():
        with guard.autocast():
            loss = loss_of()
        loss.backward()

    with Guard(net, dtype=torch.bfloat16, audit_every=1) as guard, fast_kernels():
        guard.run(forward_backward)
        with simulated.counting() as usage:
            began = thread_ms()
            guard.run(forward_backward)
            spent = thread_ms() - began
    assert not guard.incidents
    return usage.reads, spent


def main():
    announce()
    print_row("model", "reads", "the host's time", "what the reads would add", header=True)
    for make in (resnet18, gpt2):
        torch.manual_seed(0)
        reads, spent = second_audit(*make())
        print_row(make.__name__, reads, f"{spent:.0f} ms", f"{reads * A_READ / spent:.0%}")


if __name__ == "__main__":
    main()
