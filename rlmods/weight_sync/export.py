"""Export of a policy's weights, in buckets, for a sampler in another process."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save
from torch import Tensor, nn

from rlmods.models.base import ModelWrapper
from rlmods.models.merged_weights import iterate_merged_weights
from rlmods.models.source_checkpoint import convert_to_checkpoint_format
from rlmods.models.trainable import unwrap_peft_model
from rlmods.models.trainable_state import gather_full_tensor, get_trainable_parameters, get_trainable_state
from rlmods.utils.errors import InputError
from rlmods.weight_sync.receiver import BUCKET_BYTES

if TYPE_CHECKING:
    from peft import PeftModel


def iter_weight_files(policy: nn.Module, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file of a `WeightReceiver.weight_format`.

    With sharded weights, every rank must iterate, because each tensor is gathered by a collective call.
    """
    if weight_format == "wrapper":
        yield from _iter_buckets(_iter_trainable_tensors(policy))
    elif weight_format == "adapter" and isinstance(policy, ModelWrapper) and policy.has_adapter:
        yield from _iter_adapter_files(policy.model)
    else:
        yield from _iter_buckets(iter_checkpoint_tensors(policy, dtype))


def iter_sampler_tensors(policy: nn.Module, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of `iter_weight_files` with the values that a sampler computes with. All ranks must iterate."""
    if weight_format == "wrapper":
        return _iter_trainable_tensors(policy)
    if weight_format == "adapter" and isinstance(policy, ModelWrapper) and policy.has_adapter:
        return _iter_scaled_adapter_tensors(policy.model, dtype)
    return iter_checkpoint_tensors(policy, dtype)


def iter_checkpoint_tensors(
    policy: nn.Module, dtype: torch.dtype, shapes_only: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Yield all weights in the checkpoint's format, with any adapter merged in. One layer is gathered at a time."""
    model = policy.get_submodule("model")
    # Buffers, such as a router's bias, are not rounded. Nor is an adapter, so each merged weight is rounded once.
    rounded_weights = {weight for name, weight in model.named_parameters() if "lora_" not in name}

    def fetch_tensor(value: Tensor) -> Tensor:
        value_dtype = dtype if value in rounded_weights else value.dtype
        if shapes_only:
            return torch.empty(value.shape, dtype=value_dtype, device="meta")
        return gather_full_tensor(value.detach().to(value_dtype))

    return convert_to_checkpoint_format(unwrap_peft_model(model), iterate_merged_weights(model, fetch_tensor))


def _iter_trainable_tensors(policy: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, value in get_trainable_state(policy).items():
        if not name.startswith("critic."):  # Sampling does not use the critic.
            yield name, gather_full_tensor(value)


def _iter_buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, bytes]]:
    """Yield safetensors files of at most `BUCKET_BYTES`, or of one tensor if that is larger."""
    bucket: dict[str, Tensor] = {}
    bucket_bytes = 0
    for index, (name, tensor) in enumerate(tensors):
        if bucket and bucket_bytes + tensor.nbytes > BUCKET_BYTES:
            yield f"before-{index:06d}.safetensors", save(bucket)
            bucket = {}
            bucket_bytes = 0
        bucket[name] = tensor.cpu().contiguous()
        bucket_bytes += tensor.nbytes
    yield "last.safetensors", save(bucket)


def _iter_adapter_files(model: PeftModel) -> Iterator[tuple[str, bytes]]:
    tensors = _gather_adapter(model)
    yield "adapter_config.json", json.dumps(model.active_peft_config.to_dict(), default=list).encode()
    yield "adapter_model.safetensors", save(tensors)


def _iter_scaled_adapter_tensors(model: PeftModel, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """vLLM rounds each `lora_B` to `dtype`, and then multiplies it by the layer's scaling, in host memory."""
    for name, tensor in _gather_adapter(model).items():
        if match := re.fullmatch(r"(.*)\.lora_(B\.weight|embedding_B)", name):
            yield name, tensor.to(dtype) * vars(model.get_submodule(match[1]))["scaling"][model.active_adapter]
        else:
            yield name, tensor


def _gather_adapter(model: PeftModel) -> dict[str, Tensor]:
    from peft import get_peft_model_state_dict

    for name in get_trainable_parameters(model):
        if not re.search(r"\.(lora_|trainable_tokens_)", name):
            raise InputError(
                f"{name} is trainable, but is not part of a LoRA adapter that vLLM can apply. To give vLLM merged "
                "weights instead, set vllm.merge_lora=true, or merge_lora=True on the sampler."
            )
    state = {name: gather_full_tensor(value) for name, value in get_trainable_state(model).items()}
    tensors = get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=False)
    return {name: value.cpu().contiguous() for name, value in tensors.items()}
