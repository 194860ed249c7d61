"""What cannot work is refused before the first step. None of these set-ups can run on a CPU, so the plugins and
strategies that need another package are made without their constructors, and CUDA graphs are never captured."""

import lightning as L
import pytest
import torch
from lightning.pytorch import plugins, strategies

from amp_recipes import AmpGuard, LossScaling
from tests.integrations.lightning.models import Net, each_guard, fit, loader, make_batches, make_trainer
from tests.integrations.lightning.test_compile import in_place, method, part, whole

pytestmark = pytest.mark.cpu_only("these runs end before the model is on a device")


def bare(kind):
    return object.__new__(kind)


@each_guard
@pytest.mark.parametrize("name", ["FSDPStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"])
def test_a_strategy_that_shards_or_runs_elsewhere_is_refused(make_guard, name):
    trainer = make_trainer(guard := make_guard(), precision="32-true")
    trainer._accelerator_connector.strategy = bare(getattr(strategies, name))
    with pytest.raises(ValueError, match=f"does not support {name}.*strategy='ddp'"):
        guard.setup(trainer, Net(), "fit")


@each_guard
@pytest.mark.parametrize(
    "name",
    ["TransformerEnginePrecision", "XLAPrecision", "DeepSpeedPrecision", "FSDPPrecision"],
)
def test_a_plugin_with_layers_or_steps_of_its_own_is_refused(make_guard, name):
    trainer = make_trainer(guard := make_guard(), precision="32-true")
    trainer.strategy.precision_plugin = bare(getattr(plugins, name))
    with pytest.raises(ValueError, match=f"does not support {name}.*'16-mixed'"):
        guard.setup(trainer, Net(), "fit")


@pytest.mark.parametrize("compiled", [whole, part, in_place, method])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"triton.cudagraphs": True}},
        {"backend": "cudagraphs"},
    ],
)
def test_cuda_graphs_are_refused(compiled, options):
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(ValueError, match=r"does not support CUDA graphs.*mode='default'"),
    ):
        make_trainer(AmpGuard()).fit(compiled(Net(), **options), loader(make_batches()))


def test_the_mode_that_the_refusal_offers_is_accepted():
    with torch.compiler.set_stance("force_eager"):
        fit(whole(Net(), mode="max-autotune-no-cudagraphs"), make_batches({1: "nan"}), guard := AmpGuard())
    assert len(guard.incidents) == 1


def test_half_weights_under_a_grad_scaler_are_refused_without_masters():
    with pytest.raises(ValueError, match=r"fp16 weights.*Add MasterWeights"):
        fit(Net().half(), make_batches(), LossScaling())


def test_a_strategy_that_would_leave_the_guard_off_is_refused():
    class Terse(strategies.SingleDeviceStrategy):
        def setup(self, trainer):
            self.setup_optimizers(trainer)

    with pytest.raises(ValueError, match=r"does not support Terse.*super\(\).setup"):
        fit(Net(), make_batches(), AmpGuard(), strategy=Terse())


def test_a_guard_that_is_added_too_late_is_never_silently_off():
    guard = AmpGuard()
    adding = L.pytorch.callbacks.LambdaCallback(on_fit_start=lambda trainer, *_: trainer.callbacks.append(guard))
    with pytest.raises(ValueError, match=r"added after.*callbacks="):
        fit(Net(), make_batches(), adding)


def test_a_guard_from_configure_callbacks_works_in_each_run():
    class Guarded(Net):
        def configure_callbacks(self):
            return AmpGuard()

    trainer, model = make_trainer(), Guarded()
    trainer.fit(model, loader(make_batches({1: "overflow"})))
    assert trainer.predict(model, loader(make_batches({0: "overflow"})))[0].isfinite().all()
