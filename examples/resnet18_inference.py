"""ResNet-18 under autocast. On some GTX 16xx cards its logits are all NaN; here that fault is simulated.

    python examples/resnet18_inference.py

It needs the `recipes` extra, and downloads the weights from huggingface.co.
"""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from torchvision.models import ResNet18_Weights, resnet18

from amp_recipes import Guard
from amp_recipes.recipes.faults import SimulatedFaultyConvolution

device = "cuda" if torch.cuda.is_available() else "cpu"
model = resnet18()
model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
model.to(device).eval()

imagenet = ResNet18_Weights.DEFAULT  # for its preprocessing and its class names
photos = [torch.tensor(load_sample_image(name)).permute(2, 0, 1) for name in ("china.jpg", "flower.jpg")]
images = imagenet.transforms()(torch.stack(photos)).to(device)

guard = Guard(model)  # added
with SimulatedFaultyConvolution([images.shape]), torch.no_grad(), guard.autocast():  # was: torch.autocast(device)
    logits = guard.evaluate(model, images)  # was: model(images)

for probabilities in logits.float().softmax(1):
    print(f"{imagenet.meta['categories'][probabilities.argmax()]}: {probabilities.max():.0%}")
print("runs in fp32:", guard.fp32_modules)  # added
guard.close()  # added
