"""transformers' Trainer on a tiny Llama in fp16, one of whose layers overflows. Unguarded, it logs a loss of 0.

python examples/transformers_trainer.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from amp_recipes import attach

torch.manual_seed(0)
config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config).half()
mlp = model.model.layers[1].mlp
for layer, factor in ((mlp.gate_proj, 300), (mlp.up_proj, 300), (mlp.down_proj, 10_000)):
    layer.weight.data *= factor  # a simulated fault: activations as large as some pretrained models have
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (4, 8))]

arguments = TrainingArguments("runs/trainer", max_steps=12, learning_rate=3e-2, logging_steps=4, disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=texts)
guard = attach(trainer)  # added
trainer.train()
