"""Reads each rank's own shards of a model whose weights are lazy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

# Unstable API: it is how `from_pretrained` slices a checkpoint's tensor for any placements. It can go when torch's
# `distribute_tensor` accepts a source that it does not read in full.
from transformers.distributed.sharding_utils import DtensorShardOperation

from rlmods.kernels.device_memory import trim_host_heap
from rlmods.models.lazy_weights import LazyWeight, find_lazy_parameters, materialize_buffers, replace_parameters
from rlmods.models.model_configs import load_adapter_config, load_base_quantization, load_config
from rlmods.models.quantization import get_quantization_method


class _RowReader:
    """The interface of a safetensors slice. It reads only the requested rows of a lazy weight."""

    def __init__(self, weight: LazyWeight) -> None:
        self._weight = weight

    def get_shape(self) -> list[int]:
        return list(self._weight.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        rows, *columns = index if isinstance(index, tuple) else (slice(None),)
        return self._weight.read_uncast(rows)[:, *columns].to(self._weight.dtype, copy=True).contiguous()


def supports_lazy_loading(source: object) -> bool:
    """Return whether building a model from `source` is known to leave the weights of its files unchanged.

    That excludes a function, quantization, and an adapter that replaces weights or, like PiSSA, changes them.
    """
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, nn.Module)
    name = os.fspath(source)
    if get_quantization_method(load_config(name)) or load_base_quantization(name):
        return False
    if (adapter_config := load_adapter_config(name)) is None:
        return True
    from peft import load_peft_weights

    is_additive = all("lora_" in key or "trainable_tokens" in key for key in load_peft_weights(name, device="cpu"))
    return is_additive and getattr(adapter_config, "init_lora_weights", None) in (True, False, "gaussian")


@contextmanager
def load_local_shards(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Within the block, which shards `module`, its lazy parameters are meta tensors. Then this rank's part is read."""
    materialize_buffers(module)
    readers = {name: _RowReader(weight) for name, weight in module.named_parameters() if isinstance(weight, LazyWeight)}
    meta_weights: dict[Tensor, nn.Parameter] = {
        weight: nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)
        for weight in find_lazy_parameters(module)
    }
    replace_parameters(module, meta_weights)
    yield
    loaded_weights: dict[Tensor, nn.Parameter] = {}
    for name, reader in readers.items():
        weight = module.get_parameter(name)
        loaded_weights[weight] = nn.Parameter(_read_local_part(reader, weight, device), weight.requires_grad)
        trim_host_heap()  # The temporaries of a layout conversion leave holes between the shards.
    replace_parameters(module, loaded_weights)


def _read_local_part(reader: _RowReader, weight: Tensor, device: torch.device) -> Tensor:
    if not isinstance(weight, DTensor):
        return reader[slice(None),].to(device)
    shard = DtensorShardOperation(weight).shard_tensor(reader, device=device)
    return DTensor.from_local(shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
