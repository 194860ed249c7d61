"""The ten models, each with a few batches and its usual fine-tuning loss."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from benchmarks.zoo.inputs import SAMPLE_RATE, crop, hum, speech, whole_flower
from benchmarks.zoo.sentences import SENTENCES, Sentence

Batch = dict[str, Any]
_IGNORED = -100  # the label that cross entropy and transformers' CTC leave out
MAX_NEW_BATCHES = len(SENTENCES) // 4


class Feed(NamedTuple):
    """How many batches to make, and whether with speech and a whole flower instead of a hum and a pasted crop."""

    batches: int = 4
    lifelike: bool = False


def _own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


class Task(NamedTuple):
    model: nn.Module
    batches: list[Batch]
    loss: Callable[[nn.Module, Batch], Tensor] = _own_loss


def _sentences(size: int, feed: Feed) -> list[list[Sentence]]:
    return [SENTENCES[start : start + size] for start in range(0, size * feed.batches, size)]


def _encode(tokenizer: Any, texts: list[str]) -> Batch:
    encoded = tokenizer(texts, padding=True, return_tensors="pt", return_attention_mask=True)
    return {"input_ids": encoded.input_ids, "attention_mask": encoded.attention_mask}


def _labels(encoded: Batch) -> Tensor:
    return encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, _IGNORED)


def _turned_photographs(size: int, side: int, feed: Feed) -> list[Batch]:
    """Labelled with their quarter turns. Telling the two photographs apart would take a loss to 0 in three steps."""
    generator, batches = torch.Generator().manual_seed(0), []
    for _ in range(feed.batches):
        turns = torch.randint(4, (size,), generator=generator)
        images = [crop(index % 2, side, generator).rot90(int(turn), (1, 2)) for index, turn in enumerate(turns)]
        batches.append({"pixel_values": torch.stack(images), "labels": turns})
    return batches


def translation(hub_name: str, feed: Feed) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_name)
    batches = [
        {
            **_encode(tokenizer, [f"translate English to German: {sentence.english}" for sentence in group]),
            "labels": _labels(_encode(tokenizer, [sentence.german for sentence in group])),
        }
        for group in _sentences(4, feed)
    ]
    return Task(transformers.AutoModelForSeq2SeqLM.from_pretrained(hub_name, dtype=torch.float32), batches)


def next_token(hub_name: str, feed: Feed) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_name)
    tokenizer.pad_token = tokenizer.eos_token
    encoded = [_encode(tokenizer, [sentence.english for sentence in group]) for group in _sentences(4, feed)]
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_name, dtype=torch.float32)
    return Task(model, [{**batch, "labels": _labels(batch)} for batch in encoded])


def question_or_statement(hub_name: str, feed: Feed) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_name)
    batches = [
        {
            **_encode(tokenizer, [sentence.english for sentence in group]),
            "labels": torch.tensor([int(sentence.is_question) for sentence in group]),
        }
        for group in _sentences(4, feed)
    ]
    return Task(transformers.AutoModelForSequenceClassification.from_pretrained(hub_name, dtype=torch.float32), batches)


def transcription(hub_name: str, feed: Feed) -> Task:
    """One clip a batch, since Whisper pads each to 30 seconds."""
    processor, generator = transformers.AutoProcessor.from_pretrained(hub_name), torch.Generator().manual_seed(0)
    batches = []
    for (sentence,) in _sentences(1, feed):
        sound = speech(sentence.english) if feed.lifelike else hum(2, generator)
        features = processor.feature_extractor(sound.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        labels = _labels(_encode(processor.tokenizer, [sentence.english]))[:, 1:]  # the model puts the first token back
        batches.append({**features, "labels": labels})
    return Task(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(hub_name, dtype=torch.float32), batches)


def ctc(hub_name: str, feed: Feed) -> Task:
    processor, generator = transformers.AutoProcessor.from_pretrained(hub_name), torch.Generator().manual_seed(0)
    batches = []
    for group in _sentences(2, feed):
        if feed.lifelike:
            sounds = [speech(sentence.english).numpy() for sentence in group]
            words = [re.sub("[^A-Z ]", "", sentence.english.upper()) for sentence in group]
        else:
            sounds = [hum(1, generator).numpy() for _ in group]
            words = [" ".join(sentence.english.upper().split()[:3]) for sentence in group]
        features = processor.feature_extractor(sounds, sampling_rate=SAMPLE_RATE, padding=True, return_tensors="pt")
        batches.append({**features, "labels": _labels(_encode(processor.tokenizer, words))})
    model = transformers.AutoModelForCTC.from_pretrained(hub_name, dtype=torch.float32)
    model.freeze_feature_encoder()  # as is usual in fine-tuning it
    return Task(model, batches)


def detection(hub_name: str, feed: Feed) -> Task:
    """Find the flower: in its own photograph, or as a crop that is pasted on a crop of the temple."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(hub_name, dtype=torch.float32)
    generator, side, patch = torch.Generator().manual_seed(0), 160, 64

    def pasted_flower() -> tuple[Tensor, Tensor]:
        image = crop(0, side, generator)
        top, left = torch.randint(side - patch, (2,), generator=generator).tolist()
        image[:, top : top + patch, left : left + patch] = crop(1, patch, generator)
        return image, torch.tensor([[left + patch / 2, top + patch / 2, patch, patch]]) / side

    def sample() -> tuple[Tensor, Batch]:
        image, box = whole_flower(generator) if feed.lifelike else pasted_flower()
        return image, {"class_labels": torch.tensor([model.config.label2id["potted plant"]]), "boxes": box}

    pairs = [zip(sample(), sample(), strict=True) for _ in range(feed.batches)]
    return Task(model, [{"pixel_values": torch.stack(images), "labels": list(labels)} for images, labels in pairs])


