"""torchvision's Faster R-CNN on a VGG16-BN backbone."""

import torch
from torch import Tensor, nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.vgg import cfgs, make_layers
from torchvision.ops import MultiScaleRoIAlign
from typing_extensions import override

from amp_recipes.recipes.errors import RecipeError
from amp_recipes.recipes.models.schedule import CosineAdamModule

Batch = tuple[list[Tensor], list[dict[str, Tensor]]]

ROI_SIDE = 4
HEAD_WIDTH = 128
ANCHOR_SHARES = (0.125, 0.25, 0.4, 0.7)  # of the image's side


class VggFasterRcnn(CosineAdamModule):
    """A detector trained from scratch, with heads small enough for a CPU.

    Args:
        num_classes: Without the background.
        image_size: Images are scaled until their longer side is this long.
        blocks: How many of VGG16's five blocks the backbone keeps.
    """

    def __init__(self, *, num_classes: int, image_size: int = 64, blocks: int = 3, lr: float = 1e-3) -> None:
        super().__init__(lr)
        backbone, channels = _vgg16_bn(blocks)
        self.detector = FasterRCNN(
            backbone,
            min_size=image_size,
            max_size=image_size,
            rpn_anchor_generator=AnchorGenerator(
                sizes=(tuple(share * image_size for share in ANCHOR_SHARES),), aspect_ratios=((0.5, 1.0, 2.0),)
            ),
            rpn_pre_nms_top_n_train=200,
            rpn_post_nms_top_n_train=32,
            rpn_pre_nms_top_n_test=200,
            rpn_post_nms_top_n_test=32,
            rpn_batch_size_per_image=64,
            box_roi_pool=MultiScaleRoIAlign(["0"], output_size=ROI_SIDE, sampling_ratio=1),
            box_head=TwoMLPHead(channels * ROI_SIDE**2, HEAD_WIDTH),
            box_predictor=FastRCNNPredictor(HEAD_WIDTH, num_classes + 1),
            box_batch_size_per_image=32,
        )
        self.mean_ap = MeanAveragePrecision()

    @override
    def training_step(self, batch: Batch) -> Tensor:
        images, targets = batch
        single_objects = [
            {key: target[key][target["iscrowd"] == 0] for key in ("boxes", "labels")} for target in targets
        ]
        loss = torch.stack(list(self.detector(images, single_objects).values())).sum()
        self.log("train/loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    @override
    def validation_step(self, batch: Batch) -> None:
        images, targets = batch
        self.mean_ap.update(self.detector(images), targets)

    @override
    def on_validation_epoch_end(self) -> None:
        scores = self.mean_ap.compute()
        self.mean_ap.reset()
        self.log_dict(
            {"val/mAP50": float(scores["map_50"]), "val/mAP": float(scores["map"])}, prog_bar=True, sync_dist=True
        )


def _vgg16_bn(blocks: int) -> tuple[nn.Module, int]:
    """The first blocks of ``vgg16_bn().features``, without building its 120 million classifier weights."""
    if blocks not in range(1, 6):
        raise RecipeError(f"model.blocks must be from 1 to 5, not {blocks!r}")
    layers = cfgs["D"]
    pools = [index for index, layer in enumerate(layers) if layer == "M"]
    last_pool = pools[blocks - 1]
    backbone = make_layers(layers[: last_pool + 1], batch_norm=True)
    backbone.out_channels = layers[last_pool - 1]
    return backbone, backbone.out_channels
