"""The zoo's images and sound: scikit-learn's two photographs, a synthetic hum, and synthesised speech."""

import io
import subprocess
import wave

import torch
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.nn.functional import interpolate

SAMPLE_RATE = 16_000
SYNTHESISER = "espeak-ng"


def crop(photograph: int, side: int, generator: torch.Generator) -> Tensor:
    """A random square of the temple (0) or the flower (1), with ImageNet's normalisation."""
    pixels = _pixels(photograph)
    top, left = (int(torch.randint(extent - 256, (), generator=generator)) for extent in pixels.shape[1:])
    return _prepare(pixels[:, top : top + 256, left : left + 256], side)


def whole_flower(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A random square of 320 px that holds the whole bloom, and the bloom's box as DETR takes it."""
    window, (left, top, right, bottom) = 400, (168, 84, 448, 362)  # the bloom in the photograph of 640 x 427 px
    x = int(torch.randint(right - window, left + 1, (), generator=generator))
    y = int(torch.randint(427 - window + 1, (), generator=generator))
    box = torch.tensor([[(left + right) / 2 - x, (top + bottom) / 2 - y, right - left, bottom - top]]) / window
    return _prepare(_pixels(1)[:, y : y + window, x : x + window], 320), box


def speech(text: str) -> Tensor:
    """The text in eSpeak NG's American voice."""
    spoken = subprocess.run([SYNTHESISER, "-v", "en-us", "--stdout", text], stdout=subprocess.PIPE, check=True)
    with wave.open(io.BytesIO(spoken.stdout)) as sound:
        samples = torch.frombuffer(bytearray(sound.readframes(sound.getnframes())), dtype=torch.int16) / 2**15
        return torch.from_numpy(resample_poly(samples.numpy(), SAMPLE_RATE, sound.getframerate()))


def hum(seconds: float, generator: torch.Generator) -> Tensor:
    """Synthetic sound, not speech: harmonics of a gliding pitch, in bursts as long as syllables, over faint noise."""
    time = torch.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    pitch = 100 + 120 * torch.rand((), generator=generator) + 20 * torch.sin(5 * time)
    phase = 2 * torch.pi * pitch.cumsum(0) / SAMPLE_RATE
    orders = torch.arange(1, 13)[:, None]
    voice = (torch.rand(12, 1, generator=generator) / orders * torch.sin(orders * phase)).sum(0)
    return 0.2 * voice * torch.sin(4 * torch.pi * time).square() + 0.005 * torch.randn(len(time), generator=generator)


def _pixels(photograph: int) -> Tensor:
    return torch.tensor(load_sample_images().images[photograph]).permute(2, 0, 1) / 255


def _prepare(square: Tensor, side: int) -> Tensor:
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (interpolate(square[None], side, mode="bilinear", antialias=True)[0] - mean) / deviation
