"""Collective operations over a process group, which also work in a single process."""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Self

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor

BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
"""The `torch.distributed` backend for each device type."""


class DistributedGroup:
    """A wrapper of a process group. With `group=None`, the world size is 1 and nothing is communicated."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.world_size: int = 1 if group is None else group.size()

    @classmethod
    def from_launcher(cls) -> Self:
        """Return the group of all processes that torchrun or accelerate started, and initialize it if necessary."""
        if get_launcher_rank() is None:
            return cls()
        if not dist.is_initialized():
            dist.init_process_group(BACKENDS["cuda" if torch.cuda.is_available() else "cpu"])
        return cls(dist.group.WORLD)

    def all_gather[T](self, local_value: T) -> list[T]:
        """Return each rank's `local_value`, which must be picklable, in rank order."""
        values = [local_value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, local_value, self.group)
        return values

    def all_reduce_metrics(self, local_metrics: Mapping[str, float | Tensor]) -> dict[str, float]:
        """Return the sum of each scalar over the ranks. A rank that lacks a name contributes 0."""
        metrics_by_rank = self.all_gather({name: float(value) for name, value in local_metrics.items()})
        names = dict.fromkeys(name for metrics in metrics_by_rank for name in metrics)
        return {name: sum(metrics.get(name, 0) for metrics in metrics_by_rank) for name in names}

    def all_reduce_sum(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over the ranks."""
        if self.world_size == 1:
            return
        operations = [dist.all_reduce(tensor, group=self.group, async_op=True) for tensor in tensors]
        for operation in operations:
            operation.wait()

    def all_ranks_match(self, batches: Iterable[TensorDict]) -> bool:
        """Return whether the tensors of `batches` have the same checksums on all ranks."""
        if self.world_size == 1:
            return True
        checksums = [
            _compute_checksum(value)
            for batch in batches
            for value in batch.values(include_nested=True, leaves_only=True, sort=True)
            if torch.is_tensor(value)
        ]
        return all(rank_checksums == checksums for rank_checksums in self.all_gather(checksums))


def get_launcher_rank() -> int | None:
    """Return this process's rank if torchrun or accelerate started several processes, and otherwise None."""
    return int(os.environ["RANK"]) if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1 else None


def _compute_checksum(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy())
