"""The root FSDP unit of a model, which decides the weights that stay unsharded between the passes of a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from rlmods.distributed.failure_barrier import FailureBarrier
from rlmods.learners.optimizer_step import drop_unwritten_gradients
from rlmods.models.base import find_wrappers


class FSDPRoot(nn.Module):
    """Holds the weights outside the layers, such as the embeddings. `fully_shard` makes it an `FSDPModule`.

    Args:
        module: The model. Its layers may already be FSDP units.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, which runs the model."""
        return function()

    def get_units(self) -> Sequence[FSDPModule]:
        """Return this unit, and then those of the layers."""
        return [unit for unit in self.modules() if isinstance(unit, FSDPModule)]

    @contextmanager
    def unshard_for_passes(self, keeps_layers: bool, barrier: FailureBarrier) -> Iterator[None]:
        """Enclose all passes of a step, or of a call without gradients. This is a collective call.

        The root's weights are gathered once, their gradients accumulate in place as in one process, and those are
        reduced once. With `keeps_layers`, the same holds for the layers, so no pass makes a collective call.
        """
        root, *layers = self.get_units()
        for unit in (root, *layers):
            _set_kept(unit, keeps_layers or unit is root)
        sharded_weights = set(self.parameters())
        try:
            with torch.no_grad():
                self(lambda: None)  # Unlike `unshard`, a call also initializes FSDP's shared state.
            for layer in layers if keeps_layers else ():
                layer.unshard()
            if not torch.is_grad_enabled():
                yield
                root.reset_iter_state()
                return
            weights = [weight for weight in self.parameters() if weight.requires_grad and weight not in sharded_weights]
            _allocate_gradients(weights)
            yield
            drop_unwritten_gradients(weights, barrier.all_gather)
            _reduce_gradients(root, layers)
        except BaseException:
            for weight in set(self.parameters()) - sharded_weights:  # A retry must not add to their gradients.
                weight.grad = None
            root.reset_iter_state()  # Otherwise the next pass would read freed weights.
            raise
        finally:
            for wrapper in find_wrappers(self.module):
                wrapper.backend.weights.release()


def count_unsharded_bytes(unit: nn.Module, compute_dtype: torch.dtype) -> int:
    """Return the size of the sharded weights of `unit` once they are gathered, with any gradients in float32."""
    weights = [weight for weight in unit.parameters() if isinstance(weight, DTensor)]
    gradient_count = sum(weight.numel() for weight in weights if weight.requires_grad and torch.is_grad_enabled())
    return compute_dtype.itemsize * sum(map(Tensor.numel, weights)) + 4 * gradient_count


def _set_kept(unit: FSDPModule, is_kept: bool) -> None:
    unit.set_reshard_after_forward(not is_kept, recurse=False)
    unit.set_reshard_after_backward(not is_kept, recurse=False)
    unit.set_requires_gradient_sync(not is_kept, recurse=False)


def _allocate_gradients(weights: Sequence[nn.Parameter]) -> None:
    for weight in weights:
        weight.grad_dtype = torch.float32  # The unsharded weight may have 16 bits.
        weight.grad = torch.zeros_like(weight, dtype=torch.float32)


def _reduce_gradients(root: FSDPModule, layers: Sequence[FSDPModule]) -> None:
    """Reduce-scatter the gradients that the kept units have accumulated, and reshard those units."""
    for unit in (root, *layers):
        unit.set_reshard_after_backward(True, recurse=False)
        unit.set_requires_gradient_sync(True, recurse=False)
    # Any backward pass through the root ends by reducing all units. `finalize_backward` needs a newer torch than 2.13.
    cast("nn.Module", root)(lambda: torch.zeros((), requires_grad=True).clone()).backward()
    for unit in (root, *layers):
        _set_kept(unit, False)
