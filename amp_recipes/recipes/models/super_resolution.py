"""Three wide convolutions and a pixel-shuffle head, which double an image's resolution."""

from torch import Tensor, nn
from torch.nn.functional import interpolate, l1_loss
from torchmetrics.image import PeakSignalNoiseRatio
from typing_extensions import override

from amp_recipes.recipes.data.patches import SCALE
from amp_recipes.recipes.models.schedule import CosineAdamModule


class SuperResolver(CosineAdamModule):
    """Learns what bicubic interpolation misses. The head starts at zero, so training starts from bicubic's PSNR."""

    def __init__(self, *, lr: float = 1e-3) -> None:
        super().__init__(lr)
        self.body = nn.Sequential(
            nn.Conv2d(3, 128, 3, padding=1, bias=False),
            nn.ReLU(inplace=True),
            nn.Conv2d(128, 256, 3, padding=1, bias=False),
            nn.ReLU(inplace=True),
            nn.Conv2d(256, 512, 3, padding=1, bias=False),
            nn.ReLU(inplace=True),
        )
        subpixels = nn.Conv2d(512, 3 * SCALE**2, 1, bias=False)
        nn.init.zeros_(subpixels.weight)
        self.head = nn.Sequential(subpixels, nn.PixelShuffle(SCALE))
        self.psnr = PeakSignalNoiseRatio(data_range=1.0)

    @override
    def forward(self, small: Tensor) -> Tensor:
        detail = self.head(self.body(small - small.mean(dim=(2, 3), keepdim=True)))
        return interpolate(small, scale_factor=SCALE, mode="bicubic") + detail

    @override
    def training_step(self, batch: list[Tensor]) -> Tensor:
        small, sharp = batch
        loss = l1_loss(self(small), sharp)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: list[Tensor]) -> Tensor:
        small, sharp = batch
        restored = self(small).clamp(0, 1)
        self.psnr.update(restored.float(), sharp.float())
        self.log("val/psnr", self.psnr, prog_bar=True)
        return restored
