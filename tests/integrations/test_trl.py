"""TRL's trainers under autocast, on tiny random models. The overflows are simulated, by enlarged weights."""

import copy

import pytest
from accelerate import Accelerator

from amp_recipes import attach
from tests.hosts.hugging_face import (
    LLAMA_PIN,
    assert_equal,
    enlarge,
    force_fp16,
    llama,
    logged,
    make_sft_trainer,
    make_trainer,
    story,
    texts,
    weights,
    word_tokenizer,
)

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.cpu_only("accelerate does not know the simulated device")
PINNED = ("precision", "pinned")
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])


@pytest.fixture(autouse=True, scope="module")
def accelerators_in_fp16(fp16_as_on_cuda):
    """A trainer prepares its reference as soon as it has made its Accelerator, which must be in fp16 by then."""

    def in_fp16(self, *args, **kwargs):
        original(self, *args, **kwargs)
        force_fp16(self)

    original = Accelerator.__init__
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Accelerator, "__init__", in_fp16)
        yield


def policy(*, lora, overflows=False):
    model = llama(overflows=overflows)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.0
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])) if lora else model


def words(tokens):
    return "".join(f" w{token}" for token in tokens.tolist())


def sft(model, folder, reference=None, **arguments):
    return make_sft_trainer(model, folder, max_steps=2, **arguments)


def dpo(model, folder, reference=None, **arguments):
    rows = [text["input_ids"] for text in texts(4)]
    pairs = [{"prompt": words(row[:2]), "chosen": words(row[2:4]), "rejected": words(row[4:])} for row in rows]
    reference = None if isinstance(model, peft.PeftModel) else reference or copy.deepcopy(model)
    parts = {"processing_class": word_tokenizer(), "ref_model": reference}
    data = datasets.Dataset.from_list(pairs)
    arguments = {"bf16": False, "max_steps": 2, **arguments}
    return make_trainer(model, data, folder, kind=trl.DPOTrainer, config=trl.DPOConfig, parts=parts, **arguments)


def grpo(model, folder, reference=None, **arguments):
    def sum_of_tokens(completion_ids, **_):
        return [sum(tokens) / 32 for tokens in completion_ids]

    if not isinstance(model, peft.PeftModel):  # it loads its reference from where the model came
        (reference or model).save_pretrained(folder / "reference")
        model.config.name_or_path = str(folder / "reference")
    data = datasets.Dataset.from_list([{"prompt": words(text["input_ids"][:3])} for text in texts(2)])
    parts = {"processing_class": word_tokenizer(), "reward_funcs": sum_of_tokens, "eval_dataset": None}
    arguments = {"bf16": False, "max_steps": 2, "beta": 0.1, "num_generations": 2, **arguments}
    arguments["max_completion_length"] = 2
    trainer = make_trainer(model, data, folder, kind=trl.GRPOTrainer, config=trl.GRPOConfig, parts=parts, **arguments)
    del trainer._get_train_sampler  # its own repeats each prompt
    return trainer


def trained(trainer):
    trainer.train()
    return trainer


@with_and_without_lora
@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_a_healthy_run_has_no_incident_and_is_unchanged(make, lora, tmp_path):
    unguarded = trained(make(policy(lora=lora), tmp_path))
    with attach(trainer := make(policy(lora=lora), tmp_path)) as guard:
        trainer.train()
    assert guard.incidents == []
    assert_equal(weights(trainer.model), weights(unguarded.model))
    assert logged(trainer, "num_tokens") == logged(unguarded, "num_tokens")


@with_and_without_lora
@pytest.mark.parametrize("overflows", [False, True], ids=["unpinned", "pinned"])
@pytest.mark.parametrize(("make", "names"), [(dpo, ["rewards/chosen", "rewards/rejected"]), (grpo, ["kl"])])
def test_a_policy_that_equals_its_reference_differs_by_exactly_zero(make, names, overflows, lora, tmp_path):
    with attach(trainer := make(policy(lora=lora, overflows=overflows), tmp_path, learning_rate=0.0)) as guard:
        trainer.train()
    assert story(guard) == [PINNED] * overflows
    assert [logged(trainer, name) for name in names] == [[0.0, 0.0]] * len(names)


@with_and_without_lora
@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_a_cured_batch_is_counted_once(make, lora, tmp_path):
    in_fp32 = trained(make(policy(lora=lora, overflows=True), tmp_path, fp16=False))
    with attach(trainer := make(policy(lora=lora, overflows=True), tmp_path)) as guard:
        trainer.train()
    assert story(guard) == [PINNED] and "more than once" not in guard.incidents[0].message
    assert logged(trainer, "num_tokens") == logged(in_fp32, "num_tokens")
    assert logged(trainer, "entropy") == pytest.approx(logged(in_fp32, "entropy"), rel=1e-2)


@pytest.mark.parametrize("make", [dpo, grpo])
def test_an_overflow_in_the_reference_is_cured_and_named(make, tmp_path):
    reference = policy(lora=False)
    mlp = reference.model.layers[1].mlp
    enlarge({mlp.gate_proj: 300, mlp.up_proj: 300, mlp.down_proj: 1e4})
    with attach(trainer := make(policy(lora=False), tmp_path, reference)) as guard:
        trainer.train()
    assert story(guard) == [PINNED] and guard.incidents[0].module == f"ref_model.{LLAMA_PIN}"
    assert guard.fp32_modules == {} and LLAMA_PIN in guard.fp32_modules_in(trainer.ref_model)
