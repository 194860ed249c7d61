"""What the guard uses of accelerate and transformers that they do not document. No guard runs here."""

import inspect
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from accelerate import Accelerator, DistributedType
from torch import nn

from amp_recipes.torch_hooks.patching import patch
from tests.hosts.hugging_face import (
    images,
    llama,
    logged,
    make_accelerator,
    make_trainer,
    run_loop,
    texts,
    vit,
)

pytestmark = [
    pytest.mark.cpu_only("accelerate does not know the simulated device"),
    pytest.mark.usefixtures("fp16_as_on_cuda"),
]


def count_calls(target, *names):
    """As the guard replaces them: on the object, so that a call which goes round it is missed."""
    calls = Counter()
    for name in names:
        patch(ExitStack(), target, name, lambda call, *a, _name=name, **k: (calls.update([_name]), call(*a, **k))[1])
    return calls


def test_on_a_gpu_fp16_is_native_amp_and_a_scaler():
    """Only its source can show that here. The tests force the same two attributes."""
    source = inspect.getsource(Accelerator.__init__)
    assert "self.native_amp = True" in source and "self.scaler = get_grad_scaler(" in source
    assert [make_accelerator(precision).native_amp for precision in ("no", "bf16")] == [False, True]


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_an_accelerator_scales_steps_and_saves_through_any_scaler_that_it_is_given(tmp_path, precision):
    accelerator = make_accelerator(precision)
    accelerator.scaler = torch.amp.GradScaler("cpu", enabled=False)
    names = ("scale", "step", "update", "state_dict", "load_state_dict")
    calls = count_calls(accelerator.scaler, *names)
    run_loop(accelerator, vit(), images(2))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert calls == Counter(names)


def test_the_scheduler_waits_when_the_scaler_does_not_call_the_optimizer():
    accelerator = make_accelerator()
    accelerator.scaler.step = lambda *_: None
    assert run_loop(accelerator, vit(), images(2)).last_epoch == 0 and accelerator.optimizer_step_was_skipped


def test_prepare_and_clipping_go_through_the_accelerators_own_methods():
    calls = count_calls(accelerator := make_accelerator("no"), "prepare_model", "unscale_gradients")
    run_loop(accelerator, vit(), images(2))
    assert calls == {"prepare_model": 1, "unscale_gradients": 1}


def test_what_is_prepared_is_marked_and_listed():
    accelerator, model = make_accelerator(), nn.Linear(1, 1)
    assert accelerator._optimizers == []
    model, prepared = accelerator.prepare(model, optimizer := torch.optim.SGD(model.parameters()))
    assert vars(model)["_is_accelerate_prepared"] and accelerator._optimizers == [prepared]
    assert prepared.optimizer is optimizer and prepared.scaler is accelerator.scaler
    assert prepared.step_was_skipped is False


def test_a_state_without_a_scaler_fails_to_load_by_the_name_of_that_file(tmp_path):
    make_accelerator("no").save_state(tmp_path)
    with pytest.raises(FileNotFoundError) as raised:
        make_accelerator().load_state(tmp_path)
    assert str(raised.value.filename).endswith("scaler.pt")


def test_the_refused_kinds_of_distribution_have_these_names():
    assert {"DEEPSPEED", "FSDP", "XLA", "MEGATRON_LM"} <= DistributedType.__members__.keys()


def test_the_trainer_goes_through_its_own_methods_and_its_accelerator(tmp_path):
    trainer = make_trainer(llama(), texts(2), tmp_path, save_strategy="epoch", eval_strategy="epoch")
    once = ("training_step", "prediction_step", "evaluation_loop", "save_model", "_save_scaler")
    calls, accelerator = count_calls(trainer, *once), trainer.accelerator
    inner = count_calls(accelerator, "prepare_model", "backward", "unscale_gradients")
    trainer.train()
    assert calls == Counter(once) and list(inner.values()) == [1, 1, 1] and trainer.accelerator is accelerator

    loads = []
    trainer._load_scaler = loads.append
    trainer.train(resume_from_checkpoint=True)
    assert loads == [str(tmp_path / "checkpoint-1")]


def test_the_trainer_would_log_a_nan_loss_as_zero(tmp_path):
    (trainer := make_trainer(vit(), images(2, nan=[0]), tmp_path)).train()
    assert trainer.args.logging_nan_inf_filter and logged(trainer) == [0]


def test_full_eval_casts_the_model_inside_the_evaluation_loop_and_outside_training(tmp_path):
    trainer = make_trainer(llama(), texts(2), tmp_path, fp16_full_eval=True, eval_strategy="epoch")
    seen = []

    def note(call, *args, **kwargs):
        seen.append((trainer.is_in_train, trainer.model.dtype))
        return call(*args, **kwargs)

    for name in ("evaluation_loop", "prediction_step"):
        patch(ExitStack(), trainer, name, note)
    trainer.train()
    trainer.evaluate()
    assert seen == [(True, torch.float32), (True, torch.float32), (False, torch.float32), (False, torch.float16)]


def test_the_trainer_calls_this_hook_of_a_callback_first(tmp_path):
    with pytest.raises(AttributeError, match="on_init_end"):
        make_trainer(llama(), texts(), tmp_path, parts={"callbacks": [object()]})
