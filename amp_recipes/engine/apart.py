"""Let each rank take by itself the micro-batches that DDP does not average, and bring the ranks together again.

A rank cures such a batch alone. It keeps its pins, but leaves the loss scale and the totals as the others have them.
A flag on the first check of the next batch that averages tells that there is news. The ranks share it when that batch
has run, or has failed, and so before the update. No healthy rank runs a batch again for another's sake.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from amp_recipes.audit.schedule import Audits
from amp_recipes.engine.carried import Carried
from amp_recipes.engine.step import Step, Work
from amp_recipes.incident import Action, Incident
from amp_recipes.run.setup import Setup
from amp_recipes.snapshot.gradients import multiply_gradients, widen_gradients


@dataclass
class _News:
    """What one rank has found alone.

    Attributes:
        retried: The numbers of the batches that it ran again.
        scale: The lowest loss scale that it needed.
        communicating: The kinds of step in which it has met a collective of the step's own after all.
    """

    skipped: int = 0
    retried: set[int] = field(default_factory=set)
    scale: float = float("inf")
    communicating: set[bool] = field(default_factory=set)


class Apart:
    """A kind of step goes alone once the ranks have seen it run together without any collective.

    A step's kind is just whether it begins with averaging on, since the ranks may call different functions.
    """

    def __init__(self, setup: Setup, *, carried: Carried, audits: Audits) -> None:
        self._setup = setup
        self._parallel = setup.parallel
        self._record = setup.record
        self._carried = carried
        self._audits = audits
        self._seen: set[bool] = set()
        self._communicating: set[bool] = set()
        self._news = _News()
        self._lowest_scale = float("inf")
        self._holds_back_pins = False
        self._alone_since: int | None = None  # the host's step

    def before_step(self, work: Work) -> bool:
        """Return whether a training step begins alone. All ranks get the same answer."""
        parallel = self._parallel
        if parallel.needs_rebuild and (parallel.ranks.size == 1 or parallel.is_sharded):  # after an evaluation
            parallel.rebuild(work.weights)
        if parallel.talks_before_forward:
            self._holds_back_pins |= parallel.hold_back_unshared_pins()
            return False
        has_updated = self._alone_since not in (None, self._setup.host.step)  # a loop may never average at all
        return work.syncs_gradients in self._seen - self._communicating and not has_updated

    @contextmanager
    def recovering(self, step: Step) -> Iterator[None]:
        """Go around a recovery. If the rank is alone in it, take back what must stay equal, and keep it as news."""
        if not step.is_alone:
            yield
            return
        record = self._record
        scale = step.loss_scale
        skipped = record.skipped_batches
        retried = record.retried_steps
        state = scale.state_dict() if scale else {}
        yield
        if not step.is_alone:
            return
        self._carried.has_news = True
        self._news.skipped += record.skipped_batches - skipped
        if record.retried_steps > retried:
            self._news.retried.add(record.batches)
        record.skipped_batches = skipped
        record.retried_steps = retried
        if scale is not None and scale.value != state["scale"]:
            self._news.scale = min(self._news.scale, scale.value)
            self._rescale_gradients(step, state["scale"] / scale.value)
            scale.load_state_dict(state)

    def after_step(self, step: Step) -> None:
        """A collective, if there is news or the kind of step is new. It raises if any rank has stopped."""
        if step.is_alone:
            return self._after_step_alone(step)
        self._alone_since = None
        if self._carried.heard_news:
            self.share()
        if (scale := step.loss_scale) is not None and self._lowest_scale < scale.value:
            self._rescale_gradients(step, self._lowest_scale / scale.value)
            scale.set(self._lowest_scale)
            self._setup.journal.note_scale(scale)
        self._lowest_scale = float("inf")
        if self._parallel.needs_rebuild:
            self._parallel.rebuild(step.gradients.weights)
        elif step.could_have_been_alone and step.began_syncing not in self._seen and self._can_rescale(step):
            self._seen.add(step.began_syncing)
            if any(step.ranks.gather(step.has_communicated)):
                self._communicating.add(step.began_syncing)

    def share(self, *, rebuilds: bool = False) -> bool:
        """Give every rank what the others found alone, and return whether pins were among it. A collective.

        Args:
            rebuilds: Whether no step is running, so that the wrapper can be put in order at once.
        """
        record = self._record
        ranks = self._parallel.ranks
        own: dict[str, Any] = {
            "news": self._news,
            "incidents": self._setup.journal.take_unshared(),
            "pins": (record.pinned(), self._holds_back_pins),
            "in_a_row": record.skipped_in_a_row.get(ranks.rank, 0),
            "outliers": record.gradients.outliers,
            "until_audit": record.until_audit,
            "reported": self._audits.reported,
            "ruined_by": record.ruined_by,
        }
        by_rank = ranks.gather(own)
        found = {key: [each[key] for each in by_rank] for key in own}
        self._news = _News()
        self._holds_back_pins = False
        self._carried.has_news = False
        self._carried.heard_news = False

        has_pins = any(pins != (found["pins"][0][0], False) for pins in found["pins"])
        for (modules, fields, without_tf32), _ in found["pins"] if has_pins else ():
            self._setup.precision.pin(modules, fields, without_tf32=without_tf32)
        self._take_totals(found)
        if rebuilds and any(ranks.gather(self._parallel.needs_rebuild)):
            self._parallel.rebuild(list(self._setup.state.tree.root.parameters()))
        self._setup.journal.publish_shared(_in_order([each for incidents in found["incidents"] for each in incidents]))
        return has_pins

    def _take_totals(self, found: dict[str, list[Any]]) -> None:
        record = self._record
        news: list[_News] = found["news"]
        record.skipped_batches += sum(each.skipped for each in news)
        record.retried_steps += len(set().union(*(each.retried for each in news)))
        in_a_row = zip(self._parallel.ranks.members, found["in_a_row"], strict=True)
        record.skipped_in_a_row = {rank: count for rank, count in in_a_row if count}
        record.gradients.agree_on_outliers(found["outliers"])
        record.until_audit = min(found["until_audit"])
        record.ruined_by = next(filter(None, found["ruined_by"]), None)
        self._audits.reported.update(*found["reported"])
        self._communicating.update(*(each.communicating for each in news))
        self._lowest_scale = min(self._lowest_scale, *(each.scale for each in news))

    def _after_step_alone(self, step: Step) -> None:
        attempt = step.current
        if self._alone_since is None:
            self._alone_since = step.number
        if step.has_communicated:
            self._news.communicating.add(step.began_syncing)
            self._carried.has_news = True
        if step.counted and attempt.losses and (any(attempt.losses) or not step.tolerated):
            self._carried.note_batch(step.batch_loss(sum(attempt.losses)), max(attempt.gradient_norms, default=0.0))
        step.counted = True  # on another rank, for all that this one knows

    def _can_rescale(self, step: Step) -> bool:
        """Whether a sum that a rank has made at a lower loss scale fits at the common one."""
        precision = self._setup.precision
        return step.loss_scale is None or not precision.half_weight_dtypes or precision.masters is not None

    def _rescale_gradients(self, step: Step, factor: float) -> None:
        if self._setup.precision.masters is not None:
            widen_gradients(step.gradients.weights)
        multiply_gradients(step.gradients.weights, factor)


def _in_order(incidents: list[Incident]) -> list[Incident]:
    """Put those of training in the order of their batches, and leave out those after a stop."""
    of_training = sorted((each for each in incidents if each.stage == "train"), key=lambda each: each.batch_index or 0)
    stops = [index for index, each in enumerate(of_training) if each.action is Action.STOPPED]
    return [each for each in incidents if each.stage != "train"] + of_training[: stops[0] + 1 if stops else None]
