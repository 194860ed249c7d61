"""A pretrained ResNet-18, frozen and in eval mode, under a new head."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy
from torchvision.models import resnet18
from torchvision.transforms.functional import normalize
from typing_extensions import override

from amp_recipes.recipes.errors import RecipeError
from amp_recipes.recipes.models.schedule import CosineAdamModule

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


class ResNetClassifier(CosineAdamModule):
    """Only the head trains.

    Args:
        weights: A model on huggingface.co, or a file, with the layout of torchvision's ResNet-18. None leaves the
            backbone random.
    """

    def __init__(self, *, num_classes: int, weights: str | None = "timm/resnet18.a1_in1k", lr: float = 3e-2) -> None:
        super().__init__(lr)
        self.resnet = resnet18()
        if weights is not None:
            _load_backbone(self.resnet, weights)
        self.resnet.requires_grad_(False).eval()  # Lightning keeps the mode that a module starts in
        self.resnet.fc = nn.Linear(self.resnet.fc.in_features, num_classes)
        self.accuracy = MulticlassAccuracy(num_classes, average="micro")

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.resnet(normalize(images, IMAGENET_MEAN, IMAGENET_STD))

    @override
    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = cross_entropy(self(images), labels)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        logits = self(images)
        self.accuracy.update(logits, labels)
        self.log("val/accuracy", self.accuracy, prog_bar=True)
        return logits


def _load_backbone(resnet: nn.Module, weights: str) -> None:
    path = Path(weights).expanduser() if weights.endswith(WEIGHT_SUFFIXES) else _download(weights)
    if not path.is_file():
        raise RecipeError(f"model.weights: there is no file {path.absolute()}")
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        resnet.load_state_dict({**state, **resnet.get_submodule("fc").state_dict(prefix="fc.")})
    except Exception as error:  # each format fails in its own ways
        raise RecipeError(f"model.weights: {weights} does not hold the weights of torchvision's ResNet-18") from error


def _download(name: str) -> Path:
    try:
        return Path(hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise RecipeError(
            f"could not get {name} from huggingface.co ({type(error).__name__}). Check the name and the network, or:\n"
            "  model.weights=PATH/model.safetensors   uses a copy that you downloaded elsewhere\n"
            "  model.weights=null                     uses a random backbone: less accurate, same failure, same cure"
        ) from error
