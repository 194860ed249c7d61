"""What fp16 costs on a CPU: forward and backward in fp32, under torch's own fp16 autocast, and under CpuFp16.

Run it with `python benchmarks/cpu_fp16.py`. It takes CPU time on one thread, and the median of interleaved rounds.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torchvision
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from torch import Tensor, nn

from amp_recipes.integrations.lightning.cpu_fp16 import CpuFp16


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


class Recurrent(nn.LSTM):
    def forward(self, steps: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(steps)[0]


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-18": (torchvision.models.resnet18, (8, 3, 64, 64)),
    "VGG16-BN, first 7 convolutions": (lambda: torchvision.models.vgg16_bn().features[:23], (2, 3, 64, 64)),
    "ShuffleNet v2 x0.5": (torchvision.models.shufflenet_v2_x0_5, (8, 3, 64, 64)),
    "Transformer, 4 layers": (transformer, (4, 128, 256)),
    "LSTM, 2 layers": (lambda: Recurrent(256, 256, 2), (32, 16, 256)),
    "MLP, 64 wide": (lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.LayerNorm(64), nn.Linear(64, 8)), (32, 64)),
}


def seconds_per_step(plugin: Precision, model: nn.Module, batch: Tensor) -> float:
    plugin.connect(model, [], [])  # as a Trainer does at the start of a run
    try:
        steps, start = 0, time.process_time()
        while time.process_time() - start < 0.3:
            model.zero_grad()
            with plugin.train_step_context():
                loss = model(batch).float().square().mean()
            loss.backward()
            steps += 1
        return (time.process_time() - start) / steps
    finally:
        plugin.teardown()


def cost(plugin: Precision, model: nn.Module, batch: Tensor, rounds: int) -> str:
    try:
        ratios = [
            seconds_per_step(plugin, model, batch) / seconds_per_step(Precision(), model, batch) for _ in range(rounds)
        ]
    except RuntimeError as error:  # torch's own fp16 LSTM needs instructions that many CPUs lack
        print(f"{type(plugin).__name__}: {error}", file=sys.stderr)
        return "raises"
    return f"{statistics.median(ratios):.1f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error(f"--rounds must be at least 1, but got {rounds}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, one thread\n")
    print("| model | input | fp32 | torch's fp16 autocast | `CpuFp16` |\n| --- | --- | --- | --- | --- |")
    for name, (build, shape) in MODELS.items():
        model, batch = build(), torch.randn(shape)
        seconds_per_step(Precision(), model, batch)  # warm up
        fp32 = seconds_per_step(Precision(), model, batch)
        native = cost(MixedPrecision("16-mixed", "cpu"), model, batch, rounds)
        ours = cost(CpuFp16(), model, batch, rounds)
        size = "x".join(map(str, shape))
        print(f"| {name} | {size} | {fp32 * 1e3:.3g} ms | {native} | {ours} |", flush=True)


if __name__ == "__main__":
    main()
