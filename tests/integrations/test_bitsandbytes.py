"""QLoRA and quantized inference, through transformers, PEFT and bitsandbytes. The overflows are simulated."""

import copy
import math
import pickle
from weakref import WeakSet

import pytest
import torch
import transformers
from lightning.pytorch.plugins import BitsandbytesPrecision

from amp_recipes import (
    AmpGuard,
    Guard,
    NumericsError,
    attach,
    cure,
    diagnose,
    guard_process,
    keep_in_fp32,
    load_pins,
    remove_pins,
    save_pins,
)
from amp_recipes.engine import session
from amp_recipes.precision.pins.modes import pins_of
from tests import toys
from tests.hosts.hugging_face import assert_equal, enlarge, logged, make_trainer, story, texts
from tests.quantized import ADAPTED_DOWN, DOWN, as_on_a_gpu, eight_bits, four_bits, quantized, qwen, with_lora
from tests.toys import Toy, mlp, regression

pytestmark = [
    pytest.mark.cpu_only("bitsandbytes has no kernels for the simulated device"),
    pytest.mark.usefixtures("fp16_as_on_cuda"),
    pytest.mark.filterwarnings("error::UserWarning:amp_recipes"),
]
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
TOKENS = torch.stack([text["input_ids"] for text in texts(2)])

# The format, the dtype of the other weights, the options of `with_lora`, and the Trainer's.
IN_BF16 = {"fp16": False, "bf16": True}
SETUPS = {
    "as in the paper": lambda: (
        four_bits(use_double_quant=True),
        FP16,
        {"checkpoints": True},
        {"optim": "paged_adamw_8bit", "gradient_accumulation_steps": 2},
    ),
    "not prepared": lambda: (four_bits(quant_type="fp4"), FP16, {"prepares": False}, {}),
    "stored in fp16": lambda: (four_bits(quant_storage=FP16), FP32, {}, {"optim": "adamw_8bit"}),
    "no autocast": lambda: (four_bits(), FP32, {}, {"fp16": False}),
    "stored in bf16": lambda: (four_bits(BF16, quant_storage=BF16), BF16, {"prepares": False}, IN_BF16),
    "bf16, prepared": lambda: (four_bits(BF16, quant_storage=BF16), BF16, {"checkpoints": True}, IN_BF16),
    "8 bits": lambda: (eight_bits(), FP16, {"checkpoints": True}, {}),
}


def slow_but(*quick, among=SETUPS):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in among]


def trainer_for(setup, folder, *, overflows=False, **arguments):
    config, dtype, lora, its_arguments = SETUPS[setup]()
    model = with_lora(quantized(qwen(overflows=overflows), config, dtype), **lora)
    return make_trainer(model, texts(), folder, **{**its_arguments, **arguments})


def as_bytes(model):
    return {name: value.flatten().view(torch.uint8).clone() for name, value in model.state_dict().items()}


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits.float()


@pytest.mark.parametrize("setup", slow_but("as in the paper", "8 bits"))
def test_a_healthy_run_equals_the_unguarded_one(setup, tmp_path):
    unguarded = trainer_for(setup, tmp_path, eval_strategy="steps", eval_steps=1)
    unguarded.train()
    trainer = trainer_for(setup, tmp_path, eval_strategy="steps", eval_steps=1)
    with attach(trainer) as guard:
        trainer.train()
    assert guard.incidents == []
    assert (logged(trainer), logged(trainer, "eval_loss")) == (logged(unguarded), logged(unguarded, "eval_loss"))
    assert_equal(as_bytes(trainer.model), as_bytes(unguarded.model))


@pytest.mark.parametrize("setup", slow_but("as in the paper", among=list(SETUPS)[:4]))
def test_an_overflow_is_pinned_and_the_run_follows_the_one_that_computes_in_fp32(setup, tmp_path):
    unguarded = trainer_for(setup, tmp_path, overflows=True, logging_nan_inf_filter=False)
    unguarded.train()
    assert not any(map(math.isfinite, logged(unguarded)))

    exact = trainer_for(setup, tmp_path, overflows=True, fp16=False)
    keep_in_fp32(exact.model, [""])
    exact.train()
    trainer = trainer_for(setup, tmp_path, overflows=True)
    with attach(trainer) as guard:
        trainer.train()
    assert (guard.incidents[0].module, set(story(guard))) == (ADAPTED_DOWN, {("precision", "pinned")})
    assert "over fp16's 65504" in guard.incidents[0].message
    assert guard.status.fp32_share == pytest.approx(0.09, abs=0.02)
    assert logged(trainer) == pytest.approx(logged(exact), rel=0.01)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_its_adapter_takes_the_pins_along(tmp_path):
    import peft

    def train(resume_from=None):
        saving = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 1, "optim": "adamw_torch"}
        trainer = trainer_for("as in the paper", tmp_path, overflows=True, **saving)
        with attach(trainer):
            trainer.train(resume_from_checkpoint=resume_from)
        return trainer.model

    unbroken = train()
    assert_equal(as_bytes(train(str(tmp_path / "checkpoint-2"))), as_bytes(unbroken))

    unbroken.save_pretrained(tmp_path / "adapter")
    base = quantized(qwen(overflows=True), four_bits(use_double_quant=True), FP16)
    served = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert not logits(served).isfinite().any()
    load_pins(served, tmp_path / "adapter")
    torch.testing.assert_close(logits(served), logits(unbroken), atol=0.02, rtol=0)
    assert logits(served.merge_and_unload()).isfinite().all()  # a merge quantizes anew


