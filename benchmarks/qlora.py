"""QLoRA on flan-t5-small, which overflows fp16: python -m benchmarks.qlora

It trains in NF4 three times: computing in fp32, in fp16, and in fp16 under `Guard`. The cure's cost is the time of
the guarded run's first step, which also holds an audit, over that of its later ones. It downloads the model.
"""

import argparse
from contextlib import nullcontext
from statistics import median

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BitsAndBytesConfig

from amp_recipes import Guard
from amp_recipes.numerics.cpu.cuda_policy import cpu_fp16
from benchmarks.harness import DEVICE, announce, now

NAME = "google/flan-t5-small"
PAIRS = {
    "Translate to German: The train to the coast leaves at nine.": "Der Zug an die Küste fährt um neun.",
    "Answer the question: which animal gives us wool?": "The sheep does.",
    "Summarize: It rained all week, so the match was put off until Sunday.": "Rain delayed the match.",
    "Translate to French: My sister bought three red apples.": "Ma sœur a acheté trois pommes rouges.",
}


def load(compute):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute)
    options = {"quantization_config": config, "device_map": DEVICE, "dtype": torch.float32, "dropout_rate": 0.0}
    model = prepare_model_for_kbit_training(AutoModelForSeq2SeqLM.from_pretrained(NAME, **options), False)
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, target_modules=["q", "v"])).train()


def train(batch, steps, compute, *, guarded=False):
    """Return the losses, the seconds of each step, and the guard."""
    model = load(compute)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    is_half = compute == torch.float16
    guard = Guard(model, dtype=compute) if guarded else None
    scaler = guard.scaler if guard else torch.amp.GradScaler(DEVICE, enabled=is_half)
    autocast = guard.autocast if guard else cpu_fp16 if DEVICE == "cpu" else lambda: torch.autocast(DEVICE)

    def forward_backward(batch):
        with autocast() if is_half else nullcontext():
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        return loss

    losses, seconds = [], []
    with guard or nullcontext():
        for _ in range(steps):
            start = now()
            losses.append((guard.run(forward_backward, batch) if guard else forward_backward(batch)).item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            seconds.append(now() - start)
    return losses, seconds, guard


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    announce()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    batch = dict(tokenizer(list(PAIRS), text_target=list(PAIRS.values()), padding=True, return_tensors="pt").to(DEVICE))
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    exact, _, _ = train(batch, steps, torch.float32)
    unguarded, _, _ = train(batch, 1, torch.float16)
    losses, seconds, guard = train(batch, steps, torch.float16, guarded=True)
    print(f"fp32:            {exact[0]:.4f} to {exact[-1]:.4f}")
    print(f"fp16, unguarded: {unguarded[0]:.4f}")
    print(f"fp16, guarded:   {losses[0]:.4f} to {losses[-1]:.4f}, with {list(guard.fp32_modules)}")
    print(f"largest difference from fp32: {max(abs(a / b - 1) for a, b in zip(losses, exact, strict=True)):.2%}")
    print(f"the first step, with its cure: {seconds[0] / median(seconds[1:]):.1f} healthy steps")
    print(f"incidents at steps {[incident.step for incident in guard.incidents]}")


if __name__ == "__main__":
    main()
