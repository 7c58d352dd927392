"""Exact checksums of weights, which a sync compares between the learner and each replica."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_MODULUS = 2**32
_CHUNK_SIZES = {"cpu": 2**17}  # The temporaries of a chunk stay in the CPU's cache.
_ACCELERATOR_CHUNK_SIZE = 2**23


class TensorChecksum(NamedTuple):
    value: int
    is_matrix: bool
    """Whether the tensor has at least two dimensions."""


type WeightChecksums = Mapping[str, TensorChecksum]
"""The checksum of each tensor of a sync, by its name in the sampler's `weight_format`."""


def compute_checksum(tensor: Tensor, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Return a scalar checksum of `tensor` rounded to `dtype`, computed on `device` without a host synchronization.

    It is the sum, modulo 2**32, of the cube of each element's bit pattern. So it is the same on every device, ignores
    the layout and zero padding, and adds up over shards and fused matrices. A plain sum of the bit patterns would miss
    an update that moves as many elements up as down.
    """
    device = device or tensor.device
    total = torch.zeros((), dtype=torch.int32, device=device)
    for chunk in tensor.detach().reshape(-1).split(_CHUNK_SIZES.get(device.type, _ACCELERATOR_CHUNK_SIZE)):
        rounded = chunk.to(device, dtype)
        if dtype == torch.float32:  # The low bits are often zero, and the cube would then discard the high bits.
            bits = rounded.view(torch.int32)
            bits = bits ^ (bits >> 16)
        else:
            bits = rounded.view(torch.int16).int()
        total += bits.mul_(bits * bits).sum(dtype=torch.int32)  # On a CPU, integer `pow` is ten times as slow.
    return total


def sum_checksums(checksums: Iterable[int]) -> int:
    """Return the checksum of the concatenation of tensors that have these `checksums`."""
    return sum(checksums) % _MODULUS


def compute_checksums(tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> dict[str, TensorChecksum]:
    """Return the checksum of each named tensor. No tensor is kept after it has been read."""
    pending = {name: (compute_checksum(tensor, dtype), tensor.ndim > 1) for name, tensor in tensors}
    return {name: TensorChecksum(int(value), is_matrix) for name, (value, is_matrix) in pending.items()}


def find_mismatched_names(expected: WeightChecksums, actual: Mapping[str, int]) -> list[str]:
    """Return the names in `expected` whose checksum is missing from `actual` or differs from it."""
    return [name for name, checksum in expected.items() if actual.get(name) != checksum.value]
