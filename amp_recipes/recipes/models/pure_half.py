"""An MLP that regresses a number from an image."""

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import Adam
from torchmetrics import MeanSquaredError
from typing_extensions import override


class MlpRegressor(LightningModule):
    """14700-100-100-1 at the default ``image_size``, trained with MSE and Adam at a constant rate."""

    def __init__(self, *, image_size: int = 70, lr: float = 1e-3, weight_decay: float = 1e-4) -> None:
        super().__init__()
        self.lr = lr
        self.weight_decay = weight_decay
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(3 * image_size**2, 100),
            nn.ReLU(),
            nn.Linear(100, 100),
            nn.ReLU(),
            nn.Linear(100, 1),
        )
        self.mse = MeanSquaredError()

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images - 0.5).squeeze(1)

    @override
    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, values = batch
        predicted = self(images)
        loss = mse_loss(predicted, values.to(predicted.dtype))
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: list[Tensor]) -> Tensor:
        images, values = batch
        predicted = self(images)
        self.mse.update(predicted.float(), values.float())
        self.log("val/mse", self.mse, prog_bar=True)
        return predicted

    @override
    def configure_optimizers(self) -> Adam:
        return Adam(self.parameters(), lr=self.lr, weight_decay=self.weight_decay)
