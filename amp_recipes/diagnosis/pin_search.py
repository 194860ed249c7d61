"""Find the smallest part of a model that must run in fp32 for a step to be healthy."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from amp_recipes.diagnosis.inspection import names_half_precision
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.replay import Replayable, replay
from amp_recipes.numerics.module_tree import Scope, ancestors, merge_pins
from amp_recipes.tracing.meter import FP16_MAX

WHOLE_MODEL: Mapping[str, Scope] = {"": "all"}
_MOST_FOLLOWED = 8  # beyond that, one fp32 run finds all the overflows at once
_MOST_HALF_ONLY = 3  # classes of modules whose kernels refuse fp32
_MOST_PRUNING_TRIALS = 24  # in each pass; what is left untried stays pinned


def own_pins(paths: Iterable[str]) -> dict[str, Scope]:
    return dict.fromkeys(paths, "own")


class PinSearch:
    """The search for one failed step. ``trial`` says how the step is run, pins aside.

    Attributes:
        half_only: The modules that cannot be pinned, since they raise in fp32, as FlashAttention does.
    """

    def __init__(self, step: Replayable, trial: Trial) -> None:
        self._step = step
        self._trial = trial
        self._widest = WHOLE_MODEL
        self.half_only: list[str] = []

    def follow(self, failure: Outcome) -> dict[str, Scope] | None:
        """Pin the culprit, then the module that fails next, and so on. It takes no more memory than the cure will."""
        paths: list[str] = []
        in_fp32 = [path for path, scope in self._step.pins.mapping.items() if scope != "no_float8"]
        for _ in range(_MOST_FOLLOWED):
            origin = failure.origin
            if origin is None or not origin.pinnable or origin.site.module in (None, *paths, *in_fp32):
                return None
            paths.append(origin.site.module or "")
            failure = self._run(own_pins(paths), trace=True)
            if failure.ok:
                return self.prune(paths, self._heals, needed=paths[-1:])
        return None

    def in_fp32(self, failure: Outcome) -> Outcome:
        """Trace the step with as much of the model in fp32 as will run in it."""
        modules = self._step.pins.tree.modules
        reference = self._run(WHOLE_MODEL, trace=True)
        for _ in range(_MOST_HALF_ONLY):
            origin = reference.origin
            refuses_fp32 = reference.error not in (None, failure.error) and names_half_precision(reference.error or "")
            if not refuses_fp32 or origin is None or origin.site.module in (None, "", *self.half_only):
                break
            kind = type(modules[origin.site.module or ""])
            self.half_only += [path for path, module in modules.items() if type(module) is kind]
            self._widest = own_pins(path for path in modules if path not in self.half_only)
            reference = self._run(self._widest, trace=True)
        return reference

    def narrow_down(self, failure: Outcome, reference: Outcome) -> dict[str, Scope]:
        """Find the pins from ``reference``, a sound run in fp32. That finds upstream rounding, and long chains."""
        too_large = [p for p, peak in reference.peaks.items() if peak > FP16_MAX and p in failure.half_modules]
        for candidates in (too_large, dict.fromkeys([*reference.peaks, *failure.peaks])):
            paths = [path for path in candidates if path not in self.half_only]
            if paths and self._heals(paths):
                return self.prune(paths, self._heals)
        return self.widen(failure) or dict(self._widest)

    def widen(self, failure: Outcome) -> dict[str, Scope] | None:
        """Pin the culprit with its children, or the first of its ancestors that cures the step, short of the root."""
        culprit = (failure.origin.site.module if failure.origin else None) or ""
        for path in (culprit, *ancestors(culprit)):
            if path and path in self._step.pins.tree.modules and self._run({path: "all"}).ok:
                return {path: "all"}
        return None

    def with_reruns(self, pins: dict[str, Scope]) -> dict[str, Scope]:
        """Add the modules that a backward pass without autocast runs again in fp32, so that both their runs agree."""
        traced = self._run(pins, trace=True)
        wider = merge_pins(pins, self.simplest([path for path in traced.peaks if path in traced.rerun_in_fp32]))
        return wider if wider != pins and self._run(wider).ok else pins

    def prune(
        self, paths: Sequence[str], passes: Callable[[Sequence[str]], bool], needed: Sequence[str] = ()
    ) -> dict[str, Scope]:
        """Drop the pins that ``passes`` can do without: those that hold the most weights first."""
        kept = list(paths)
        weights = {path: self._step.pins.own_weights(path) for path in paths}
        optional = sorted((path for path in paths if path not in needed), key=lambda path: -weights[path])
        # The same module of each repeated block tends to share a fate, which keeps a deep model's search short.
        alike: dict[str, list[str]] = {}
        for path in optional:
            alike.setdefault(re.sub(r"\d+", "", path), []).append(path)
        refused: list[list[str]] = [[]]
        for groups in (list(alike.values()), [[path] for path in optional]):
            pending = [[group for group in groups if group[0] in kept]]
            for _ in range(_MOST_PRUNING_TRIALS):
                if not pending:
                    break
                dropped = pending.pop()
                gone = {path for group in dropped for path in group}
                rest = [path for path in kept if path not in gone]
                if gone and rest not in refused and passes(rest):
                    kept = rest
                    continue
                refused.append(rest)
                if len(dropped) > 1:
                    pending += [dropped[len(dropped) // 2 :], dropped[: len(dropped) // 2]]
        return self.simplest(kept)

    def _heals(self, paths: Sequence[str]) -> bool:
        return self._run(own_pins(paths)).ok

    def _run(self, pins: Mapping[str, Scope], *, trace: bool = False) -> Outcome:
        return replay(self._step, replace(self._trial, pins=pins, trace=trace))

    def simplest(self, paths: Sequence[str]) -> dict[str, Scope]:
        """Say "all" where a module is pinned with all its children, or has none."""
        pinned = set(paths)
        return merge_pins({p: "all" if pinned.issuperset(self._step.pins.tree.subtree(p)) else "own" for p in paths})
