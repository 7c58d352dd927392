"""Exports a model in the format of the checkpoint that it was loaded from."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from rlmods.models.compute_weights import find_float32_parameters
from rlmods.models.merged_weights import iterate_merged_weights
from rlmods.models.quantization import dequantize_saved_tensors, get_bitsandbytes_method
from rlmods.models.quantized_layers import dequantize_layers, is_quantized
from rlmods.models.source_checkpoint import (
    convert_to_checkpoint_format,
    get_source_checkpoint,
    is_extracted,
)
from rlmods.models.trainable import has_adapter, merge_adapter
from rlmods.models.types import TransformersModel


class ExportRequest(NamedTuple):
    """The arguments of `export_model`."""

    model: TransformersModel
    directory: Path
    dtype: torch.dtype
    merge: bool


class SourceParts(NamedTuple):
    """What makes the export of an extracted language model a multimodal checkpoint again."""

    tensors: dict[str, Tensor]
    """Those outside the language model."""
    config: PreTrainedConfig


_recorded_exports: ContextVar[list[ExportRequest] | None] = ContextVar("recorded_exports", default=None)


@contextmanager
def record_exports() -> Iterator[list[ExportRequest]]:
    """Within the block, `export_model` only creates its directory, and appends its arguments to the yielded list."""
    requests: list[ExportRequest] = []
    with _recorded_exports.set(requests):
        yield requests


def export_model(model: TransformersModel, directory: Path, dtype: torch.dtype, merge: bool) -> None:
    """Save `model` in `dtype`. With a LoRA adapter and `merge=False`, save the adapter alone."""
    if (requests := _recorded_exports.get()) is not None:
        directory.mkdir(parents=True, exist_ok=True)
        requests.append(ExportRequest(model, directory, dtype, merge))
        return
    model = prepare_for_export(model, dtype, merge)
    if source_parts := read_source_parts(model, dtype):
        _save_with_source(model, source_parts, directory)
    else:
        model.save_pretrained(directory)
    # transformers deletes the shards of an earlier save, but not their index, which vLLM would follow.
    if (directory / SAFE_WEIGHTS_NAME).exists():
        (directory / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
    if source := get_source_checkpoint(model):
        source.copy_processor_files(directory)


def read_source_parts(model: TransformersModel, dtype: torch.dtype) -> SourceParts | None:
    """Return the rest of the multimodal checkpoint that `model` was extracted from, if any, in `dtype`."""
    source = get_source_checkpoint(model)
    if not (source and is_extracted(model)):
        return None
    unloaded_tensors = source.read_unloaded_tensors()
    if not unloaded_tensors:
        warnings.warn(
            f"Found no safetensors weights outside the language model in {source.name!r}, "
            "so the export has the text-only architecture.",
            stacklevel=1,
        )
        return None
    config = deepcopy(source.config)
    if get_bitsandbytes_method(config):  # The language model is exported dense, so the other layers must be too.
        unloaded_tensors = dequantize_saved_tensors(unloaded_tensors)
        del config.quantization_config
    config.text_config = deepcopy(model.config)
    config.tie_word_embeddings = model.config.tie_word_embeddings
    for subconfig in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        subconfig.dtype = dtype
    tensors = {
        name: value.to(dtype) if value.is_floating_point() else value for name, value in unloaded_tensors.items()
    }
    return SourceParts(tensors, config)


def _save_with_source(model: TransformersModel, source_parts: SourceParts, directory: Path) -> None:
    tensors = source_parts.tensors
    for name, tensor in convert_to_checkpoint_format(model, iterate_merged_weights(model, Tensor.detach)):
        is_view = tensor.untyped_storage().nbytes() != tensor.nbytes  # Such as one expert. Views cannot be saved.
        tensors[name] = tensor.to("cpu", copy=is_view)
    directory.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(tensors, directory)
    source_parts.config.save_pretrained(directory)
    model.generation_config.save_pretrained(directory)


def build_dtype_selector(model: TransformersModel, dtype: torch.dtype, merge: bool) -> Callable[[Tensor], torch.dtype]:
    """Return the function from a parameter or a buffer of `model` to its dtype in an export in `dtype`."""
    float32_weights = find_float32_parameters(model)
    if merge:  # An adapter is merged unrounded, so that each merged weight is rounded once.
        float32_weights |= _find_adapter_weights(model)

    def select_dtype(tensor: Tensor) -> torch.dtype:
        if not (isinstance(tensor, nn.Parameter) and tensor.is_floating_point()):
            return tensor.dtype
        return torch.float32 if tensor in float32_weights else dtype

    return select_dtype


def prepare_for_export(model: TransformersModel, dtype: torch.dtype, merge: bool) -> TransformersModel:
    """Return `model` with its parameters in `dtype`, and with `merge`, any LoRA adapter merged in.

    If that changes anything, the result is a copy on the host: a GPU may lack the memory for one, and merging and
    unmerging in place would round the base weights.
    """
    needs_merge = merge and has_adapter(model)
    is_saved_in_full = merge or not has_adapter(model)
    needs_dequantization = is_saved_in_full and is_quantized(model)
    adapter_weights = _find_adapter_weights(model)
    get_dtype = build_dtype_selector(model, dtype, merge)
    saved_weights = [
        weight for weight in model.parameters() if is_saved_in_full or weight.requires_grad or weight in adapter_weights
    ]
    if not (needs_merge or needs_dequantization) and all(weight.dtype == get_dtype(weight) for weight in saved_weights):
        return model
    copies = {id(weight): weight for weight in model.parameters()}
    for weight in saved_weights:
        copies[id(weight)] = nn.Parameter(weight.detach().to("cpu", get_dtype(weight), copy=True), weight.requires_grad)
    model = deepcopy(model, copies)
    if needs_dequantization:
        dequantize_layers(model, dtype)
    return merge_adapter(model) if needs_merge else model


def _find_adapter_weights(model: TransformersModel) -> set[nn.Parameter]:
    return {weight for name, weight in model.named_parameters() if "lora_" in name}
