"""Pins travel with a saved model, which also works for someone who knows nothing of them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from amp_recipes import Guard, attach, keep_in_fp32, load_pins, remove_pins, save_pins
from amp_recipes.precision.pins.modes import mode_of, pins_of
from tests.hosts.hugging_face import forget_accelerate
from tests.precision.test_serving import DOWN, TOKENS, X, assert_near, llama, nested, with_lora
from tests.toys import mlp, overflowing_mlp

pytestmark = pytest.mark.cpu_only("it saves and loads")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "pins_v1"


def pipeline():
    return SimpleNamespace(encoder=overflowing_mlp(), decoder=nested(), head=mlp(), steps=4)


def pins_by_part(pipe):
    return {name: pins_of(part) for name, part in vars(pipe).items() if mode_of(part)}


def test_a_loaded_model_computes_as_the_saved_one(tmp_path):
    saved = keep_in_fp32(overflowing_mlp(), {"": "own", "0": "all"}).half()
    assert save_pins(torch.compile(saved), tmp_path / "new") == str(tmp_path / "new" / "fp32_pins.json")
    assert torch.equal(load_pins(overflowing_mlp(), tmp_path / "new").half()(X), saved(X))


def test_the_folder_may_be_a_url():
    save_pins(keep_in_fp32(mlp(), ["0"]), "memory://pinned")
    assert pins_of(load_pins(mlp(), "memory://pinned")) == {"0": "all"}


def test_a_pipeline_gets_the_pins_of_each_part(tmp_path):
    saved = pipeline()
    keep_in_fp32(saved.encoder, ["0"])
    keep_in_fp32(saved.decoder, [])
    save_pins(saved, tmp_path)
    assert pins_by_part(load_pins(pipeline(), tmp_path)) == {"encoder": {"0": "all"}, "decoder": {}}
    assert pins_by_part(remove_pins(saved)) == {}


def test_the_first_format_loads():
    assert pins_by_part(load_pins(pipeline(), FIXTURE)) == {"encoder": {"": "own", "0": "all"}, "decoder": {}}


def test_the_parts_of_a_pipeline_may_have_saved_themselves(tmp_path):
    keep_in_fp32(llama(), [DOWN]).save_pretrained(tmp_path / "text")
    parts = load_pins({"text": llama(), "head": mlp()}, tmp_path)
    assert [pins_of(part) for part in parts.values()] == [{DOWN: "all"}, {}]


@pytest.mark.parametrize("path", ["decoder.9", "vae.0"])
def test_a_file_that_does_not_fit_is_refused_by_its_path_and_changes_nothing(path, tmp_path):
    content = {"format_version": 1, "fp32_modules": {"encoder.0": "all", path: "all"}, "parts": []}
    (tmp_path / "fp32_pins.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"no module '{path}'"):
        load_pins(pipe := pipeline(), tmp_path)
    assert pins_by_part(pipe) == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is damaged: Expecting"),
        ("[]", "is damaged"),
        ('{"format_version": 1}', "'fp32_modules' is missing"),
        ('{"format_version": 1, "fp32_modules": {"0": "half"}}', "must be 'own' or 'all'"),
        ('{"format_version": 2}', "format version 2.*Upgrade"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(text, message, tmp_path):
    (tmp_path / "fp32_pins.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_pins(mlp(), tmp_path)


def test_a_wrong_folder_or_model_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="Nothing is saved"):
        load_pins(mlp(), tmp_path / "absent")
    with pytest.raises(TypeError, match="got a str"):
        save_pins("model", tmp_path)


def test_a_model_that_needed_no_pin_is_saved_and_loaded_as_ever(tmp_path):
    Guard(model := llama().half()).close()
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="saved without pins"):
        loaded = load_pins(AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path)
    assert (loaded.dtype, mode_of(loaded)) == (torch.float16, None)


def test_pins_in_a_folder_below_the_given_one_are_pointed_out(tmp_path):
    model = mlp()
    keep_in_fp32(model, ["0"])
    save_pins(model, tmp_path / "net")
    (tmp_path / "incidents.jsonl").touch()
    with pytest.warns(UserWarning, match="nothing is pinned. If this model's are in .*net, pass that folder"):
        load_pins(mlp(), tmp_path)


def assert_loads_with_and_without_pins(folder):
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert_near(loaded(TOKENS).logits, llama()(TOKENS).logits)
    assert_near(load_pins(loaded, folder).half()(TOKENS).logits, llama()(TOKENS).logits)
    assert not remove_pins(loaded)(TOKENS).logits.isfinite().all()


def test_save_pretrained_leaves_the_model_in_half_precision(tmp_path):
    model = keep_in_fp32(llama(), [DOWN]).half()
    kind = type(model)
    model.save_pretrained(save_directory=tmp_path)
    assert (type(model), model.dtype, model.config.dtype) == (kind, torch.float16, None)
    assert_loads_with_and_without_pins(tmp_path)


def test_a_save_under_an_open_guard_has_the_pins_so_far(tmp_path):
    with Guard(model := llama()) as guard:
        guard.evaluate(torch.autocast("cpu", torch.float16)(model), TOKENS)
        model.save_pretrained(tmp_path)
    assert_loads_with_and_without_pins(tmp_path)


def test_a_trainers_adapter_is_saved_and_merged_while_its_guard_is_open(tmp_path, caplog, request):
    request.addfinalizer(forget_accelerate)
    arguments = TrainingArguments(tmp_path, max_steps=1, learning_rate=0.0, use_cpu=True, report_to=[])
    model = with_lora()
    model.get_submodule(f"base_model.model.{DOWN}").base_layer.weight.data.clamp_(-6e4, 6e4)
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    with torch.no_grad():
        model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").weight.mul_(1e4)
        exact = model.half().float()(TOKENS).logits
    trainer = Trainer(model.half(), arguments, train_dataset=data)
    with attach(trainer) as guard:
        trainer.train()
        assert guard.fp32_modules and "An adapter or a bare state_dict" in caplog.messages[-1]
        trainer.evaluate(data)
        trainer.save_model(tmp_path / "adapter")
        model.merge_and_unload().half().save_pretrained(tmp_path / "merged")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_near(loaded(TOKENS).logits, exact)
    assert not loaded.half()(TOKENS).logits.isfinite().all()
    assert_near(load_pins(loaded, tmp_path / "adapter")(TOKENS).logits, exact)
