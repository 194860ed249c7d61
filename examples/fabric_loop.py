"""A Fabric loop in fp16, on data with a corrupt sample. Unguarded, the weights turn NaN in the first epoch.

python examples/fabric_loop.py
"""

import torch
from lightning.fabric import Fabric
from torch import nn

from amp_recipes import attach

torch.manual_seed(0)
inputs = torch.randn(512, 16)
targets = inputs[:, :4].sum(1, keepdim=True)
inputs[100, 3] = torch.nan

fabric = Fabric(devices=1, precision="16-true")
fabric.launch()
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
guard = attach(fabric, model)  # added, before setup: it keeps fp32 master weights, and scales the loss
model, optimizer = fabric.setup(model, optimizer)


@guard.protect  # added
def process_batch(x, y):
    loss = nn.functional.mse_loss(model(x), y)
    fabric.backward(loss)
    return loss


for epoch in range(3):
    for x, y in zip(inputs.split(32), targets.split(32), strict=True):
        optimizer.zero_grad()
        loss = process_batch(*fabric.to_device((x, y)))
        optimizer.step()
    fabric.print(f"epoch {epoch}: loss {loss.item():.4f}")
guard.close()  # added
