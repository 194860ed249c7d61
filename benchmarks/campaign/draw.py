"""Draw a run and its fault. Each draw depends on the seed and its own number alone, so it can be repeated alone."""

import random
from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.campaign.hazards import FORMS
from benchmarks.campaign.models import ARCHITECTURES
from benchmarks.campaign.plan import HIGH_SCALE, LAYOUTS, PRECISIONS, SHARDED_PRECISIONS, Fault, Phase, Setup
from benchmarks.campaign.survey import Places

CAUSES = ("precision", "kernel", "transient", "data", "math", "state", "optimizer")
TWO_RANKS_EVERY = 10  # shares no factor with the number of causes, so each of them gets its turn


def draw(
    seed: int, number: int, places_of: Callable[[Setup], list[Places]], fsdp: int | None, zero: int | None = None
) -> tuple[Setup, Fault]:
    """``places_of`` answers for each rank, ``fsdp`` is the number of ranks of a sharded run, and ``zero`` its stage."""
    rng, cause = random.Random(f"{seed} {number}"), CAUSES[number % len(CAUSES)]
    precisions = SHARDED_PRECISIONS if fsdp else ("16-true", "bf16-true") if zero else PRECISIONS
    setup = Setup(
        architecture=rng.choice(list(ARCHITECTURES)),
        precision=rng.choice([name for name in precisions if (cause, name) != ("precision", "32-true")]),
        optimizer=rng.choice(["sgd", "adam"]),
        batches=rng.randint(3, 6),
        accumulation=rng.randint(1, 3),
        ranks=fsdp or (2 if zero or number % TWO_RANKS_EVERY == 0 else 1),
        missing_targets=rng.random() < 0.3,
        seed=rng.randrange(2**30),
        layout=rng.choice([name for name in LAYOUTS if name != "hybrid" or fsdp == 4]) if fsdp else None,
        zero=zero,
    )
    phase: Phase = "backward" if rng.random() < 0.5 else "forward"
    fault = Fault(
        cause,
        phase,
        module="",
        form="",
        batches=tuple(sorted(rng.sample(range(setup.batches), 2 if rng.random() < 0.25 else 1))),
        rank=rng.randrange(setup.ranks),
        value="inf" if rng.random() < 0.25 else "nan",
        spot=rng.randrange(10**6),
    )
    needs_update = zero and cause == "optimizer"  # DeepSpeed makes none while its scale is too high
    if setup.dtype == torch.float16 and rng.random() < 0.3 and not needs_update:
        setup = replace(setup, loss_scale=HIGH_SCALE)
    surveyed = Setup(setup.architecture, setup.precision, batches=1, ranks=fsdp or 1, layout="plain" if fsdp else None)
    if zero:
        surveyed = replace(surveyed, ranks=2, zero=zero)
    return setup, _placed(fault, setup, places_of(surveyed)[fault.rank if surveyed.ranks > 1 else 0], rng)


def _placed(fault: Fault, setup: Setup, places: Places, rng: random.Random) -> Fault:
    if fault.cause in ("kernel", "transient"):
        calls = [call for call in places.calls if call.phase == fault.phase]
        module = rng.choice(sorted({call.module for call in calls}))
        call = rng.choice([call for call in calls if call.module == module])
        return replace(fault, module=module, form=call.op, dtype=call.dtype, call=call.number, kept=call.kept)
    if fault.cause in ("precision", "math"):
        modules = [path for path, dtype in places.outputs.items() if fault.cause == "math" or dtype != torch.float32]
        in_fp16 = setup.dtype == torch.float16
        forms = [form for form in FORMS[fault.cause, fault.phase] if in_fp16 or "overflow" not in form]
        return replace(fault, module=rng.choice(modules), form=rng.choice(forms))
    if fault.cause == "data":
        field = "targets" if fault.phase == "backward" else rng.choice(["inputs", "inputs", "weights"])
        return replace(fault, module=ARCHITECTURES[setup.architecture][2] if field == "inputs" else "", form=field)
    if fault.cause == "state":
        name = rng.choice(places.weights + places.buffers)
        return replace(fault, phase="forward", module=name.rpartition(".")[0], form=name, batches=fault.batches[:1])
    name = rng.choice(places.weights)
    key = rng.choice(["", ":exp_avg_sq" if setup.optimizer == "adam" else ":momentum_buffer"])
    window_end = setup.window_of(fault.batches[0])[-1]
    return replace(fault, phase="update", module=name.rpartition(".")[0], form=name + key, batches=(window_end,))
