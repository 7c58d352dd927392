"""Saves a sharded policy in transformers' format. The ranks gather one layer at a time, and each writes some files."""

import json
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from rlmods.core.protocols import LanguagePolicy
from rlmods.distributed.failure_barrier import FailureBarrier
from rlmods.models.base import find_wrappers
from rlmods.models.merged_weights import iterate_merged_weights
from rlmods.models.saving import build_dtype_selector, read_source_parts, record_exports
from rlmods.models.source_checkpoint import convert_to_checkpoint_format, get_source_checkpoint
from rlmods.models.trainable import has_adapter, unwrap_peft_model
from rlmods.models.trainable_state import gather_full_tensor
from rlmods.models.types import TransformersModel

_MIN_FILE_BYTES = 2**24
_MAX_FILE_BYTES = 2**30
_WEIGHT_FILE_PATTERN = r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"


def save_sharded_policy(policy: nn.Module, directory: Path, merge: bool, save_dtype: str | None) -> None:
    """Do what `policy.save_pretrained` does. This is a collective call, and `directory` must be on shared storage."""
    models = [wrapper.model for wrapper in find_wrappers(policy)]
    barrier = FailureBarrier(is_enabled=True)

    def gather_tensor(tensor: Tensor) -> Tensor:
        barrier.check_ranks()
        return gather_full_tensor(tensor)

    with barrier.propagate_errors():
        with record_exports() as exports:
            if dist.get_rank() == 0:  # This writes the tokenizer and the heads, which are replicated.
                cast("LanguagePolicy", policy).save_pretrained(directory, merge, save_dtype)
        local_requests = [(models.index(export.model), *export[1:]) for export in exports]
        for model_index, model_directory, dtype, merges in barrier.all_gather(local_requests)[0]:
            model = models[model_index]
            if has_adapter(model) and not merges:
                _save_adapter(model, model_directory, dtype, gather_tensor)
            else:
                _save_model(model, model_directory, dtype, gather_tensor, barrier)
            if dist.get_rank() == 0 and (source := get_source_checkpoint(unwrap_peft_model(model))):
                source.copy_processor_files(model_directory)


def _save_adapter(
    model: TransformersModel, directory: Path, dtype: torch.dtype, gather_tensor: Callable[[Tensor], Tensor]
) -> None:
    # Peft also saves the base weights of embeddings that have an adapter.
    embeddings = [model.get_input_embeddings(), model.get_output_embeddings()]
    saved_weights = {weight for layer in embeddings if hasattr(layer, "base_layer") for weight in layer.parameters()}
    state = model.state_dict()
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in state and (weight.requires_grad or "lora_" in name):
            state[name] = gather_tensor(weight.detach().to(dtype)).cpu()
        elif name in state and weight in saved_weights:
            state[name] = gather_tensor(weight.detach()).cpu()
    if dist.get_rank() == 0:
        model.save_pretrained(directory, state_dict=state)


def _save_model(
    model: TransformersModel,
    directory: Path,
    dtype: torch.dtype,
    gather_tensor: Callable[[Tensor], Tensor],
    barrier: FailureBarrier,
) -> None:
    base_model = unwrap_peft_model(model)
    select_dtype = build_dtype_selector(model, dtype, merge=True)
    unties_embeddings = _has_adapter_on_tied_embeddings(model)

    def fetch_tensor(tensor: Tensor) -> Tensor:
        return gather_tensor(tensor.detach().to(select_dtype(tensor)))

    tensors = convert_to_checkpoint_format(base_model, iterate_merged_weights(model, fetch_tensor, unties_embeddings))
    model_bytes = dtype.itemsize * sum(weight.numel() for weight in model.parameters())
    max_file_bytes = min(max(model_bytes // (2 * dist.get_world_size()), _MIN_FILE_BYTES), _MAX_FILE_BYTES)
    is_main_rank = dist.get_rank() == 0
    source_parts = read_source_parts(base_model, dtype) if is_main_rank else None
    tensor_sizes = _write_files(tensors, directory, max_file_bytes, source_parts.tensors if source_parts else {})
    barrier.check_ranks()  # All files exist now.
    if not is_main_rank:
        return
    _publish_files(directory, tensor_sizes)
    if source_parts:
        config = source_parts.config
    else:
        config = deepcopy(base_model.config)
        config.dtype = dtype
        config.architectures = [type(base_model).__name__]
        vars(config).pop("quantization_config", None)  # The export is dense.
    if unties_embeddings:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    # Private API: it can go when transformers can save a model's config and custom code without its weights.
    if base_model._auto_class is not None:
        custom_object_save(base_model, directory, config=config)
    config.save_pretrained(directory)
    if base_model.can_generate():
        base_model.generation_config.save_pretrained(directory)


def _has_adapter_on_tied_embeddings(model: TransformersModel) -> bool:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    is_adapted = any(hasattr(layer, "base_layer") for layer in layers)
    return is_adapted and layers[1] is not None and layers[0].weight is layers[1].weight


def _write_files(
    tensors: Iterable[tuple[str, Tensor]], directory: Path, max_file_bytes: int, extra_tensors: dict[str, Tensor]
) -> list[dict[str, int]]:
    """Write this rank's share of the files, and return each file's tensor sizes. File 0 also gets `extra_tensors`."""
    sizes_by_file: list[dict[str, int]] = [{}]
    bucket = extra_tensors.copy()
    file_bytes = 0

    def is_local_file() -> bool:
        return (len(sizes_by_file) - 1) % dist.get_world_size() == dist.get_rank()

    def write_bucket() -> None:
        if is_local_file():
            save_file(bucket, _get_partial_file(directory, len(sizes_by_file) - 1), metadata={"format": "pt"})
        bucket.clear()

    for name, tensor in tensors:
        if file_bytes and file_bytes + tensor.nbytes > max_file_bytes:
            write_bucket()
            sizes_by_file.append({})
            file_bytes = 0
        sizes_by_file[-1][name] = tensor.nbytes
        file_bytes += tensor.nbytes
        if is_local_file():  # A copy, because a view, such as one expert, cannot be saved.
            bucket[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    write_bucket()
    sizes_by_file[0] |= {name: tensor.nbytes for name, tensor in extra_tensors.items()}
    return sizes_by_file


def _publish_files(directory: Path, sizes_by_file: list[dict[str, int]]) -> None:
    """Replace the weights of any earlier model in `directory` with the new files, and write their index."""
    for file in directory.iterdir():
        if re.fullmatch(_WEIGHT_FILE_PATTERN, file.name):
            file.unlink()
    file_count = len(sizes_by_file)
    if file_count == 1:
        _get_partial_file(directory, 0).rename(directory / SAFE_WEIGHTS_NAME)
        return
    weight_map: dict[str, str] = {}
    for index, sizes in enumerate(sizes_by_file):
        filename = f"model-{index + 1:05d}-of-{file_count:05d}.safetensors"
        _get_partial_file(directory, index).rename(directory / filename)
        weight_map |= dict.fromkeys(sizes, filename)
    total_size = sum(chain.from_iterable(sizes.values() for sizes in sizes_by_file))
    index_content = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (directory / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index_content, indent=2, sort_keys=True) + "\n")


def _get_partial_file(directory: Path, index: int) -> Path:
    return directory / f"model-{index:05d}.partial"
