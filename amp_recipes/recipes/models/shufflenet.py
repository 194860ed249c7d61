"""A ShuffleNet backbone, an Identity neck, and a decoder that fuses two scales."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.models import shufflenet_v2_x0_5
from torchvision.ops import Conv2dNormActivation
from typing_extensions import override

from amp_recipes.recipes.models.schedule import CosineAdamModule

STAGE2_CHANNELS = 48
OUTPUT_CHANNELS = 1024
DECODER_WIDTH = 64


class Backbone(nn.Sequential):
    """``shufflenet_v2_x0_5`` without its FC layer. It keeps the features of stage 2 in a dict, for the decoder."""

    def __init__(self) -> None:
        super().__init__()
        for name, layer in shufflenet_v2_x0_5().named_children():
            if name != "fc":
                self.add_module(name, layer)

    @override
    def forward(self, frames: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        features = frames
        kept = {}
        for name, layer in self.named_children():
            features = layer(features)
            if name == "stage2":
                kept[name] = features
        return features, kept


class Decoder(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.reduce = Conv2dNormActivation(OUTPUT_CHANNELS, STAGE2_CHANNELS, kernel_size=1)
        self.fuse = Conv2dNormActivation(2 * STAGE2_CHANNELS, DECODER_WIDTH)
        self.classify = nn.Sequential(nn.Conv2d(DECODER_WIDTH, num_classes * 4**2, 1), nn.PixelShuffle(4))

    @override
    def forward(self, features: Tensor, kept: dict[str, Tensor]) -> Tensor:
        fine = kept["stage2"]
        coarse = interpolate(self.reduce(features), size=fine.shape[-2:])
        return self.classify(self.fuse(torch.cat([coarse, fine], dim=1)))


class ShuffleNetSegmenter(CosineAdamModule):
    """Takes raw pixel values: the BatchNorm behind the first convolution absorbs their range, in fp32."""

    def __init__(self, *, num_classes: int, lr: float = 1e-2) -> None:
        super().__init__(lr)
        self.backbone = Backbone()
        self.neck = nn.Identity()
        self.decoder = Decoder(num_classes)
        self.iou = MulticlassJaccardIndex(num_classes)

    @override
    def forward(self, frames: Tensor) -> Tensor:
        features, kept = self.backbone(frames)
        return interpolate(self.decoder(self.neck(features), kept), size=frames.shape[-2:], mode="bilinear")

    @override
    def training_step(self, batch: list[Tensor]) -> Tensor:
        frames, masks = batch
        loss = cross_entropy(self(frames), masks)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: list[Tensor]) -> Tensor:
        frames, masks = batch
        logits = self(frames)
        self.iou.update(logits, masks)
        self.log("val/mIoU", self.iou, prog_bar=True)
        return logits
