"""A Trainer in fp16, on features that are too large for it. Unguarded, every loss is NaN and no weight changes.

Either package works: `import pytorch_lightning as L` needs no other change.

python examples/lightning_trainer.py
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from amp_recipes import AmpGuard, CpuFp16


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self.net(x), y)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


torch.manual_seed(0)
features = torch.randn(512, 8)
loader = DataLoader(TensorDataset(1e5 * features, features[:, :4].sum(1, keepdim=True)), batch_size=32)

# On a CPU Lightning would turn "16-mixed" into bf16; CpuFp16 gives it a GPU's fp16.
fp16 = {"precision": "16-mixed"} if torch.cuda.is_available() else {"accelerator": "cpu", "plugins": [CpuFp16()]}
guard = AmpGuard()  # added
trainer = L.Trainer(max_epochs=5, devices=1, callbacks=[guard], **fp16)  # added: the callback
trainer.fit(Regression(), loader)
print(f"loss {trainer.callback_metrics['loss']:.4f}, with these modules in fp32: {guard.fp32_modules}")
