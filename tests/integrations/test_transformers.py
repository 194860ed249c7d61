"""`attach(trainer)`, on tiny real architectures. The overflows are simulated, by enlarging weights or inputs."""

import gc
import json
import math
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers

from amp_recipes import AmpGuard, NumericsError, attach, remove_pins
from tests.hosts.hugging_face import (
    LLAMA_PIN,
    PROJECTION,
    assert_equal,
    enlarge,
    images,
    llama,
    logged,
    make_sft_trainer,
    make_trainer,
    story,
    t5,
    texts,
    vit,
    weights,
)
from tests.reporting.scripted import Board

pytestmark = [
    pytest.mark.cpu_only("accelerate does not know the simulated device"),
    pytest.mark.usefixtures("fp16_as_on_cuda"),
]

PINNED, SKIPPED = ("precision", "pinned"), ("data", "skipped")
EVERY_OTHER_STEP = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def trainer_of(tmp_path):
    return partial(make_trainer, folder=tmp_path)


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], lora_dropout=0.1))


def checkpointed(model, *, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


SETUPS = {
    "fp16": (llama, {}),
    "accumulation and clipping": (llama, {"gradient_accumulation_steps": 3, "max_grad_norm": 0.1}),
    "no clipping, unfused": (llama, {"max_grad_norm": 0, "optim": "adamw_torch"}),
    "tied weights, label smoothing": (partial(llama, tied=True), {"label_smoothing_factor": 0.1}),
    "gradient checkpointing": (lambda **fault: checkpointed(llama(**fault)), {}),
    "reentrant checkpointing": (lambda **fault: checkpointed(llama(**fault), reentrant=True), {}),
    "LoRA, NEFTune": (lambda **fault: with_lora(llama(**fault)), {"neftune_noise_alpha": 0.1}),
    "LoRA on a half base": (lambda **fault: with_lora(llama(**fault).half()), {}),
}
WITHOUT_FP16 = {"bf16": (llama, {"fp16": False, "bf16": True}), "fp32": (llama, {"fp16": False})}


@pytest.mark.parametrize("setup", SETUPS | WITHOUT_FP16)
def test_a_healthy_run_equals_the_unguarded_one(trainer_of, setup):
    build, arguments = (SETUPS | WITHOUT_FP16)[setup]
    arguments = {"eval_strategy": "epoch", **arguments}
    (unguarded := trainer_of(build(), texts(), **arguments)).train()
    guard = attach(trainer := trainer_of(build(), texts(), **arguments))
    trainer.train()
    assert guard.incidents == []
    assert_equal(weights(trainer.model), weights(unguarded.model))
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert logged(trainer, name) == logged(unguarded, name)
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step > 0


@pytest.mark.parametrize("setup", SETUPS)
def test_an_overflow_is_pinned_and_the_run_follows_fp32(trainer_of, setup):
    build, arguments = SETUPS[setup]
    (reference := trainer_of(build(overflows=True).float(), texts(), fp16=False, **arguments)).train()
    guard = attach(trainer := trainer_of(build(overflows=True), texts(), **arguments))
    trainer.train()
    assert story(guard) == [PINNED] and LLAMA_PIN.startswith(
        guard.incidents[0].module.removeprefix("base_model.model.")
    )
    assert logged(trainer) == pytest.approx(logged(reference), rel=1e-3)
    assert logged(trainer, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=0.02)


def test_unguarded_that_overflow_changes_no_weight(trainer_of):
    (trainer := trainer_of(llama(overflows=True), texts())).train()
    assert_equal(weights(trainer.model), weights(llama(overflows=True)))


@pytest.mark.parametrize("fp16", [True, False], ids=["autocast", "alone"])
def test_half_weights_follow_fp32(trainer_of, fp16):
    (reference := trainer_of(llama(), texts(2) * 4, fp16=False)).train()
    guard = attach(trainer := trainer_of(llama().half(), texts(2) * 4, fp16=fp16))
    trainer.train()
    assert guard.incidents == [] and logged(reference)[-1] < 0.99 * logged(reference)[0]
    assert logged(trainer) == pytest.approx(logged(reference), rel=1e-3)
    assert logged(trainer, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=0.02)


@pytest.mark.parametrize(
    "precision", [{}, {"fp16": False, "bf16": True}, {"fp16": False}], ids=["fp16", "bf16", "fp32"]
)
def test_a_nan_batch_leaves_no_trace_and_the_scheduler_waits(trainer_of, precision):
    data = images(nan=[2])
    (without := trainer_of(vit(), data[:2] + data[4:], **precision, max_steps=4)).add_callback(StopAt(3))
    without.train()
    guard = attach(trainer := trainer_of(vit(), data, **precision))
    trainer.train()
    assert story(guard) == [SKIPPED] and "pixel_values" in guard.incidents[0].message
    assert trainer.lr_scheduler.last_epoch == 3
    assert_equal(weights(trainer.model), weights(without.model))


def test_a_skipped_batch_does_not_pull_the_logged_loss_down(trainer_of):
    attach(trainer := trainer_of(vit(), images(nan=[2, 6])))
    trainer.train()
    assert logged(trainer) == pytest.approx([math.log(2)] * 4, rel=0.1)


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def test_the_other_batches_of_an_accumulated_update_count(trainer_of):
    guard = attach(trainer := trainer_of(vit(), images(nan=[2, 4]), gradient_accumulation_steps=2))
    trainer.train()
    assert story(guard) == [SKIPPED] * 2 and trainer.lr_scheduler.last_epoch == 2
    assert all(0 < norm < math.inf for norm in logged(trainer, "grad_norm"))


def test_counters_reach_the_trainers_loggers_and_incidents_its_folder(trainer_of, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    attach(trainer := trainer_of(vit(), images(bright=[2], nan=[4]), report_to="tensorboard"))
    metrics = trainer.train().metrics
    assert logged(trainer, "amp/nonfinite_events") == [0, 1, 2, 2, 2]
    assert "epoch" in metrics  # which the Trainer adds to the dict that it logs
    (events,) = tmp_path.rglob("events.out.*")
    assert EventAccumulator(str(events)).Reload().Scalars("train/amp/skipped_batches")[-1].value == 1
    board = Board(events.parent)
    (_, pinned), (_, skipped) = board.texts("amp/incidents/")
    assert "fp16 overflow" in pinned and "holds NaN" in skipped and board.texts("amp/fp32_modules")
    assert board.events.Images("amp/headroom_by_layer")
    rows = [json.loads(line) for line in (tmp_path / "_amp_recipes" / "incidents.jsonl").read_text().splitlines()]
    assert [(row["step"], row["action"]) for row in rows] == [(1, "pinned"), (2, "skipped")]


@pytest.mark.parametrize("model", ["fp32", "half", "LoRA"])
def test_a_resumed_run_equals_an_unbroken_one(trainer_of, tmp_path, model):
    def start():
        faulty = llama(overflows=True, tied=True)
        built = faulty if model == "fp32" else faulty.half() if model == "half" else with_lora(faulty.half())
        trainer = trainer_of(built, texts(), fp16=model != "half", **EVERY_OTHER_STEP)
        return trainer, attach(trainer)

    unbroken, first = start()
    unbroken.train()
    resumed, second = start()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert story(second) == [PINNED] and second.fp32_modules == first.fp32_modules
    assert second.scaler.get_scale() == first.scaler.get_scale()
    assert_equal(weights(resumed.model), weights(unbroken.model))


@pytest.mark.parametrize("fp16", [True, False], ids=["fp16", "fp32"])
@pytest.mark.parametrize("guarded", ["before", "after"])
def test_a_checkpoint_passes_between_guarded_and_unguarded_runs(trainer_of, tmp_path, guarded, fp16):
    unbroken = trainer_of(llama(), texts(), fp16=fp16, **EVERY_OTHER_STEP)
    if guarded == "before":
        attach(unbroken)
    unbroken.train()
    resumed = trainer_of(llama(), texts(), fp16=fp16)
    if guarded == "after":
        attach(resumed)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_equal(weights(resumed.model), weights(unbroken.model))


def test_no_checkpoint_is_written_of_ruined_weights(trainer_of, tmp_path):
    class Ruin(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            optimizer.param_groups[0]["lr"] = math.inf if state.global_step == 1 else 1e-3

    attach(trainer := trainer_of(llama(), texts(), save_strategy="steps", save_steps=1, parts={"callbacks": [Ruin()]}))
    with pytest.raises(NumericsError):
        trainer.train()
    with pytest.raises(NumericsError):
        trainer.save_model()
    assert [path.parent.name for path in tmp_path.rglob("*.safetensors")] == ["checkpoint-1"]


def test_the_best_model_is_loaded_at_the_end_and_outlasts_the_guard(trainer_of, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    with attach(trainer := trainer_of(llama(overflows=True).half(), texts(), **best, **EVERY_OTHER_STEP)):
        trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2", dtype=torch.float16)
    assert_equal(weights(remove_pins(trainer.model)), weights(saved))


def test_a_saved_model_with_pins_keeps_its_class_name_and_loads_in_fp32(trainer_of, tmp_path):
    model = llama(overflows=True).half()
    attach(trainer := trainer_of(model, texts()))
    trainer.train()
    trainer.save_model()
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["architectures"], config["dtype"]) == (["LlamaForCausalLM"], "float32")


def test_an_evaluation_before_training_is_cured_and_its_pin_stays(trainer_of):
    expected = trainer_of(llama(overflows=True), texts(), fp16=False).evaluate()["eval_loss"]
    guard = attach(trainer := trainer_of(llama(overflows=True), texts()))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-3)
    trainer.train()
    assert [(incident.stage, incident.module) for incident in guard.incidents] == [("validate", LLAMA_PIN)]
    assert trainer.evaluate()["eval_loss"] < expected


def test_a_trainer_that_has_evaluated_can_still_be_guarded(trainer_of):
    trainer = trainer_of(llama(overflows=True), texts())
    assert math.isnan(trainer.evaluate()["eval_loss"])
    guard = attach(trainer)
    trainer.train()
    assert story(guard) == [PINNED] and trainer.lr_scheduler.last_epoch == 4


def test_a_second_call_of_train_goes_on_with_the_pins(trainer_of):
    guard = attach(trainer := trainer_of(llama(overflows=True).half(), texts()))
    first = trainer.train().training_loss
    assert trainer.train().training_loss < first and story(guard) == [PINNED]


@pytest.mark.parametrize("trained", [False, True], ids=["at once", "after training"])
def test_fp16_full_eval_is_cured(trainer_of, trained):
    losses = []
    for fp16 in (False, True):
        trainer = trainer_of(llama(overflows=True), texts(), fp16=fp16 and trained, fp16_full_eval=fp16)
        guard = attach(trainer)
        if trained:
            trainer.train()
        losses.append([trainer.evaluate()["eval_loss"], trainer.predict(texts()).metrics["test_loss"]])
    assert losses[1] == pytest.approx(losses[0], rel=2e-3) and story(guard) == [PINNED]
    assert trainer.model.lm_head.weight.dtype == torch.float16


def test_each_model_of_model_init_is_guarded_afresh(trainer_of):
    faults = iter([False, True, False])  # the Trainer makes one model for itself, and one for each run
    trainer = trainer_of(None, texts(), parts={"model_init": lambda: llama(overflows=next(faults))})
    guard = attach(trainer)
    trainer.train()
    assert guard.fp32_modules.keys() == {LLAMA_PIN} and trainer.lr_scheduler.last_epoch == 4
    trainer.train()
    assert guard.fp32_modules == {} and trainer.lr_scheduler.last_epoch == 4


def test_auto_find_batch_size_still_sees_a_lack_of_memory(trainer_of):
    def simulate_small_device(module, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model = llama(overflows=True)
    model.lm_head.register_forward_pre_hook(simulate_small_device)
    guard = attach(trainer := trainer_of(model, texts(), per_device_train_batch_size=3, auto_find_batch_size=True))
    trainer.train()
    assert story(guard) == [PINNED] and trainer.lr_scheduler.last_epoch == 4


def test_a_subclass_may_take_the_labels_out_of_its_batch(trainer_of):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)

    guard = attach(trainer := trainer_of(vit(), images(bright=[2]), kind=OwnLoss))
    trainer.train()
    assert story(guard) == [PINNED] and guard.incidents[0].module == PROJECTION


@pytest.mark.parametrize("labels", [True, False], ids=["with labels", "without"])
@pytest.mark.parametrize("half", [False, True], ids=["autocast", "half weights"])
def test_seq2seq_generates_what_fp32_does(trainer_of, half, labels):
    def predict(model, *, guarded=False, **precision):
        kinds = {"kind": transformers.Seq2SeqTrainer, "config": transformers.Seq2SeqTrainingArguments}
        trainer = trainer_of(model, texts(), **kinds, predict_with_generate=True, **precision)
        if guarded:
            attach(trainer)
        data = texts(4) if labels else [{"input_ids": text["input_ids"]} for text in texts(4)]
        return trainer.predict(data, max_new_tokens=3).predictions.tolist()

    def faulty():
        model = t5(overflows=True)
        enlarge({model.decoder.block[0].layer[1].EncDecAttention.o: 30})  # so that the input decides the output
        return model

    expected = predict(faulty(), fp16=False)
    assert predict(faulty().half() if half else faulty(), guarded=True, fp16=not half) == expected
    if half:
        assert predict(faulty().half(), fp16=False) != expected


def test_seq2seq_trains_and_generates_as_unguarded(trainer_of):
    kinds = {"kind": transformers.Seq2SeqTrainer, "config": transformers.Seq2SeqTrainingArguments}
    results = []
    for guarded in (False, True):
        trainer = trainer_of(t5(), texts(4), **kinds, predict_with_generate=True)
        if guarded:
            attach(trainer)
        trainer.train()
        output = trainer.predict(texts(4), max_new_tokens=3, do_sample=True)
        results.append((weights(trainer.model), output.predictions, output.label_ids, output.metrics["test_loss"]))
    assert_equal(*results)


def test_sft_trainer_is_unchanged_when_healthy(tmp_path):
    pytest.importorskip("trl")
    (unguarded := make_sft_trainer(llama(), tmp_path)).train()
    guard = attach(trainer := make_sft_trainer(llama(), tmp_path))
    trainer.train()
    assert guard.incidents == []
    assert_equal(weights(trainer.model), weights(unguarded.model))


def test_sft_trainer_is_cured_and_counts_a_replayed_batch_once(tmp_path):
    pytest.importorskip("trl")
    (reference := make_sft_trainer(with_lora(llama(overflows=True)), tmp_path, fp16=False)).train()
    guard = attach(trainer := make_sft_trainer(with_lora(llama(overflows=True)), tmp_path))
    trainer.train()
    assert story(guard) == [PINNED]
    for name in ("loss", "entropy", "num_tokens"):
        assert logged(trainer, name) == pytest.approx(logged(reference, name), rel=1e-3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(reference.evaluate()["eval_loss"], rel=1e-3)


def test_a_closed_guard_leaves_a_trainer_that_works(trainer_of):
    with attach(trainer := trainer_of(llama(), texts())):
        first = trainer.train().training_loss
    assert trainer.train().training_loss < first and not logged(trainer, "amp/nonfinite_events")


def test_data_parallel_is_refused_by_name(trainer_of):
    trainer = trainer_of(llama(), texts())
    trainer.args._n_gpu = 2  # it cannot start on a CPU
    with pytest.raises(ValueError, match=r"does not support nn\.DataParallel"):
        attach(trainer)


def test_an_optimizer_that_steps_inside_the_backward_pass_is_refused_by_name(trainer_of):
    with pytest.raises(ValueError, match="does not support optim='galore_adamw_layerwise'"):
        attach(trainer_of(llama(), texts(), optim="galore_adamw_layerwise"))


def test_the_lightning_callback_names_the_right_line(trainer_of):
    with pytest.raises(ValueError, match=r"attach\(trainer\)"):
        trainer_of(llama(), texts(), parts={"callbacks": [AmpGuard()]})


def test_attaching_twice_or_after_training_is_refused(trainer_of):
    attach(trainer := trainer_of(llama(), texts(2)))
    with pytest.raises(RuntimeError, match="has a guard already"):
        attach(trainer)
    (trainer := trainer_of(llama(), texts(2))).train()
    with pytest.raises(RuntimeError, match=r"before trainer\.train"):
        attach(trainer)


def test_train_ends_with_the_summary_and_closing_adds_none(trainer_of, caplog):
    guard = attach(trainer := trainer_of(llama(overflows=True), texts(2)))
    trainer.train()
    (said,) = (message for message in caplog.messages if message.startswith("The run had"))
    assert f'stay on the model: ["{LLAMA_PIN}"]' in said and "save_pretrained saves a model that loads" in said
    caplog.clear()
    guard.close()
    assert caplog.messages == []


def test_a_trainer_whose_guard_is_never_closed_is_freed(tmp_path):
    trainer = make_trainer(llama(), texts(2), tmp_path)
    attach(trainer)
    trainer.train()
    weight = weakref.ref(next(trainer.model.parameters()))
    del trainer
    gc.collect()
    gc.collect()  # what the guard's finalizer has let go of
    assert weight() is None


def test_after_training_the_model_may_be_in_a_loop_of_the_users_own(trainer_of):
    attach(trainer := trainer_of(llama(), texts(2)))
    trainer.train()
    weight = trainer.model.lm_head.weight
    before = weight.detach().clone()
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], 0.5).step()
    assert torch.equal(weight, before - 0.5)
