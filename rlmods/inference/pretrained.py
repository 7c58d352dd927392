"""The steps of `TransformersWrapper.from_pretrained` and `save_pretrained` that concern only the model's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rlmods.models.device_defaults import get_default_device, get_load_dtype
from rlmods.models.head_files import load_heads
from rlmods.models.heads import Head
from rlmods.models.loading import load_model
from rlmods.models.model_configs import select_source_options
from rlmods.models.tokenizer_loading import get_eos_token_ids, load_tokenizer
from rlmods.models.trainable import add_lora, has_adapter
from rlmods.models.types import TransformersModel

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_pretrained(
    name: str | Path,
    device: str | torch.device | None,
    precision: str | None,
    lora_rank: int | None,
    quantization: str | None,
    model_options: Mapping[str, Any] | None,
) -> tuple[TransformersModel, PreTrainedTokenizerBase, Mapping[str, Head]]:
    """Return the model, the tokenizer and the saved heads. The arguments are those of `from_pretrained`."""
    model_options = {"dtype": get_load_dtype(precision, device), **(model_options or {})}
    device = device or get_default_device()
    model = load_model(name, quantization=quantization, device=device, **model_options).to(device)
    if quantization and not has_adapter(model):
        model.requires_grad_(False)
    source_options = select_source_options(model_options)
    heads = load_heads(name, **source_options)
    tokenizer = load_tokenizer(name, **source_options)
    if lora_rank is not None:
        model = add_lora(model, lora_rank, tokenizer=tokenizer)
    return model, tokenizer, heads


def record_end_tokens(model: TransformersModel, end_tokens: frozenset[int]) -> None:
    """Put `end_tokens` in the generation config, so that transformers ends a completion where training did."""
    if end_tokens != get_eos_token_ids(model.generation_config):
        model.generation_config.eos_token_id = sorted(end_tokens)