def rotation(hub_name: str, feed: Feed) -> Task:
    model = transformers.AutoModelForImageClassification.from_pretrained(hub_name, dtype=torch.float32, num_labels=4)
    return Task(model, _turned_photographs(4, 112, feed))


def rotation_in_timm(hub_name: str, feed: Feed) -> Task:
    import timm  # which the text models, and so the tests, do without

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(model(batch["pixel_values"]), batch["labels"])

    return Task(
        timm.create_model(f"hf_hub:{hub_name}", pretrained=True, num_classes=4), _turned_photographs(8, 96, feed), loss
    )


class Entry(NamedTuple):
    hub_name: str
    build: Callable[[str, Feed], Task]
    steps: int = 6

    @property
    def listens(self) -> bool:
        return self.build in (transcription, ctc)

    def load(self, new_batches: int | None = None) -> Task:
        """In fp32, with dropout, layer drop and input masking off. Batch norms train.

        Args:
            new_batches: Make this many different batches, one for each step, instead of four to take in turn.
        """
        torch.manual_seed(0)  # for a new head
        task = self.build(self.hub_name, Feed(new_batches, lifelike=True) if new_batches else Feed())
        for module in task.model.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
        return task


ZOO = {
    "flan-t5-small": Entry("google/flan-t5-small", translation, steps=20),
    "flan-t5-base": Entry("google/flan-t5-base", translation),
    "t5-small": Entry("google-t5/t5-small", translation, steps=20),
    "distilgpt2": Entry("distilbert/distilgpt2", next_token, steps=20),
    "distilbert-base-uncased": Entry("distilbert/distilbert-base-uncased", question_or_statement),
    "whisper-tiny": Entry("openai/whisper-tiny", transcription),
    "wav2vec2-base-960h": Entry("facebook/wav2vec2-base-960h", ctc),
    "detr-resnet-50": Entry("facebook/detr-resnet-50", detection),
    "dinov2-small": Entry("facebook/dinov2-small", rotation),
    "resnet50": Entry("timm/resnet50.a1_in1k", rotation_in_timm),
}
