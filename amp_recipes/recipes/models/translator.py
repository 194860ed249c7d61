"""A pretrained sequence-to-sequence model that translates a few sentences, and is not trained."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics.functional.text import chrf_score
from typing_extensions import override

from amp_recipes.recipes.errors import RecipeError, inform
from amp_recipes.reporting.messages.phrases import as_text


class Translator(LightningModule):
    """Prints its translations, and scores them by chrF: 1 for the given ones, and 0 for nothing in common.

    Args:
        name: A model on huggingface.co, or a folder.
        sentences: Pairs of a sentence and its translation.
    """

    def __init__(
        self,
        *,
        name: str,
        sentences: Sequence[Sequence[str]],
        prompt: str = "",
        batch_size: int = 4,
        max_new_tokens: int = 16,
    ) -> None:
        super().__init__()
        self.sentences = as_pairs(sentences)
        self.tokenizer, self.net = load_pretrained(name)
        self.net.generation_config.max_new_tokens = max_new_tokens
        self.prompt = prompt
        self.batch_size = batch_size
        self.translations: list[str] = []

    @override
    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.sentences, self.batch_size, collate_fn=self._collate)  # type: ignore[arg-type]

    @override
    def validation_step(self, batch: tuple[Any, list[tuple[str, str]]]) -> Tensor:
        inputs, pairs = batch
        output = self.net.generate(**inputs, return_dict_in_generate=True, output_logits=True)
        texts = self.tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
        for (source, _), text, tokens in zip(pairs, texts, output.sequences, strict=True):
            self.translations.append(f"{source} -> {text or self.tokenizer.decode(tokens)}")
        score = chrf_score(texts, [[target] for _, target in pairs])
        self.log("val/chrf", score, batch_size=len(pairs))  # type: ignore[arg-type]
        return torch.stack(output.logits)

    @override
    def on_validation_end(self) -> None:
        inform("%s", "\n".join(map(as_text, self.translations)))
        self.translations = []

    def _collate(self, pairs: list[tuple[str, str]]) -> tuple[Any, list[tuple[str, str]]]:
        return self.tokenizer([self.prompt + source for source, _ in pairs], padding=True, return_tensors="pt"), pairs


def as_pairs(sentences: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    if not sentences or any(isinstance(pair, str) or len(pair) != 2 for pair in sentences):
        raise RecipeError("model.sentences must be a list of pairs, each a sentence and its translation")
    return [(str(source), str(target)) for source, target in sentences]


def load_pretrained(name: str, **options: Any) -> tuple[Any, Any]:
    """Return the tokenizer and the model. ``options`` are those of ``from_pretrained``."""
    if find_spec("transformers") is None:
        raise RecipeError('this recipe needs transformers. Run pip install ".[recipes,transformers]" in the checkout.')
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        return tokenizer, AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, **options)
    except OSError as error:
        raise RecipeError(
            f"could not get {name} from huggingface.co. Check the name and the network, or name a copy that you "
            "downloaded elsewhere: model.name=FOLDER"
        ) from error