@pytest.mark.parametrize("storage", [pytest.param(torch.uint8, marks=pytest.mark.slow), FP16])
def test_cure_pins_a_4_bit_layer_for_good(storage, tmp_path):
    def load(compute=FP16):
        return quantized(qwen(overflows=True), four_bits(compute, quant_storage=storage), compute)

    model = load()
    exact = logits(load(FP32))
    torch.testing.assert_close(cure(logits, model), exact, atol=0.02, rtol=0)
    assert DOWN in pins_of(model)

    save_pins(model, tmp_path)
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), load_pins(load(), tmp_path)):
        torch.testing.assert_close(logits(same), exact, atol=0.02, rtol=0)
    model.save_pretrained(tmp_path / "model")
    without_pins = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map="cpu")
    torch.testing.assert_close(logits(as_on_a_gpu(without_pins)), exact, atol=0.02, rtol=0)

    assert not logits(remove_pins(model)).isfinite().any()
    assert_equal(as_bytes(model), as_bytes(load()))


def test_a_layer_that_repacks_its_weight_in_a_failed_call_stays_sound():
    """On a CPU with AVX-512, the first evaluation gives the weight and its scales another layout."""

    def load(compute):
        return quantized(qwen(overflows=True), four_bits(compute, use_double_quant=True), compute, repacks=True)

    torch.testing.assert_close(cure(logits, load(FP16)), logits(load(FP32)), atol=0.05, rtol=0)


def test_an_8_bit_layer_that_no_pin_reaches_is_named_with_the_way_out():
    def load(**options):
        model = qwen()
        enlarge({model.model.layers[1].mlp.up_proj: 3e4, model.model.layers[1].mlp.gate_proj: 1e3})
        return quantized(model, eight_bits(llm_int8_threshold=0.0, **options), FP16)

    with pytest.raises(NumericsError, match=r"(?s)Linear8bitLt.*8-bit layer.*llm_int8_skip_modules") as caught:
        cure(logits, load())
    assert (caught.value.incident.cause, caught.value.incident.module) == ("precision", DOWN)
    assert cure(logits, load(llm_int8_skip_modules=["lm_head", DOWN])).isfinite().all()


@pytest.mark.parametrize("config", [four_bits, eight_bits])
def test_a_diagnosis_leaves_a_quantized_model_as_it_was(config):
    model = with_lora(quantized(qwen(overflows=True), config()))
    before = as_bytes(model)

    def step():
        with torch.autocast("cpu", FP16):
            return model(TOKENS, labels=TOKENS).loss

    assert diagnose(model, step).module == ADAPTED_DOWN
    assert_equal(as_bytes(model), before)


@pytest.mark.slow
def test_a_quantized_reference_model_gets_the_models_pins():
    model, reference = (with_lora(quantized(qwen(overflows=True), four_bits())).eval() for _ in range(2))

    def distance():
        with guard.autocast():
            return (model(TOKENS).logits - reference(TOKENS).logits).abs().max()

    with Guard(model, dtype=FP16) as guard, torch.no_grad():
        assert guard.evaluate(distance) == 0
    assert pins_of(reference) == pins_of(model) != {}


@pytest.mark.parametrize("mode", ["nf4-dq", pytest.param("int8", marks=pytest.mark.slow)])
def test_lightnings_plugin_trains_as_without_the_guard(mode):
    def train(*guard):
        model = Toy(mlp(), regression(3), optimizer=lambda model: torch.optim.SGD(model.net[2].parameters(), 0.1))
        model.net[2].half()
        fitting = toys.trainer(*guard, precision="32-true")
        # A Trainer takes this plugin only with a GPU, though its layers run on a CPU too.
        fitting.strategy.precision_plugin = BitsandbytesPrecision(mode, FP16, ignore_modules={"net.2"})
        fitting.fit(model)
        return model

    guarded = train(guard := AmpGuard(master_weights=False))
    assert guard.incidents == [] and "bit" in type(guarded.net[0]).__mro__[1].__name__
    assert_equal(as_bytes(guarded), as_bytes(train()))


def test_the_launcher_cures_a_qlora_loop_that_is_not_edited(tmp_path, monkeypatch):
    def program(compute=FP16):
        model = with_lora(quantized(qwen(overflows=True), four_bits(compute)), checkpoints=True)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        losses = []
        for _ in range(3):
            with torch.autocast("cpu", FP16, enabled=compute == FP16):
                losses.append(model(TOKENS, labels=TOKENS).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).tolist()

    monkeypatch.setattr(session, "_training", WeakSet())  # other tests may have left their guards open
    with guard_process(log_dir=tmp_path) as guard:
        losses = program()
    assert [incident.module for incident in guard.incidents] == [ADAPTED_DOWN]
    assert losses == pytest.approx(program(FP32), rel=0.01)


def test_scales_that_are_not_finite_are_blamed_on_their_weight():
    model = quantized(qwen(), four_bits(), FP16)
    model.get_submodule(DOWN).weight.quant_state.absmax[3] = math.nan
    with pytest.raises(NumericsError, match=f"{DOWN}.weight was not finite"):
        cure(logits, model)
