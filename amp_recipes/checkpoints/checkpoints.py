"""Which of a host's checkpoints is good, and a second name for it that the host's rotation cannot reach."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from amp_recipes.checkpoints import files
from amp_recipes.distributed.ranks import is_rank_zero
from amp_recipes.reporting.metrics import matrix_norms

_FOLDER = "before-divergence"
_PENDING = "pending"  # within it, for the moments between a healthy run's save and its next loss
_SUSPICIOUS_GROWTH = 3  # of a weight matrix, from one checkpoint to the next

Surviving = Callable[[str], AbstractContextManager[None]]


@dataclass
class _Saved:
    """One checkpoint.

    Attributes:
        folder: Where it would be kept.
        norms: Those of its weight matrices, by name.
        high: Whether the loss was high when it was saved, or right after.
        good: Whether its weights have given an ordinary loss.
        written: The files that the host wrote into its folder.
        overwritten: Whether ``path`` now holds something else.
        kept: Its second name. That is for ever once it is ``permanent``.
    """

    path: str
    folder: str
    step: int
    norms: dict[str, float]
    high: bool
    good: bool = False
    written: list[Path] = field(default_factory=list)
    overwritten: bool = False
    kept: str | None = None
    permanent: bool = False

    @property
    def is_in_place(self) -> bool:
        return not self.overwritten and files.exists(self.path)

    @property
    def is_kept(self) -> bool:
        return self.kept is not None and files.exists(self.kept)

    def has_outgrown(self, earlier: _Saved) -> bool:
        """Return whether a weight matrix has grown suspiciously: the only sign of a bad update until a loss follows."""
        pairs = ((norm, earlier.norms.get(name)) for name, norm in self.norms.items())
        return any(before and norm > _SUSPICIOUS_GROWTH * before for norm, before in pairs)


class Checkpoints:
    """Keeps the last good checkpoint from each save until a newer one is good. Only rank zero touches the files.

    Attributes:
        latest: The number of the latest checkpoint.
        stays: Tells whether the host will leave a path alone.
    """

    def __init__(self) -> None:
        self._saved: dict[int, _Saved] = {}
        self._judged = 0
        self.latest = 0
        self.stays: Callable[[str], bool] = lambda path: False

    @property
    def newest_path(self) -> str | None:
        return self._saved[self.latest].path if self._saved else None

    def has_step(self, step: int) -> bool:
        return bool(self._saved) and self._saved[self.latest].step == step

    def resumed_from(self, path: Any, model: nn.Module, *, step: int, high: bool, folder: str | None = None) -> None:
        """Note that ``model`` has just loaded ``path``, which would be kept in ``folder``, or else beside it."""
        if isinstance(path, str | os.PathLike):
            path = os.path.realpath(path) if os.path.islink(path) else path
            self._add(_describe(path, model, step=step, high=high, folder=folder))

    @contextmanager
    def saving(
        self,
        path: Any,
        model: nn.Module,
        *,
        step: int,
        high: bool,
        folder: str | None,
        one_file: bool,
        surviving: Surviving,
    ) -> Iterator[Any]:
        """Go around the host's writing of a checkpoint and its deleting of older ones. Yield the path to write to.

        With ``one_file``, rank zero writes a single file, and has done so when the block ends.
        """
        if not isinstance(path, str | os.PathLike):
            yield path
            return
        new = _describe(path, model, step=step, high=high, folder=folder)
        replaces = one_file and is_rank_zero() and files.can_replace(new.path)
        old = None
        if is_rank_zero():
            with surviving("a copy of the last good checkpoint"):
                old = self._protect(new, in_place=not replaces)
        before = files.stamps(new.path) if os.path.isdir(new.path) else {}
        try:
            with files.replacing(new.path) if replaces else nullcontext(path) as target:
                yield target
        except BaseException:
            if not replaces:
                self._note_overwritten(new.path)
            with surviving("the last good checkpoint back"):
                _put_back(old, failed=True)
            raise
        if os.path.isdir(new.path):
            new.written = [file for file, stamp in files.stamps(new.path).items() if before.get(file) != stamp]
        with surviving("the last good checkpoint back"):
            _put_back(old, failed=False)
        self._add(new)

    def judge(self, number: int, *, ordinary: bool) -> None:
        """Note whether the weights of checkpoint ``number`` gave an ordinary loss. Only their first one counts."""
        if number <= self._judged:
            return
        self._judged = number
        judged = self._saved[number]
        for saved in self._saved.values():
            if saved.step == judged.step and not (saved.good or saved.high):
                saved.good = ordinary
                saved.high = not ordinary
        if judged.good:
            for older in [each for each, saved in self._saved.items() if each < number and saved.step != judged.step]:
                _release(self._saved.pop(older))

    def distrust_unjudged(self) -> None:
        """Mark the latest checkpoint as bad unless it was judged: a loss after a rollback says nothing of it."""
        self.judge(self.latest, ordinary=False)

    def keep_for_good(self) -> str | None:
        """Return a path of the last good checkpoint that the rest of the run will leave alone."""
        saved = self._last_good()
        if saved is None or not is_rank_zero():
            return None
        if saved.is_in_place and self.stays(saved.path):
            return saved.path
        _keep(saved, pending=False)
        saved.permanent = True
        return saved.kept

    def last_good(self) -> str | None:
        """Return a path of the last good checkpoint, for a run that writes no more."""
        saved = self._last_good()
        return saved.path if saved is not None and saved.is_in_place else self.keep_for_good()

    def finish(self) -> str | None:
        """End the run. Return the path of a checkpoint that is kept because the newest may be bad."""
        saved = self._last_good()
        path = None
        if saved is not None and not (saved.permanent or saved.is_in_place):
            newest = self._saved[self.latest]
            if newest.high or newest.has_outgrown(saved) or not newest.is_in_place:
                path = self.keep_for_good()
        for each in self._saved.values():
            if each.good or not self._saved[self.latest].high or each.is_in_place:
                _release(each)
        return path

    def _add(self, new: _Saved) -> None:
        self._note_overwritten(new.path)
        self.latest += 1
        self._saved[self.latest] = new

    def _note_overwritten(self, path: str) -> None:
        for saved in self._saved.values():
            if not saved.overwritten and files.same(saved.path, path):
                saved.overwritten = True

    def _last_good(self) -> _Saved | None:
        """Return the first good checkpoint: all are from one step, and a host saves the one it overwrites last."""
        good = sorted((saved for saved in self._saved.values() if saved.good), key=lambda saved: saved.kept is None)
        return next((saved for saved in good if saved.is_kept or saved.is_in_place), None)

    def _protect(self, new: _Saved, *, in_place: bool) -> _Saved | None:
        """Return the checkpoint whose files were moved out of the way of ``new``, if any."""
        saved = self._last_good() or next((each for each in self._saved.values() if each.kept), None)
        if saved is None and new.high and self._saved and self._saved[self.latest].is_in_place:
            saved = self._saved[self.latest]  # the high loss after it may have been one bad batch's
        if saved is None:
            return None
        if new.high or new.has_outgrown(saved):
            _keep(saved, pending=False)
        elif saved.folder != new.folder:  # this save's rotation is in another folder
            return None
        elif saved.is_kept or files.has_room_for_another(saved.path):  # the host may need the room of the old one
            _keep(saved, pending=True)
        if not (in_place and saved.kept and saved.is_in_place and files.same(saved.path, new.path)):
            return None
        if not saved.written:  # the write would go through the link
            files.remove(saved.kept)
            files.copy(saved.path, saved.kept)
            return None
        for file in saved.written:
            file.unlink(missing_ok=True)
        return saved


def _describe(path: Any, model: nn.Module, *, step: int, high: bool, folder: str | None) -> _Saved:
    path = os.fspath(path).rstrip("/")
    if os.path.basename(path) in (".", ".."):
        path = os.path.abspath(path)
    folder = f"{folder or os.path.dirname(path) or '.'}/{_FOLDER}"
    return _Saved(path, folder, step, matrix_norms(model), high)


def _keep(saved: _Saved, *, pending: bool) -> None:
    """Give ``saved`` its second name. While nothing looks wrong that is ``pending``, and not worth a real copy."""
    name = os.path.basename(saved.path)
    waiting = f"{saved.folder}/{_PENDING}"
    if saved.is_kept:
        if not pending and saved.kept == f"{waiting}/{name}":
            target = files.unused(f"{saved.folder}/{name}")
            files.move(saved.kept, target)
            saved.kept = target
            files.remove_if_empty(waiting)
        return
    source = files.local(saved.path)
    if pending and (source is None or source.parent == files.local(waiting)):
        return
    if pending:
        files.remove(waiting)  # what a killed run has left
    target = f"{waiting}/{name}" if pending else files.unused(f"{saved.folder}/{name}")
    try:
        if files.link(saved.path, target):
            saved.kept = target
        elif not pending:
            files.copy(saved.path, target)
            saved.kept = target
    finally:
        _tidy(saved)


def _release(saved: _Saved) -> None:
    if saved.kept is not None and not saved.permanent:
        kept = saved.kept
        saved.kept = None  # first, since a removal that fails may leave half of it
        files.remove(kept)
        _tidy(saved)


def _tidy(saved: _Saved) -> None:
    files.remove_if_empty(f"{saved.folder}/{_PENDING}")
    files.remove_if_empty(saved.folder)


def _put_back(saved: _Saved | None, *, failed: bool) -> None:
    """Put back the files that the host has not written again; all of them, if its write has ``failed``."""
    if saved is None or saved.kept is None:
        return
    root = files.local(saved.path)
    assert root is not None
    for file in saved.written:
        kept = f"{saved.kept}/{file.relative_to(root)}"
        if files.exists(kept) and (failed or not file.exists()):
            file.unlink(missing_ok=True)
            if not files.link(kept, str(file)):
                files.copy(kept, str(file))
    saved.overwritten = not failed
