"""Checksums of the tensors that the kernels of one vLLM worker read. This module runs in that worker."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from rlmods.models.compute_weights import compute_fingerprint
from rlmods.weight_sync.checksums import compute_checksum

type ShardChecksum = tuple[str, bool, int | None, int]
"""A worker's shard of one projection: the tensor's name, whether it is a matrix, its checksum, and a hash that also
depends on the element order. The checksum is None if vLLM is known to change the values, as quantization does."""

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LORA_SLOTS_PATTERN = re.compile(r"(?:w13_|w2_)?lora_([ab])_stacked")


class ChecksumRecorder:
    """Computes the checksum of each tensor that `model.load_weights` reads, from any transport.

    Attributes:
        checksums: By name, those of the tensors that were read since the last `reset`.
    """

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.checksums: dict[str, Tensor] = {}
        self._dtype = dtype
        self._device = device
        self._is_enabled = True
        load_weights = model.load_weights
        model.load_weights = wraps(load_weights)(lambda weights: load_weights(self._record_tensors(weights)))

    def reset(self, is_enabled: bool = True) -> None:
        """Begin a load. Recording it copies each tensor that is in host memory to the device a second time."""
        self.checksums.clear()
        self._is_enabled = is_enabled

    def _record_tensors(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if self._is_enabled:
                self.checksums[name] = compute_checksum(tensor, self._dtype, self._device)
            yield name, tensor


def record_cpu_packing() -> None:
    """Make vLLM's CPU back end store the checksums of a matrix on the function that holds its opaque, packed copy."""
    from vllm.model_executor.layers import utils

    pack_weight: Callable[[nn.Module, bool], None] = utils.dispatch_cpu_unquantized_gemm

    def pack_and_record(layer: Any, remove_weight: bool) -> None:
        weight = layer.weight
        pack_weight(layer, remove_weight)
        if weight.ndim == 2 and not weight.is_meta:
            layer.cpu_linear.rlmods_checksums = _compute_shard_checksums("", weight, layer, weight.dtype)

    utils.dispatch_cpu_unquantized_gemm = pack_and_record


def compute_parameter_checksums(model: nn.Module, dtype: torch.dtype) -> list[ShardChecksum]:
    """Return the checksums of all parameters, in the layout that the kernels read. A tied parameter appears once."""
    checksums: list[ShardChecksum] = []
    for name, weight in model.named_parameters():
        layer_name, _, attribute = name.rpartition(".")
        layer = model.get_submodule(layer_name)
        if attribute == "weight" and not weight.numel():
            checksums += [(name, *checksum[1:]) for checksum in _get_packed_checksums(layer)]
        elif not weight.is_meta:
            checksums += _compute_shard_checksums(name, weight, layer, dtype)
    return checksums


def find_stale_packed_layers(model: nn.Module) -> list[str]:
    """Return the layers whose packed copy differs from their parameter, such as a tied output layer on a CPU."""
    return [
        name
        for name, layer in model.named_modules()
        if (packed_checksums := _get_packed_checksums(layer))
        and (weight := layer.get_parameter("weight")).numel()
        and packed_checksums != _compute_shard_checksums("", weight, layer, weight.dtype)
    ]


def compute_adapter_checksums(model: nn.Module, dtype: torch.dtype) -> list[ShardChecksum]:
    """Return the checksums of each layer's LoRA slot that the last forward pass used, if it used one."""
    checksums: list[ShardChecksum] = []
    for layer_name, layer in model.named_modules():
        attributes = vars(layer)
        if "punica_wrapper" not in attributes or (slot := int(attributes["punica_wrapper"].token_lora_indices[0])) < 0:
            continue
        base_layer = getattr(layer, "base_layer", layer)
        for attribute, slots in attributes.items():
            # A fused expert layer also has lists, which are views of its tuples.
            if not (match := _LORA_SLOTS_PATTERN.fullmatch(attribute)) or isinstance(slots, list):
                continue
            name = f"{layer_name}.lora_{match[1].upper()}"
            if match[1] == "b" and getattr(base_layer, "embed_scale", None) is not None:
                checksums.append((name, True, None, 0))
                continue
            for projection_slots in slots if isinstance(slots, tuple) else [slots]:
                checksums += _compute_shard_checksums(name, projection_slots[slot].squeeze(0), base_layer, dtype)
    return checksums


def _get_packed_checksums(layer: nn.Module) -> list[ShardChecksum]:
    return getattr(vars(layer).get("cpu_linear"), "rlmods_checksums", [])


def _compute_shard_checksums(name: str, tensor: Tensor, layer: nn.Module, dtype: torch.dtype) -> list[ShardChecksum]:
    """Split a fused matrix by projection, because tensor parallelism may shard queries but replicate keys."""
    is_matrix = tensor.ndim > 1
    if tensor.dtype not in _FLOAT_DTYPES or hasattr(tensor, "__tensor_flatten__"):  # TorchAO wraps quantized data.
        return [(name, is_matrix, None, 0)]
    row_counts: Sequence[int] = getattr(layer, "output_partition_sizes", ())
    is_fused = len(row_counts) > 1 and tensor.shape[:1] == (sum(row_counts),)
    return [
        (name, is_matrix, int(compute_checksum(shard, dtype)), zlib.crc32(compute_fingerprint(shard)))
        for shard in (tensor.detach().split(list(row_counts)) if is_fused else [tensor])
    ]
