"""Switch the guard on for a whole process. The engine is imported only once the program uses a model."""

import atexit
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from amp_recipes.incident import Incident
from amp_recipes.launch.cli import place_for_logs
from amp_recipes.launch.patches import after_import, wrap_method

if TYPE_CHECKING:
    from amp_recipes.launch.watcher import Watcher

_OLDEST_TORCH = (2, 10)
_LIGHTNING_RUNS = ("fit", "validate", "test", "predict")
_TRAINERS = {  # the module of each Trainer, and the methods that get a guard
    "transformers.trainer": ("train",),
    "lightning.pytorch.trainer.trainer": _LIGHTNING_RUNS,
    "pytorch_lightning.trainer.trainer": _LIGHTNING_RUNS,
}

_open: list["ProcessGuard"] = []


def guard_process(*, explain: bool = False, log_dir: Any = None, **options: Any) -> "ProcessGuard":
    """Do for this process, as in a notebook, what ``amp-recipes run`` does for a program. It replaces an earlier call.

    Args:
        explain: Whether to change nothing, and only report.
        log_dir: For the logs and the pins. By default a new folder in ``_amp_recipes``, made at the first incident.
        options: Those of :class:`AmpGuard`.
    """
    from amp_recipes.run.options import with_every_ability

    with_every_ability("guard_process", options)
    return ProcessGuard({**options, "explain": explain, **place_for_logs(log_dir)})


def guard_once_torch_is_imported(settings: Mapping[str, Any]) -> None:
    def start(torch: Any) -> None:
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) >= _OLDEST_TORCH:
            ProcessGuard(settings)
        else:
            print(f"amp-recipes: torch {torch.__version__} is older than 2.10, so it runs unguarded.", file=sys.stderr)

    after_import(ExitStack(), "torch", start)


class ProcessGuard:
    """Guards every model of the process until it is closed. The pins stay."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        import torch

        from amp_recipes.torch_hooks import private_modules

        for earlier in list(_open):
            earlier.close()
        _open.append(self)
        self._settings = settings
        self._watcher: Watcher | None = None
        self._lock = threading.Lock()
        self._hooks = ExitStack()
        self._hooks.callback(_open.remove, self)
        self._hooks.callback(atexit.unregister, atexit.register(self._at_exit))
        self._hooks.enter_context(private_modules.intercepting_all_threads(self._on_call))
        # A step that is compiled as a whole shows no module call.
        wrap_method(self._hooks, torch.optim.Optimizer, "__init__", self._on_new_optimizer)
        after_import(self._hooks, "deepspeed.runtime.engine", self._wrap_engine)
        if not settings.get("explain"):
            for module, methods in _TRAINERS.items():
                after_import(self._hooks, module, partial(self._wrap_trainer, methods))

    @property
    def incidents(self) -> list[Incident]:
        return [] if self._watcher is None else list(self._watcher.reporter.incidents)

    def close(self) -> None:
        self._hooks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _at_exit(self) -> None:
        """It does not close, which would wait for a call in another thread."""
        if self._watcher is not None:
            self._watcher.reporter.sum_up()

    def _started(self) -> "Watcher":
        if self._watcher is None:
            from amp_recipes.launch.watcher import Watcher

            with self._lock:
                if self._watcher is None:
                    watcher = Watcher(self._settings)
                    self._hooks.callback(watcher.close)
                    self._watcher = watcher
        return self._watcher

    def _on_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        import torch

        from amp_recipes.torch_hooks.private_modules import call_module

        if torch.utils.data.get_worker_info() is not None:  # its modules are transforms
            return call_module(module, args, kwargs)
        return self._started().on_call(module, args, kwargs)

    def _on_new_optimizer(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._started().note_optimizer()
        original(*args, **kwargs)

    def _wrap_engine(self, module: Any) -> None:
        def make(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self._started().note_engine()
            original(*args, **kwargs)

        wrap_method(self._hooks, module.DeepSpeedEngine, "__init__", make)

    def _wrap_trainer(self, methods: tuple[str, ...], module: Any) -> None:
        def run(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._started().run_trainer(trainer, partial(original, trainer, *args, **kwargs))

        for name in methods:
            wrap_method(self._hooks, module.Trainer, name, run)
