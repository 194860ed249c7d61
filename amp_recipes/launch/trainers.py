"""Give a Lightning or transformers Trainer its full guard, for the length of one run."""

from collections.abc import Callable, Mapping
from typing import Any

from amp_recipes.incident import UsageError
from amp_recipes.integrations.hosted import class_names, lightning_names
from amp_recipes.integrations.transformers import TrainerGuard
from amp_recipes.launch.reporter import ProcessReporter, rank
from amp_recipes.run.support import UnsupportedSetup

_REFUSALS = (UnsupportedSetup, UsageError, ImportError)


def run_guarded(trainer: Any, run: Callable[[], Any], options: Mapping[str, Any], reporter: ProcessReporter) -> Any:
    """Call ``run``, a method of ``trainer``. If the guard refuses that Trainer, it runs without one."""
    in_host = _in_transformers if "transformers.Trainer" in class_names(trainer) else _in_lightning
    return in_host(trainer, run, options, reporter)


def _in_transformers(
    trainer: Any, run: Callable[[], Any], options: Mapping[str, Any], reporter: ProcessReporter
) -> Any:
    try:
        guard = TrainerGuard(trainer, options)
    except (*_REFUSALS, AttributeError) as refusal:  # another release may lack a method that the guard replaces
        _say_refused(reporter, refusal)
        return run()
    guard.on_refusal = lambda refusal: reporter.say_once(f"This Trainer runs as it is. {refusal}")
    guard.logs_counters = False  # the Trainer prints its log to standard output
    try:
        with guard:
            return run()
    finally:
        _keep(reporter, guard, trainer.model, "trainer.model")


def _in_lightning(trainer: Any, run: Callable[[], Any], options: Mapping[str, Any], reporter: ProcessReporter) -> Any:
    if any("amp_recipes.GuardCallback" in class_names(callback) for callback in trainer.callbacks):
        return run()
    if "DeepSpeedStrategy" in lightning_names(trainer.strategy):  # a refusal would come too late to start again
        reporter.say_once("This DeepSpeed Trainer runs as it is. To guard it, add AmpGuard() to its callbacks.")
        return run()
    first_step = trainer.global_step
    guard = None
    try:
        from amp_recipes.integrations.lightning.callbacks import AmpGuard

        guard = AmpGuard(**options)
        trainer.callbacks.insert(0, guard)
        return run()
    except _REFUSALS as refusal:
        if guard is not None and (isinstance(refusal, ImportError) or trainer.global_step != first_step):
            raise
        _say_refused(reporter, refusal)
    finally:
        if guard is not None:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not guard]
            _keep(reporter, guard, trainer.lightning_module, "model")
    return run()


def _say_refused(reporter: ProcessReporter, refusal: Exception) -> None:
    reporter.say_once(f"This Trainer gets no guard of its own, and is watched like a plain loop. {refusal}")


def _keep(reporter: ProcessReporter, guard: Any, model: Any, name: str) -> None:
    reporter.keep(guard.incidents, guard._record.history)
    if guard.fp32_modules and rank() == 0:
        reporter.save_pins(model, name, reporter.place_for_pins(name))
