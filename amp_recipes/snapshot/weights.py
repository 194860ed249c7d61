"""Which weights are watched for a write in every step. A large frozen model is looked at only now and then."""

from amp_recipes.snapshot.scan import Changes, Part
from amp_recipes.torch_hooks import private_tensors

_FEW_FROZEN = 64  # up to so many, all are watched
_LOOK_EVERY = 16  # steps


class Weights:
    """A frozen weight is *quiet* until it is seen to change, within a step or between two.

    Args:
        moved: The names of those that were seen to. It is added to, and outlasts this object.

    Attributes:
        watched: All but the quiet ones.
        written: Those that a step has written to, and which are therefore copied.
    """

    def __init__(self, parts: list[Part], changes: Changes, moved: set[str]) -> None:
        self.all = parts
        self._changes = changes
        self._moved = moved
        self._steps = 0
        frozen = [part for part in parts if not part.value.requires_grad]
        self.quiet = frozen if len(frozen) > _FEW_FROZEN else []
        self._sort()

    def begin_step(self) -> None:
        self._steps += 1
        has_news = len(self._changes.written) != self._changes_seen
        if has_news or self._steps % _LOOK_EVERY == 0:
            self.look()
        if has_news:
            self._sort()

    def look(self) -> list[str]:
        """Return the names of the quiet weights that have changed since the last look. They are watched from now on."""
        stamps = zip(self.quiet, self._stamps, private_tensors.stamps(self._quiet_tensors), strict=True)
        moved = [part.name for part, before, now in stamps if now != before]
        if moved:
            self._moved.update(moved)
            self._sort()
        return moved

    def _sort(self) -> None:
        changes = self._changes
        self._changes_seen = len(changes.written)
        self.quiet = [part for part in self.quiet if part.name not in self._moved and part.name not in changes.depths]
        self._quiet_tensors = [part.value for part in self.quiet]
        self._stamps = private_tensors.stamps(self._quiet_tensors)
        quiet = {part.name for part in self.quiet}
        self.watched = [part for part in self.all if part.name not in quiet]
        self.written = [part for part in self.watched if (part.name, part.value.shape) in changes.written]
