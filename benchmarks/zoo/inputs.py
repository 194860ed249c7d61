"""The zoo's inputs: sentences written for it, crops of scikit-learn's two photographs, and synthetic sound."""

from typing import NamedTuple

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.nn.functional import interpolate

SAMPLE_RATE = 16_000


class Sentence(NamedTuple):
    english: str
    german: str

    @property
    def is_question(self) -> bool:
        return self.english.endswith("?")


# Of unequal lengths, so that every batch holds padding and needs a mask.
SENTENCES = [
    Sentence("The ferry leaves before the bakery opens.", "Die Fähre legt ab, bevor die Bäckerei öffnet."),
    Sentence("Who fed the goats?", "Wer hat die Ziegen gefüttert?"),
    Sentence("Our neighbour repairs old clocks in his kitchen.", "Unser Nachbar repariert in seiner Küche alte Uhren."),
    Sentence("Is the soup still warm?", "Ist die Suppe noch warm?"),
    Sentence("Snow blocked the road to the village for days.", "Schnee versperrte tagelang die Straße zum Dorf."),
    Sentence("Where did you leave the ladder?", "Wo hast du die Leiter gelassen?"),
    Sentence("She paints boats.", "Sie malt Boote."),
    Sentence("Why does the library close so early on Fridays?", "Warum schließt die Bibliothek freitags so früh?"),
    Sentence("The children built a bridge out of paper.", "Die Kinder bauten eine Brücke aus Papier."),
    Sentence("May I borrow your umbrella?", "Darf ich deinen Schirm ausleihen?"),
    Sentence("Nobody noticed that the lamp was broken.", "Niemand bemerkte, dass die Lampe kaputt war."),
    Sentence("How deep is this lake?", "Wie tief ist dieser See?"),
    Sentence("A fox sleeps under the shed.", "Ein Fuchs schläft unter dem Schuppen."),
    Sentence("When will the plums in your garden be ripe?", "Wann werden die Pflaumen in deinem Garten reif?"),
    Sentence("We missed the last train and walked home.", "Wir verpassten den letzten Zug und gingen zu Fuß heim."),
    Sentence("Which key opens the cellar?", "Welcher Schlüssel öffnet den Keller?"),
]


def crop(photograph: int, side: int, generator: torch.Generator) -> Tensor:
    """A random square of the temple (0) or the flower (1), with ImageNet's normalisation."""
    pixels = torch.tensor(load_sample_images().images[photograph]).permute(2, 0, 1) / 255
    top, left = (int(torch.randint(extent - 256, (), generator=generator)) for extent in pixels.shape[1:])
    square = interpolate(pixels[None, :, top : top + 256, left : left + 256], side, mode="bilinear", antialias=True)[0]
    return (square - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
        3, 1, 1
    )


def hum(seconds: float, generator: torch.Generator) -> Tensor:
    """Synthetic sound, not speech: harmonics of a gliding pitch, in bursts as long as syllables, over faint noise."""
    time = torch.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    pitch = 100 + 120 * torch.rand((), generator=generator) + 20 * torch.sin(5 * time)
    phase = 2 * torch.pi * pitch.cumsum(0) / SAMPLE_RATE
    orders = torch.arange(1, 13)[:, None]
    voice = (torch.rand(12, 1, generator=generator) / orders * torch.sin(orders * phase)).sum(0)
    return 0.2 * voice * torch.sin(4 * torch.pi * time).square() + 0.005 * torch.randn(len(time), generator=generator)
