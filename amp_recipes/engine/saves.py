"""The checkpoints at the end of a run: one of healthy weights before a stop, and the last good one."""

from collections.abc import Callable
from dataclasses import replace

from amp_recipes.incident import Cause, NumericsError
from amp_recipes.run.host import Host
from amp_recipes.run.journal import Journal
from amp_recipes.run.setup import Setup
from amp_recipes.torch_hooks.patching import assigned

_BAD_WEIGHTS = (Cause.STATE, Cause.OPTIMIZER, Cause.DIVERGENCE)


def save_before_stop(setup: Setup, error: NumericsError, save: Callable[[], str | None]) -> None:
    """Add the path that ``save`` returns to the message."""
    record = setup.record
    incident = error.incident
    weights_are_bad = incident.cause in _BAD_WEIGHTS or record.ruined_by is not None or record.course.diverging
    if weights_are_bad or not setup.host.step:
        return
    try:
        with assigned(record, skipped_in_a_row={}):  # or the resumed run would be out of patience at once
            path = save()
    except Exception as failure:  # the stop is the error to raise
        sentence = f"The weights could not be saved: {type(failure).__name__}: {failure}"
    else:
        if path is None:
            return
        sentence = f"The weights from before the stop are saved in {path}."
    setup.journal.say(incident.step, sentence)
    error.incident = replace(incident, message=f"{incident.message}\n  {sentence}")
    error.args = (error.incident,)
    record.incidents[:] = [error.incident if each is incident else each for each in record.incidents]


def finish_checkpoints(host: Host, journal: Journal) -> None:
    """At the end of a run, drop the second name of the last good checkpoint, or say why it stays."""
    with journal.surviving("to the folder of checkpoints"):
        if path := host.checkpoints.finish():
            journal.say(host.step, f"the newest checkpoint may be bad. The last good checkpoint is {path}.")
