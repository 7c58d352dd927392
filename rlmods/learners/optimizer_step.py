"""The optimizer step: gradient all-reduce, clipping, the update, and offloading of the optimizer's state."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from rlmods.distributed.process_group import DistributedGroup
from rlmods.learners.optimizers import ChainedOptimizer
from rlmods.models.trainable_state import get_local_tensor


def compute_clip_scale(norm: Tensor, max_norm: float | None) -> Tensor:
    """Return the factor, at most 1, that clips a gradient of this `norm`. It does not branch, so it can be traced."""
    return ((max_norm or math.inf) / (norm + 1e-6)).clamp(max=1)


def drop_unwritten_gradients(weights: Sequence[Tensor], all_gather: Callable[[list[bool]], list[list[bool]]]) -> None:
    """Set each preallocated gradient that no rank has written to None, so that the optimizer skips its weight."""
    # Private API: `_version` counts in-place writes. It can go when torch exposes that counter publicly.
    is_written = [weight.grad is not None and weight.grad._version > 0 for weight in weights]
    for weight, *is_written_by_rank in zip(weights, *all_gather(is_written), strict=True):
        if not any(is_written_by_rank):
            weight.grad = None


class OptimizerStep:
    """Turns the accumulated gradients into an update of the weights.

    Args:
        weights: The trainable weights. Each is a sharded `DTensor`, or is replicated on all ranks of `group`.
        optimizer: The optimizer of `weights`.
        group: The ranks over which the gradients of replicated weights are summed.
        offload_state: Keep the optimizer's state in host memory between steps.

    Attributes:
        is_uncommitted: True from the start of an optimizer step until the learner has recorded its end.
    """

    def __init__(
        self, weights: Sequence[nn.Parameter], optimizer: Optimizer, group: DistributedGroup, offload_state: bool
    ) -> None:
        self._weights = weights
        self._optimizer = optimizer
        self._group = group
        self._offload_state = offload_state
        self._replicated_weights = [weight for weight in weights if not isinstance(weight, DTensor)]
        self._has_stepped = False
        self.is_uncommitted = False

    def count_missing_state_bytes(self) -> int:
        """Return the device memory that the next step may allocate for the optimizer's state: two float32 moments."""
        is_resident = self._has_stepped and not self._offload_state
        return 0 if is_resident else 8 * sum(get_local_tensor(weight).numel() for weight in self._weights)

    def allocate_gradients(self) -> None:
        """Allocate zero gradients before the passes. Allocated between activations, they would fragment the heap."""
        for weight in self._weights:
            weight.grad = None if isinstance(weight, DTensor) else torch.zeros_like(weight)

    def reduce_and_clip_gradients(self, max_norm: float | None, loss_scale: float = 1) -> float:
        """Sum the gradients over the ranks, divide them by `loss_scale`, clip them, and return their unclipped norm."""
        gradients = self._reduce_gradients()
        is_sharded = len(self._replicated_weights) < len(self._weights)
        norm = _compute_sharded_norm(gradients) if is_sharded else float(nn.utils.get_total_norm(gradients))
        norm /= loss_scale
        scale = 1 / loss_scale
        if max_norm and max_norm < norm < math.inf:
            scale *= float(compute_clip_scale(torch.tensor(norm, dtype=torch.float64), max_norm))
        if scale != 1 and gradients:
            # Private API. It can go when `clip_grads_with_norm_` takes plain tensors and DTensors of several meshes.
            torch._foreach_mul_(list(map(get_local_tensor, gradients)), scale)
        return norm

    def apply_gradients(self, norm: float) -> None:
        """Step the optimizer if the gradient's `norm` is finite, and free the gradients."""
        if math.isfinite(norm):
            self._step_optimizer()
        self.free_gradients()

    def free_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def initialize_state(self) -> None:
        """Create the optimizer's state by a step on zero gradients. A checkpoint must then overwrite the weights."""
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self._step_optimizer()
        self.free_gradients()

    def restore_state_device(self) -> None:
        """Move the optimizer's state to where it stays between steps."""
        self._move_state(torch.device("cpu") if self._offload_state else self._weights[0].device)

    def _reduce_gradients(self) -> list[Tensor]:
        """All-reduce the gradients that FSDP does not, and return all gradients."""
        weights = self._replicated_weights
        drop_unwritten_gradients(weights, self._group.all_gather)
        self._group.all_reduce_sum(weight.grad for weight in weights if weight.grad is not None)
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def _step_optimizer(self) -> None:
        if self._offload_state:
            self._move_state(self._weights[0].device)
        self.is_uncommitted = True
        # Replicated heads may be in one parameter group with sharded weights. This context is experimental API, and
        # can go when torch's optimizers accept such a group.
        with implicit_replication():
            self._optimizer.step()
        self._has_stepped = True
        if self._offload_state:
            self.restore_state_device()

    def _move_state(self, device: torch.device) -> None:
        """Move all state but scalars, such as step counts, whose device the optimizer chooses."""
        optimizers = self._optimizer.optimizers if isinstance(self._optimizer, ChainedOptimizer) else [self._optimizer]
        for optimizer in optimizers:
            for state in optimizer.state.values():
                state |= {
                    key: value.to(device) for key, value in state.items() if torch.is_tensor(value) and value.ndim
                }


def _compute_sharded_norm(gradients: Sequence[Tensor]) -> float:
    """Return the global L2 norm. `get_total_norm` cannot mix meshes, such as those of experts and of dense weights."""
    squared_norm = torch.zeros((), dtype=torch.float64)
    for gradient in gradients:
        squared_norm = squared_norm + get_local_tensor(gradient).norm().double().square() / _count_replicas(gradient)
    dist.all_reduce(squared_norm)
    return float(squared_norm.sqrt())


def _count_replicas(tensor: Tensor) -> int:
    """Return the number of ranks that hold each element of `tensor`."""
    if not isinstance(tensor, DTensor):
        return dist.get_world_size()
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return dist.get_world_size() // math.prod(size for size, placement in dimensions if not placement.is_replicate())
