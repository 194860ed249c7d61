"""An accelerate loop in which one sample holds NaN. Unguarded, in bf16, it ruins every weight.

python examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from amp_recipes import attach

torch.manual_seed(0)
inputs = torch.randn(256, 20)
targets = inputs[:, :5].sum(1, keepdim=True)
inputs[100, 3] = torch.nan  # a simulated fault

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
loader = DataLoader(TensorDataset(inputs, targets), batch_size=16)
guard = attach(accelerator, model)  # added, before prepare
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


@guard.protect  # added
def forward_backward(x, y):
    loss = nn.functional.mse_loss(model(x), y)
    accelerator.backward(loss)
    return loss


for epoch in range(3):
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = forward_backward(x, y)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.4f}")
guard.close()  # added
