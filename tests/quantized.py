"""Tiny real models in bitsandbytes' and torchao's formats."""

import dataclasses
import tempfile

import torch
import transformers

from tests.hosts.hugging_face import VOCABULARY, enlarge

DOWN = "model.layers.1.mlp.down_proj"
ADAPTED_DOWN = f"base_model.model.{DOWN}.base_layer"


def four_bits(compute=torch.float16, **options):
    options = {f"bnb_4bit_{name}": value for name, value in {"quant_type": "nf4", **options}.items()}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=compute, **options)


def eight_bits(**options):
    return transformers.BitsAndBytesConfig(load_in_8bit=True, **options)


def qwen(*, overflows=False):
    """Unlike Llama, it has biases."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    if overflows:
        mlp = model.model.layers[1].mlp
        enlarge({mlp.up_proj: 1e3, mlp.down_proj: 3e4})
    return model


def quantized(model, config, dtype=torch.float32, *, repacks=False):
    """Load ``model`` as a user would. Unless it ``repacks``, a CPU evaluates 4 bits as a GPU does, not in bf16."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(folder, quantization_config=config, device_map="cpu", dtype=dtype)
    return loaded if repacks else as_on_a_gpu(loaded)


def as_on_a_gpu(model):
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def with_lora(model, *, prepares=True, checkpoints=False):
    import peft

    if prepares:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=checkpoints)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)).train()


def in_float8(model, recipe="tensorwise"):
    """A CPU has no float8 products, so torchao emulates them: the values are rounded, and multiplied in fp32."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "lm_head")
