"""Ways to fine-tune a language model whose weights are bf16: their loss, the time of an update, and their memory.

    python -m benchmarks.bf16_updates loss --model distilbert/distilgpt2 --steps 30
    python -m benchmarks.bf16_updates time
    python -m benchmarks.bf16_updates memory

`loss` downloads the model, trains it on 64 of the zoo's sentences with AdamW at 2e-5, and scores it on the other 16.
`time` and `memory` take a small Llama with random weights; `memory` runs on the simulated device.
"""

import argparse
import gc
import io
import json
import statistics
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

from tests import simulated
from tests.simulated.launches import Launches

if sys.argv[1:2] == ["memory"]:
    simulated.load()  # before amp_recipes, which looks for an accelerator as it is imported

from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from amp_recipes import Guard
from benchmarks.harness import DEVICE, announce, now, print_row
from benchmarks.zoo.sentences import SENTENCES

RATE = 2e-5
BATCH = 4
HELD_OUT = 16
WAYS = {"unguarded": None, "lean": "auto", "fp32 masters": True, "torchao": None}  # and their master_weights


class Run:
    """One way to train ``model``."""

    def __init__(self, way, model, **settings):
        self.model = model
        if way == "torchao":
            from torchao.optim import _AdamW

            self.optimizer = _AdamW(model.parameters(), lr=RATE, bf16_stochastic_round=True)
        else:
            self.optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, **settings)
        # An audit might pin a module, and the ways would then differ in more than their updates.
        self.guard = WAYS[way] and Guard(model, dtype=torch.bfloat16, master_weights=WAYS[way], audit_every=0)

    def backward(self, *batches):
        def passes(batch):
            self.model(**batch).loss.backward()

        self.optimizer.zero_grad()
        for batch in batches:
            self.guard.run(passes, batch) if self.guard else passes(batch)

    def update(self):
        self.guard.scaler.step(self.optimizer) if self.guard else self.optimizer.step()

    def checkpoint_bytes(self):
        """With a file for each part, so that what two of them share counts twice."""
        files = []
        for part in filter(None, (self.model, self.optimizer, self.guard)):
            torch.save(part.state_dict(), file := io.BytesIO())
            files.append(file.tell())
        return sum(files)

    def close(self):
        if self.guard:
            self.guard.close()


def losses(way, name, steps, every):
    """The held-out loss, by step."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    def batch_of(sentences):
        texts = [f"{each.english} = {each.german}" for each in sentences]
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE).eval()  # no dropout
    training = [batch_of(SENTENCES[first : first + BATCH]) for first in range(HELD_OUT, len(SENTENCES), BATCH)]
    held_out = batch_of(SENTENCES[:HELD_OUT])
    run = Run(way, model, fused=True)
    found = {}
    times = []
    for step in range(steps + 1):
        if step % every == 0:
            with torch.no_grad():
                found[step] = (run.guard.evaluate(model, **held_out) if run.guard else model(**held_out)).loss.item()
        if step < steps:
            run.backward(training[step % len(training)])
            start = now()
            run.update()
            times.append(now() - start)
    run.close()
    print(f"{way}: {1000 * statistics.median(times):.0f} ms an update")
    return found


def compare_losses(arguments):
    """The ways that ``--save`` holds from an earlier run need not run again."""
    saved = json.loads(arguments.save.read_text()) if arguments.save and arguments.save.exists() else {}
    curves = saved.setdefault(arguments.model, {})
    for way in arguments.ways:
        curves[way] = losses(way, arguments.model, arguments.steps, arguments.every)
    if arguments.save:
        arguments.save.write_text(json.dumps(saved, indent=1) + "\n")
    ends = {way: list(curve.values()) for way, curve in curves.items()}
    gains = {way: values[0] - values[-1] for way, values in ends.items()}
    print_row(arguments.model, "loss before", "loss after", "share of the masters' gain", header=True)
    for way, values in ends.items():
        share = f"{gains[way] / gains['fp32 masters']:.1%}" if "fp32 masters" in gains else ""
        print_row(way, f"{values[0]:.3f}", f"{values[-1]:.3f}", share)


def small_llama(width, layers, device):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "vocab_size": 8 * width}
    tokens = torch.arange(4, device=device)[None]
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))
    return model.bfloat16().to(device), {"input_ids": tokens, "labels": tokens}


def compare_times(arguments):
    def milliseconds(way, **settings):
        model, batch = small_llama(512, 6, DEVICE)
        run = Run(way, model, **settings)
        times = []
        for _ in range(7):
            run.backward(batch)
            start = now()
            run.update()
            times.append(now() - start)
        run.close()
        return f"{1000 * statistics.median(times[2:]):.0f}"

    print_row("one update, ms", "AdamW", "foreach", "fused", header=True)
    for way in arguments.ways:
        others = ["", ""] if way == "torchao" else [milliseconds(way, foreach=True), milliseconds(way, fused=True)]
        print_row(way, milliseconds(way, foreach=False), *others)


def compare_memory(arguments):
    def measure(way, *, layers=8, accumulate=1):
        gc.collect()
        with simulated.counting() as usage:
            model, batch = small_llama(128, layers, "sim:0")
            run = Run(way, model, fused=True)
            for step in range(3):
                run.backward(*accumulate * [batch])
                with Launches() if step == 2 else nullcontext() as launches:
                    run.update()
        weights = model.num_parameters()
        figures = usage.peak_bytes / weights, run.checkpoint_bytes() / weights, launches.ops.total()
        run.close()
        return figures

    print_row(
        "simulated device",
        "peak bytes a weight",
        "accumulating",
        "checkpoint",
        "launches",
        "at 4 times the layers",
        header=True,
    )
    torch.compiler.set_stance("force_eager")  # torchao compiles its update, which this device cannot run
    for way in arguments.ways:
        peak, saved, launches = measure(way)
        accumulating = measure(way, accumulate=2)[0]
        print_row(way, f"{peak:.2f}", f"{accumulating:.2f}", f"{saved:.2f}", launches, measure(way, layers=32)[2])


def main():
    comparisons = {"loss": compare_losses, "time": compare_times, "memory": compare_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=comparisons)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--every", type=int, default=5, help="steps between two scores")
    parser.add_argument("--save", type=Path, help="a JSON file to add the losses to")
    arguments = parser.parse_args()
    announce()
    comparisons[arguments.what](arguments)


if __name__ == "__main__":
    main()
