"""`model.half()` with Adam. Unguarded, the loss is NaN from the second batch: Adam's epsilon is zero in fp16.

python examples/half_adam.py
"""

import torch
from torch import nn

from amp_recipes import Guard

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = torch.rand(512, 300, device=device).half()
targets = inputs[:, :10].sum(1, keepdim=True)

model = nn.Sequential(nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 1))
model.to(device).half()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
guard = Guard(model)  # added: it keeps fp32 master weights, and scales the loss


@guard.protect  # added
def process_batch(x, y):
    loss = nn.functional.mse_loss(model(x), y)
    guard.scaler.scale(loss).backward()  # was: loss.backward()
    return loss


for epoch in range(10):
    for x, y in zip(inputs.split(32), targets.split(32), strict=True):
        optimizer.zero_grad()
        loss = process_batch(x, y)
        guard.scaler.step(optimizer)  # was: optimizer.step()
        guard.scaler.update()  # added
    print(f"epoch {epoch}: loss {loss.item():.4f}")
guard.close()  # added
