"""Run the doctor's checks, time a healthy step, and print a verdict and a block for a bug report."""

import argparse
import copy
import logging
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import metadata

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from amp_recipes.doctor.faults import FAULTS, check_fault
from amp_recipes.doctor.finding import Finding, Grade, first_line
from amp_recipes.doctor.kernels import COMMON, LIMIT, REPORTED, check_kernel
from amp_recipes.loop.guard import Guard

_PACKAGES = ("amp-recipes", "lightning", "accelerate", "transformers")
_ON_A_CPU = "This was the CPU, where matmuls and convolutions in fp16 are emulated. It says nothing of any GPU."
_WARM_UP = 3
_NAME = "a transformer's step in fp16"


def main(arguments: Sequence[str]) -> int:
    """Run the checks, and return the exit status: 1 if one failed."""
    parser = argparse.ArgumentParser(
        "amp-recipes doctor", description="Check half precision and the guard on a device."
    )
    parser.add_argument("--device", type=_device, help="such as cuda:1 or cpu; by default the accelerator, if any")
    chosen = parser.parse_args(arguments).device
    device = chosen or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    environment = _environment(device)
    print(*environment, sep="\n")
    with _guard_silenced(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        print(f"\nErrors are against fp32, in the dtype's epsilons. More than {LIMIT:g} fails.")
        kernels = _section("Shapes reported to fail on GTX 16xx cards", (check_kernel(op, device) for op in REPORTED))
        kernels += _section("Common ops, with their gradients", (check_kernel(op, device) for op in COMMON))
        faults = _section("One simulated fault of each cause", (check_fault(fault, device) for fault in FAULTS))
        overhead = _section("The guard's overhead", map(measure_overhead, [device]))
    findings = [*kernels, *faults, *overhead]
    verdict = _verdict(kernels, [*faults, *overhead])
    if device.type == "cpu":
        verdict.append(_ON_A_CPU)
    totals = f"Passed: {_passed(kernels)} kernels, {_passed(faults)} simulated faults"
    notable = [finding for finding in findings if finding.grade is not Grade.OK or finding in overhead]
    print("\nVerdict", *(f"  {sentence}" for sentence in verdict), sep="\n")
    print("\nFor a bug report, paste this:\n", "```", *environment, totals, *notable, "```", sep="\n")
    return int(any(finding.grade is Grade.FAILED for finding in findings))


def _device(name: str) -> torch.device:
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch's ways to lack a back end
        raise argparse.ArgumentTypeError(f"torch cannot use {name!r} here. {first_line(error)}") from error
    return torch.device(name)


def _environment(device: torch.device) -> list[str]:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return [", ".join(versions), platform.platform(), f"Device {device}: {_hardware(device)}"]


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()}, {capability}, {torch.get_num_threads()} thread(s)"
    if device.type != "cuda":
        return "torch gives no details of this kind of device"
    card = torch.cuda.get_device_properties(device)
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return (
        f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.1f} GiB, "
        f"{toolkit}, cuDNN {torch.backends.cudnn.version()}"
    )


def _section(title: str, findings: Iterable[Finding]) -> list[Finding]:
    """Print each finding as it comes, so that a crash of the device shows where it was, and return them."""
    print(f"\n{title}", flush=True)
    done = []
    for finding in findings:
        print(f"  {finding}", flush=True)
        done.append(finding)
    return done


def _passed(findings: Sequence[Finding]) -> str:
    return f"{sum(finding.grade is Grade.OK for finding in findings)} of {len(findings)}"


def _verdict(kernels: Sequence[Finding], guarded: Sequence[Finding]) -> list[str]:
    grades = [finding.grade for finding in kernels]
    sentences = []
    if wrong := grades.count(Grade.FAILED):
        sentences.append(
            f"{wrong} kernel(s) gave wrong results on this device. Try another build of torch, or a newer driver. "
            "Where such a kernel gives NaN, the guard runs its module in fp32."
        )
    if missing := grades.count(Grade.NOT_RUN):
        sentences.append(f"{missing} kernel(s) raised an error in fp16 or bf16, and so were not checked.")
    if not sentences:
        sentences.append("Every half-precision kernel that was tried agrees with fp32.")
    if failed := sum(finding.grade is Grade.FAILED for finding in guarded):
        return [*sentences, f"The guard failed {failed} check(s) on this device. Please report that."]
    return [*sentences, "The guard named and handled every simulated fault."]


@contextmanager
def _guard_silenced() -> Iterator[None]:
    """Silence the guard, whose messages of simulated faults would read as real ones."""
    log = logging.getLogger("amp_recipes")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def measure_overhead(device: torch.device, *, steps: int = 30) -> Finding:
    """Time guarded and unguarded steps in turn, so that whatever else the machine does slows both alike."""
    width, layers, batch = (512, 6, 16) if device.type == "cuda" else (128, 2, 8)
    try:
        torch.manual_seed(0)
        blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers))
        model = nn.Sequential(*blocks).to(device)
        x = torch.randn(batch, width // 2, width).to(device)
        twin = copy.deepcopy(model)
        with Guard(model) as guard:
            # On a CPU the guard's kernels and rules for autocast hold for the process, so for the twin too.
            autocast = partial(torch.autocast, device.type, torch.float16, cache_enabled=device.type != "cpu")
            guarded = _timed_step(model, guard.scaler, guard.autocast, guard.protect)
            unguarded = _timed_step(twin, GradScaler(device.type), autocast, lambda function: function)
            times = [(guarded(x), unguarded(x)) for _ in range(_WARM_UP + steps)][_WARM_UP:]
    except Exception as error:  # the other checks may still tell something
        return Finding(_NAME, Grade.FAILED, f"raised {first_line(error)}")
    if guard.incidents:
        return Finding(_NAME, Grade.FAILED, f"a healthy run had an incident: {guard.incidents[0].message}")
    low, middle, high = statistics.quantiles((ours / theirs - 1 for ours, theirs in times), n=4)
    usual = 1000 * statistics.median(theirs for _, theirs in times)
    detail = f"{middle:+.1%} on {usual:.0f} ms (the median of {steps} steps; quartiles {low:+.1%} and {high:+.1%})"
    return Finding(_NAME, Grade.OK, detail)


def _timed_step(
    model: nn.Module, scaler: GradScaler, autocast: Callable, protect: Callable
) -> Callable[[Tensor], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    @protect
    def forward_backward(x: Tensor) -> None:
        with autocast():
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()

    def step(x: Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        forward_backward(x)
        scaler.step(optimizer)
        scaler.update()
        x[0, 0, 0].item()  # waits for the device
        return time.perf_counter() - start

    return step
