"""Audit small, healthy models with random weights: any incident is a false alarm until it is shown to be real.

python -m benchmarks.false_alarms [--transformers 110] [--timm 32] [--only NAME ...]

Each model trains for two steps and evaluates one batch, under bf16 autocast and again with bf16 weights. All three are
audited. An architecture that does not run unguarded at this size is left out. The exit status is 1 after an incident.
"""

import argparse
import copy
import itertools
import logging
import sys
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial

import timm
import torch
import transformers
from torch.nn import functional as F
from transformers.models.auto import modeling_auto

from amp_recipes import Guard
from benchmarks.harness import DEVICE, fast_kernels, print_row

VOCABULARY, SAMPLES, LENGTH, PIXELS, MOST_WEIGHTS = 128, 4, 32, 64, 6e6
SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim image_size",
    96: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size hidden_dim "
    "shared_expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv rotary_dim",
    1: "pad_token_id bos_token_id eos_token_id decoder_start_token_id n_group topk_group",
}
TASKS = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForImageClassification: modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
TIMM = """
    test_byobnet test_convnext test_efficientnet test_efficientnet_evos test_mambaout test_nfnet test_resnet test_vit
    mobilenetv2_035 mobilenetv3_small_050 mobilenetv4_conv_small_035 lcnet_035 mnasnet_small tinynet_e regnetx_002
    regnety_002 ghostnet_050 repghostnet_050 dla46x_c resnet10t convnextv2_atto edgenext_xx_small mobilevit_xxs
    mobilevitv2_050 efficientvit_b0 pvt_v2_b0 xcit_nano_12_p16_224 fasternet_t0 starnet_s050 inception_next_atto
    hgnetv2_b0 repvit_m0_9 mobileone_s0 fastvit_t8 deit_tiny_patch16_224 pit_ti_224 convit_tiny
""".split()  # noqa: SIM905


def small_config(name):
    defaults = transformers.AutoConfig.for_model(name)
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in vars(defaults)}
    sizes = {key: size for key, size in sizes.items() if not isinstance(getattr(defaults, key), list | tuple)}
    return transformers.AutoConfig.for_model(name, **sizes)


def images(size=PIXELS):
    return torch.randn(SAMPLES, 3, size, size)


def from_transformers(name, auto):
    config = small_config(name)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("too large")
    if auto is transformers.AutoModelForImageClassification:
        batches = [{"pixel_values": images(), "labels": torch.arange(SAMPLES) % 2} for _ in range(3)]
    else:
        batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4, VOCABULARY, (3, SAMPLES, LENGTH))]
    return auto.from_config(config, dtype=torch.float32), batches, lambda model, batch: model(**batch).loss


def from_timm(name):
    try:
        model = timm.create_model(name, num_classes=SAMPLES, img_size=PIXELS)
    except TypeError:  # it takes any size
        model = timm.create_model(name, num_classes=SAMPLES)
    batches = [{"x": images(), "y": torch.arange(SAMPLES)} for _ in range(3)]
    return model, batches, lambda model, batch: F.cross_entropy(model(batch["x"]).float(), batch["y"])


def train(model, batches, loss_of, *, half_weights, guarded=True):
    """Return the incidents, and how often a batch ran beyond its first time."""
    dtype = torch.bfloat16 if half_weights else torch.float32
    model = copy.deepcopy(model).to(DEVICE, dtype).train()
    batches = [
        {key: x.to(DEVICE, dtype if x.is_floating_point() else x.dtype) for key, x in b.items()} for b in batches
    ]
    runs = []

    def forward(batch):
        runs.append(None)
        with nullcontext() if half_weights else torch.autocast(DEVICE, torch.bfloat16):
            return loss_of(model, batch)

    if not guarded:
        forward(batches[0]).backward()
        if not all(weight.grad is None or weight.grad.isfinite().all() for weight in model.parameters()):
            raise ValueError("not finite")
        return None
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with Guard(model, dtype=torch.bfloat16, audit_every=1) as guard:
        for batch in batches[:2]:
            optimizer.zero_grad()
            guard.run(lambda batch: forward(batch).backward(), batch)
            guard.scaler.step(optimizer)
            guard.scaler.update()
        model.eval()
        with torch.no_grad():
            guard.evaluate(forward, batches[2])
    return guard.incidents, len(runs) - len(batches)


def runnable(makers, only):
    for name, make in makers.items():
        if only and name not in only:
            continue
        task = None
        with suppress(Exception):
            torch.manual_seed(0)
            made = make()
            for half_weights in (False, True):
                train(*made, half_weights=half_weights, guarded=False)
            task = made
        if task is not None:
            yield name, task


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--transformers", type=int, default=110, help="how many of its architectures")
    parser.add_argument("--timm", type=int, default=32, help="how many of its architectures")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    in_turn = itertools.zip_longest(*([(name, auto) for name in names] for auto, names in TASKS.items()))
    libraries = {
        "transformers": {pair[0]: partial(from_transformers, *pair) for row in in_turn for pair in row if pair},
        "timm": {name: partial(from_timm, name) for name in TIMM},
    }
    totals = Counter()
    print_row("library", "model", "weights", "incidents", "replays", header=True)
    with fast_kernels():
        for library, makers in libraries.items():
            for name, task in itertools.islice(runnable(makers, options.only), getattr(options, library)):
                totals[library] += 1
                for half_weights in (False, True):
                    incidents, replays = train(*task, half_weights=half_weights)
                    totals.update({"incidents": len(incidents), "runs": 1, "runs with replays": int(replays > 0)})
                    print_row(library, name, "bf16" if half_weights else "fp32", len(incidents), replays)
                    for incident in incidents:
                        print(incident.message, file=sys.stderr, flush=True)
    print(", ".join(f"{name}: {count}" for name, count in totals.items()))
    return int(totals["incidents"] > 0)


if __name__ == "__main__":
    sys.exit(main())
