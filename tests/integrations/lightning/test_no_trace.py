"""After a run, however it ends, nothing of the guard but the model's pins stays in torch, Lightning or the Trainer."""

import sys
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn

from amp_recipes import AmpGuard, NumericsError, remove_pins
from tests.integrations.lightning.models import (
    Net,
    TwoOptimizers,
    assert_same,
    each_guard,
    fit,
    loader,
    make_batches,
    make_trainer,
)
from tests.toys import DEVICE

EVENTFUL = {1: "overflow", 2: "nan", 3: "glitch"}


def is_ours(value):
    while isinstance(value, partial):
        value = value.func
    owner = getattr(value, "__module__", None) if callable(value) else None
    return isinstance(owner, str) and owner.startswith("amp_recipes")


def patched_objects(trainer, *, running=False):
    """The attributes that hold the guard's code, in all that can be reached from the Trainer through Lightning."""
    if not running and trainer.lightning_module is not None:
        remove_pins(trainer.lightning_module)
    found, seen, queue = [], set(), [("trainer", trainer)]
    while queue:
        path, holder = queue.pop()
        for name, value in enumerate(holder) if isinstance(holder, list) else vars(holder).items():
            inside = isinstance(value, list | nn.Module) or type(value).__module__.startswith(
                ("lightning", "torch.optim", "torch.amp", "amp_recipes.integrations.lightning.cpu_fp16")
            )
            if is_ours(value) or (isinstance(value, nn.Module) and "_pin_mode" in vars(type(value))):
                found.append(f"{path}.{name}")
            elif inside and id(value) not in seen and (isinstance(value, list) or hasattr(value, "__dict__")):
                seen.add(id(value))
                queue.append((f"{path}.{name}", value))
        if isinstance(holder, nn.Module):
            queue.append((path, list(holder.children())))
            found += [f"a hook of {path}" for name, hooks in vars(holder).items() if name.endswith("_hooks") and hooks]
    # A weights-only save calls no callback, so this one stays to add the pins and the masters.
    return [path for path in found if not path.endswith("trainer.save_checkpoint")]


def global_state():
    namespaces = [torch, torch.autograd, torch.Tensor, nn.Module, L.Trainer, L.LightningModule]
    hooks = {
        name: len(value) for name, value in vars(sys.modules[nn.Module.__module__]).items() if name.endswith("_hooks")
    }
    return {
        "patched": [name for namespace in namespaces for name, value in vars(namespace).items() if is_ours(value)],
        "module hooks": hooks,
        "modes": torch._C._len_torch_dispatch_stack(),
        "autocast": [(torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in ("cpu", DEVICE.type)],
        "default dtype": torch.get_default_dtype(),
        "autograd": (torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.autograd.is_multithreading_enabled()),
    }


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    before = global_state()
    yield
    assert global_state() == before


def test_the_search_finds_the_patches_of_a_running_guard():
    found = []
    looking = LambdaCallback(on_train_epoch_end=lambda trainer, _: found.extend(patched_objects(trainer, running=True)))
    fit(Net(), make_batches(EVENTFUL), AmpGuard(), looking)
    assert {"_make_closure", "optimizer_step", "validation_step"} <= {path.rpartition(".")[2] for path in found}


@each_guard
@pytest.mark.parametrize("model", [Net, TwoOptimizers])
def test_nothing_stays_after_a_run(make_guard, model):
    trainer, model, batches = make_trainer(make_guard(), WeightAveraging()), model(), loader(make_batches(EVENTFUL))
    for run in (partial(trainer.fit, val_dataloaders=batches), partial(trainer.test, verbose=False), trainer.predict):
        run(model, batches)
        assert patched_objects(trainer) == []


@pytest.mark.parametrize(("precision", "model"), [("16-true", Net), ("16-mixed", TwoOptimizers)])
@pytest.mark.parametrize(
    "hook",
    [
        "setup",
        "on_fit_start",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_validation_batch_end",
        "on_fit_end",
    ],
)
def test_nothing_stays_after_an_exception_in_a_hook(precision, model, hook):
    def fail(trainer, *_, **__):
        if hook in ("setup", "on_fit_start") or guard.fp32_modules:
            raise OSError("from a hook")

    trainer = make_trainer(guard := AmpGuard(), LambdaCallback(**{hook: fail}), precision=precision)
    model = model()
    with pytest.raises(OSError, match="from a hook"):
        trainer.fit(model, loader(make_batches(EVENTFUL)), loader(make_batches()))
    assert patched_objects(trainer) == []
    assert len({weight.dtype for weight in model.parameters()}) == 1
    assert [weight.shape for weight in model.parameters()] == [weight.shape for weight in Net().parameters()]


def test_nothing_stays_after_a_stop_and_the_trainer_can_run_without_the_guard():
    trainer, model = make_trainer(guard := AmpGuard(stop_on_incident=True)), Net()
    with pytest.raises(NumericsError):
        trainer.fit(model, loader(make_batches(EVENTFUL)))
    assert patched_objects(trainer) == []
    trainer.callbacks.remove(guard)
    assert not trainer.predict(model, loader(make_batches(EVENTFUL)))[1].isfinite().all()


@pytest.mark.parametrize("replay", [1, 2, 3])
def test_ctrl_c_in_a_replay_leaves_nothing_and_no_update(replay):
    class Interrupted(Net):
        def training_step(self, batch, batch_idx):
            replays.extend([batch_idx] * guard.replaying)
            if len(replays) == replay:
                raise KeyboardInterrupt
            return self.loss(batch)

    replays, guard, model = [], AmpGuard(), Interrupted()
    trainer = make_trainer(guard)
    with pytest.raises(SystemExit):
        trainer.fit(model, loader(make_batches(EVENTFUL)))
    assert (patched_objects(trainer), guard.replaying) == ([], False)
    assert_same(model.state_dict(), fit(Net(), make_batches(count=1)))


def test_nothing_stays_after_an_exception_under_the_tuner():
    trainer, model = make_trainer(AmpGuard()), Net()
    model.lr = 0.1
    with pytest.raises(KeyError):
        Tuner(trainer).lr_find(model, loader(make_batches({1: "overflow", 2: "bug"})))
    assert patched_objects(trainer) == []


def test_nothing_stays_after_a_refusal():
    trainer = make_trainer(AmpGuard(fp32_modules=["wide", "no_such_module"]))
    with pytest.raises(ValueError, match="no_such_module"):
        trainer.fit(Net(), loader(make_batches()))
    assert patched_objects(trainer) == []
