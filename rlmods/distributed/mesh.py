"""The degrees of parallelism of a learner, and the device meshes that arrange its ranks."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rlmods.utils.errors import InputError, check_at_least


@dataclass(frozen=True)
class Parallel:
    """The degrees of model parallelism. FSDP shards the weights in addition.

    Args:
        tensor: The number of workers that split each weight matrix.
        sequence: The number of workers that split each row's tokens.
        expert: The number of workers that split each layer's experts.

    Example:
        >>> from rlmods import Parallel
        >>> parallel = Parallel(tensor=2, sequence=2)
        >>> parallel.check(workers=8)
        >>> parallel
        Parallel(tensor=2, sequence=2, expert=1)
    """

    tensor: int = 1
    sequence: int = 1
    expert: int = 1

    def check(self, workers: int) -> None:
        """Raise `InputError` unless `workers` is a multiple of `tensor * sequence` and of `expert`."""
        check_at_least(1, workers=workers, tensor=self.tensor, sequence=self.sequence, expert=self.expert)
        if workers % (self.tensor * self.sequence) or workers % self.expert:
            raise InputError(f"workers must be a multiple of tensor x sequence, and of expert: {workers} with {self}.")


class DeviceMeshes:
    """Three meshes over all ranks. Tensor parallelism is innermost, because adjacent ranks have the fastest links.

    Attributes:
        dense: ("fsdp", "tp"): shards the weights other than experts.
        experts: ("efsdp", "ep"): shards the weights of experts.
        data: ("rows", "sequence", "tp"): partitions a batch's rows and each row's tokens.
    """

    def __init__(self, parallel: Parallel, device: torch.device) -> None:
        self.parallel = parallel
        self.device = device
        world_size = dist.get_world_size()
        fsdp_size = world_size // parallel.tensor
        self.dense = _create_mesh(device, fsdp=fsdp_size, tp=parallel.tensor)
        self.experts = _create_mesh(device, efsdp=world_size // parallel.expert, ep=parallel.expert)
        self.data = _create_mesh(
            device, rows=fsdp_size // parallel.sequence, sequence=parallel.sequence, tp=parallel.tensor
        )


def _create_mesh(device: torch.device, **sizes: int) -> DeviceMesh:
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
