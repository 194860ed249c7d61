"""A pretrained sequence-to-sequence model in 4 bits, whose LoRA adapter learns to translate."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import override

from amp_recipes.recipes.errors import RecipeError
from amp_recipes.recipes.models.schedule import CosineAdamModule
from amp_recipes.recipes.models.translator import as_pairs, load_pretrained

_COMPUTE_DTYPES = {"16": "float16", "bf16": "bfloat16"}


class QloraTranslator(CosineAdamModule):
    """Every fourth of the ``sentences`` is held out.

    Args:
        name: A model on huggingface.co, or a folder.
        sentences: Pairs of a sentence and its translation.
        precision: The Trainer's, which the 4-bit layers compute in.
    """

    def __init__(
        self, *, name: str, sentences: Sequence[Sequence[str]], precision: str, rank: int = 8, lr: float = 2e-3
    ) -> None:
        super().__init__(lr)
        if not (find_spec("peft") and find_spec("bitsandbytes")):
            raise RecipeError('this recipe needs peft and bitsandbytes. Run pip install ".[qlora]" in the checkout.')
        from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
        from transformers import BitsAndBytesConfig

        self.sentences = as_pairs(sentences)
        compute = _COMPUTE_DTYPES.get(str(precision).partition("-")[0], "float32")
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute)
        self.tokenizer, net = load_pretrained(name, quantization_config=config, device_map="cpu")
        for layer in net.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):  # a validation would repack it for inference alone
                layer.support_avx512bf16_for_cpu = False
        net = prepare_model_for_kbit_training(net, use_gradient_checkpointing=False)
        self.net = get_peft_model(net, LoraConfig(r=rank, target_modules=["q", "v"])).train()
        self.strict_loading = False

    @override
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Only the adapter is saved."""
        return {name: value for name, value in super().state_dict(*args, **kwargs).items() if "lora_" in name}

    @override
    def train_dataloader(self) -> DataLoader[Any]:
        pairs: Any = [pair for index, pair in enumerate(self.sentences) if index % 4]
        return DataLoader(pairs, batch_size=4, shuffle=True, collate_fn=self._collate)

    @override
    def val_dataloader(self) -> DataLoader[Any]:
        pairs: Any = self.sentences[::4]
        return DataLoader(pairs, batch_size=4, collate_fn=self._collate)

    @override
    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.net(**batch).loss
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val/loss", self.net(**batch).loss, prog_bar=True, batch_size=len(batch["labels"]), sync_dist=True)

    def _collate(self, pairs: list[tuple[str, str]]) -> dict[str, Tensor]:
        sources, targets = zip(*pairs, strict=True)
        batch = dict(self.tokenizer(list(sources), text_target=list(targets), padding=True, return_tensors="pt"))
        batch["labels"][batch["labels"] == self.tokenizer.pad_token_id] = -100
        return batch
