"""Run a recipe, once or in each of its variants."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig, OmegaConf, open_dict

from amp_recipes.incident import Incident, NumericsError
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from amp_recipes.recipes.building import build, build_model_and_data, build_trainer
from amp_recipes.recipes.errors import RecipeError, did_you_mean, inform, quoted
from amp_recipes.recipes.ledger import Ledger
from amp_recipes.recipes.settings import Settings
from amp_recipes.reporting.history import SIMULATED


@dataclass(frozen=True)
class Result:
    directory: Path
    metric: str | None
    score: float  # NaN if the run stopped, or has no metric
    steps: int  # of the optimizer; validation batches, where the run only evaluates
    lost_steps: int
    first_bad_loss: int | None
    incidents: Sequence[Incident]
    fp32_modules: Mapping[str, str]
    fault: Callback | None
    non_finite: Sequence[str]  # what was not finite at the end
    stop: Incident | None
    seconds: float
    cpu_seconds: float

    @property
    def has_score(self) -> bool:
        return not math.isnan(self.score) or self.metric in self.non_finite

    @property
    def failed(self) -> bool:
        return bool(self.non_finite) or self.stop is not None

    @property
    def ending(self) -> str:
        if self.stop:
            return "stopped"
        return "non-finite" if self.non_finite else "finite"


def run(settings: Settings, directory: Path) -> Result:
    ledger = Ledger()
    with _set_up_errors_in_short(ledger, settings.resume):
        seed_everything(settings.seed, workers=True, verbose=False)
        model, data = build_model_and_data(settings)
        guard = build("guard", settings.guard, Callback)
        fault = None if settings.fault_is_withheld else build("fault", settings.fault, Callback)
        trainer = build_trainer(settings, directory, settings.precision, [fault, guard, ledger])
        fitter = build_trainer(settings, directory, "32-true", []) if settings.fit_in_fp32 else trainer

        _leave_word_of(fault, directory)
        started = time.perf_counter()
        cpu_started = time.process_time()
        metrics: Mapping[str, float] = {}
        stop = None
        try:
            with fast_half_kernels() if settings.precision == "16-true" else nullcontext():
                if is_overridden("training_step", model) or not settings.fit_in_fp32:
                    fitter.fit(model, datamodule=data, ckpt_path=settings.resume)
                metrics = _evaluate(trainer, model, data)
        except NumericsError as error:
            stop = error.incident

    metric = settings.metric or next(iter(metrics), None)
    if metrics and metric not in metrics:
        raise RecipeError(f"metric: validation logs no {metric}. {did_you_mean(str(metric), metrics)}")
    return Result(
        directory=directory,
        metric=metric,
        score=metrics.get(str(metric), math.nan),
        steps=ledger.eval_batches if settings.fit_in_fp32 else ledger.steps,
        lost_steps=ledger.bad_eval_batches if settings.fit_in_fp32 else ledger.lost_steps,
        first_bad_loss=ledger.first_bad_loss,
        incidents=getattr(guard, "incidents", []),
        fp32_modules=getattr(guard, "fp32_modules", {}),
        fault=fault,
        non_finite=[*ledger.non_finite(model), *(name for name in metrics if not math.isfinite(metrics[name]))],
        stop=stop,
        seconds=time.perf_counter() - started,
        cpu_seconds=time.process_time() - cpu_started,
    )


def compare(config: DictConfig, directory: Path) -> dict[str, list[Result]]:
    """Run each variant with each seed, in a subdirectory of its own, and return the results by variant."""
    base = Settings.from_config(config)
    plan = [  # all checked before the first is run
        (name, _variant(config, name, seed))
        for seed in range(base.seed, base.seed + base.seeds)
        for name, changes in base.variants.items()
        if changes is not None
    ]
    results: dict[str, list[Result]] = {name: [] for name, _ in plan}
    for number, (name, settings) in enumerate(plan, start=1):
        inform(f"\nRun {number} of {len(plan)}: {name}, seed {settings.seed}")
        results[name].append(run(settings, directory / name / f"seed_{settings.seed}"))
    return results


def _variant(config: DictConfig, name: str, seed: int) -> Settings:
    variant = config.copy()
    with open_dict(variant):
        variant.seed = seed
        for key, value in config.variants[name].items():
            if key in ("guard", "fault"):  # another callback takes other options
                variant[key] = value
            else:
                OmegaConf.update(variant, key, value)
    return Settings.from_config(variant)


def _leave_word_of(fault: Callback | None, directory: Path) -> None:
    """The report must call a simulated fault simulated."""
    if fault is None:
        (directory / SIMULATED).unlink(missing_ok=True)
    else:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / SIMULATED).write_text(f"{fault}\n", encoding="utf-8")


def _evaluate(trainer: Trainer, model: LightningModule, data: LightningDataModule | None) -> Mapping[str, float]:
    if not is_overridden("validation_step", model):
        return {name: float(value) for name, value in trainer.callback_metrics.items()}
    by_loader = trainer.validate(model, datamodule=data, verbose=False)
    return {name: value for metrics in by_loader for name, value in metrics.items()}


@contextmanager
def _set_up_errors_in_short(ledger: Ledger, resume: str | None) -> Iterator[None]:
    """Shorten an error from before the first batch, which is about the settings. Later ones keep their traceback."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        if ledger.began:
            raise
        start = f"resume from {resume}" if resume else "start"
        raise RecipeError(f"the run could not {start}: {quoted(error)}") from error
