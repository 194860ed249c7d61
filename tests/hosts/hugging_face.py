"""Tiny real architectures, and accelerate and transformers' Trainer in fp16 on a CPU."""

from contextlib import contextmanager

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from amp_recipes.numerics.cpu.cuda_policy import cuda_autocast_policy
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from tests.toys import DEVICE

ON_CPU = DEVICE.type == "cpu"
VOCABULARY = 32
LLAMA_PIN = "model.layers.1.mlp.down_proj"
PROJECTION = "vit.embeddings.patch_embeddings.projection"


def forget_accelerate():
    """It keeps the precision and the ranks for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextmanager
def like_cuda():
    try:
        with cuda_autocast_policy(), fast_half_kernels():
            yield
    finally:
        forget_accelerate()


@contextmanager
def on_device():
    """Have accelerate and transformers take the simulated device for a GPU, if it is loaded."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_CPU:
            patch.setenv("ACCELERATE_TORCH_DEVICE", str(DEVICE))
            patch.setattr("accelerate.accelerator.get_grad_scaler", lambda *_: torch.amp.GradScaler(DEVICE.type))
            patch.setattr("torch.accelerator.empty_cache", lambda: None)
            patch.setattr("torch.accelerator.random.get_rng_state", torch.sim.get_rng_state)
            patch.setattr("accelerate.accelerator.is_bf16_available", lambda *_: True)
            patch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        yield


def force_fp16(accelerator):
    """What `Accelerator.__init__` does on a GPU, and leaves out on a CPU."""
    if accelerator.mixed_precision == "fp16":
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=256.0)
    return accelerator


def make_accelerator(precision="fp16", **options):
    forget_accelerate()
    return force_fp16(Accelerator(cpu=True, mixed_precision=precision, **options))


def make_trainer(model, data, folder, *, kind=transformers.Trainer, config=None, parts=None, **arguments):
    """``parts`` are further arguments of the Trainer, and the rest those of its ``config``."""
    forget_accelerate()
    defaults = {
        "fp16": True,
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = (config or transformers.TrainingArguments)(str(folder), **{**defaults, **arguments})
    trainer = kind(model=model, args=args, train_dataset=data, **{"eval_dataset": data, **(parts or {})})
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    force_fp16(trainer.accelerator)
    return trainer


def llama(*, overflows=False, tied=False):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=tied,
    )
    model = transformers.LlamaForCausalLM(config)
    if overflows:
        mlp = model.model.layers[1].mlp
        enlarge({mlp.gate_proj: 300, mlp.up_proj: 300, mlp.down_proj: 1e4})
    return model


def t5(*, overflows=False):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    if overflows:
        dense = model.encoder.block[0].layer[1].DenseReluDense
        enlarge({dense.wi: 300, dense.wo: 1000})
    return model


def vit():
    """Its first layer overflows on a bright image."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4
    )
    model = transformers.ViTForImageClassification(config)
    enlarge({model.get_submodule(PROJECTION): 100})
    return model


def enlarge(factors):
    """A simulated fault: the weights still fit fp16, and the last layer's output does not."""
    for layer, factor in factors.items():
        layer.weight.data *= factor


def texts(count=8):
    tokens = torch.randint(3, VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def images(count=8, *, bright=(), nan=()):
    pixels = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(1))
    pixels[list(bright)] *= 3e4
    pixels[list(nan), 0, 0, 0] = torch.nan
    return [{"pixel_values": image, "labels": index % 2} for index, image in enumerate(pixels)]


def word_tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0")
    splitting = tokenizers.Tokenizer(words)
    splitting.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=splitting, **special)


def make_sft_trainer(model, folder, **arguments):
    import datasets
    import trl

    data = datasets.Dataset.from_dict({"input_ids": [text["input_ids"].tolist() for text in texts()]})
    parts = {"processing_class": word_tokenizer()}
    arguments = {"bf16": False, **arguments}
    return make_trainer(model, data, folder, kind=trl.SFTTrainer, config=trl.SFTConfig, parts=parts, **arguments)


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def logged(trainer, name="loss"):
    return [row[name] for row in trainer.state.log_history if name in row]


def story(guard):
    return [(incident.cause, incident.action) for incident in guard.incidents]


def run_loop(accelerator, model, data, guard=None, *, lr=1e-3, resume_from=None, always_clips=False):
    """A loop as in accelerate's examples. It returns the scheduler."""
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(data, batch_size=2)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, schedule)
    if resume_from:
        accelerator.load_state(resume_from)

    def forward_backward(batch):
        accelerator.backward(loss := model(**batch).loss)
        return loss

    for step, batch in enumerate(loader):
        with accelerator.accumulate(model):
            loss = guard.run(forward_backward, batch) if guard else forward_backward(batch)
            if accelerator.sync_gradients or always_clips:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step=step)
    return schedule
