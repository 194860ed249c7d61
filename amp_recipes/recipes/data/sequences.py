"""Generated sequences of tokens, which only a model that can tell positions apart can predict."""

import random
from functools import partial

import torch
from torch import Tensor

from amp_recipes.recipes.data.loaders import Samples, TrainAndValidation
from amp_recipes.recipes.errors import RecipeError


class SequenceData(TrainAndValidation):
    """A motif of ``period`` tokens that repeats and drifts. A sample is ``length`` tokens, and the one after each.

    Each token copies the one ``period`` places before it, but for a share ``drift`` that is drawn afresh. So the loss
    has a floor above zero, as that of a text has.
    """

    def __init__(
        self,
        *,
        length: int = 32,
        vocabulary: int = 8,
        period: int = 3,
        drift: float = 0.1,
        train_sequences: int = 4800,
        val_sequences: int = 64,
        batch_size: int = 8,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if not 0 < period < length:
            raise RecipeError(f"data.period must lie between 0 and data.length ({length}), not {period}")
        if vocabulary < 2:
            raise RecipeError(f"data.vocabulary must be 2 or more, not {vocabulary}")
        if not 0 <= drift <= 1:
            raise RecipeError(f"data.drift is a share of the tokens, from 0 to 1, not {drift}")
        draw = partial(_sequence, length=length, vocabulary=vocabulary, period=period, drift=drift)
        self.train_set = Samples(range(train_sequences), partial(draw, "train"))
        self.val_set = Samples(range(val_sequences), partial(draw, "val"))


def _sequence(split: str, index: int, length: int, vocabulary: int, period: int, drift: float) -> tuple[Tensor, Tensor]:
    rng = random.Random(f"{split} {index}")
    tokens = [rng.randrange(vocabulary) for _ in range(period)]
    while len(tokens) <= length:
        tokens.append(rng.randrange(vocabulary) if rng.random() < drift else tokens[-period])
    return torch.tensor(tokens[:-1]), torch.tensor(tokens[1:])
