"""Run the doctor's checks, time a healthy step, and print a verdict and a block for a bug report."""

import argparse
import logging
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import metadata

import torch

from amp_recipes.doctor.faults import FAULTS, check_fault
from amp_recipes.doctor.finding import Finding, Grade, first_line
from amp_recipes.doctor.kernels import COMMON, LIMIT, REPORTED, check_kernel
from amp_recipes.doctor.overhead import measure_overhead
from amp_recipes.numerics.finite import HALF_DTYPES

_PACKAGES = ("amp-recipes", "lightning", "accelerate", "transformers")
_ON_A_CPU = "This was the CPU, where matmuls and convolutions in fp16 are emulated. It says nothing of any GPU."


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
        overhead = _section("The guard's overhead", (measure_overhead(device, dtype) for dtype in HALF_DTYPES))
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
