"""Fits the passes of FSDP ranks into memory. Every choice is the same on all ranks, and suits the fullest device."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from rlmods.distributed.failure_barrier import FailureBarrier
from rlmods.learners.fsdp_root import count_unsharded_bytes
from rlmods.learners.memory import FailedPass, MicroBatchSizer
from rlmods.models.base import ModelWrapper, find_wrappers

_KEPT_MEMORY_FRACTION = 0.25
"""The largest share of the free memory that unsharded layers and their gradients may take for a whole step."""
_GATHERED_LAYER_COUNT = 3  # The running layer, the prefetched one, and the one whose gradients are being reduced.


class ShardedMicroBatchSizer(MicroBatchSizer):
    """Also decides whether the layers stay unsharded between passes. All methods are collective calls.

    Args:
        token_budget: The user's budget, or None.
        device: The device that runs the passes.
        barrier: Guards the collective calls.
        may_keep_layers: False reshards each layer after each use, whatever the free memory.
    """

    def __init__(
        self, token_budget: int | None, device: torch.device, barrier: FailureBarrier, may_keep_layers: bool
    ) -> None:
        super().__init__(token_budget, device)
        self._barrier = barrier
        self._may_keep_layers = may_keep_layers
        self._gathered_bytes = 0.0
        self.keeps_layers = False
        """The last result of `select_kept_layers`."""

    def select_kept_layers(self, module: nn.Module) -> bool:
        """Return whether the layers of `module`, which is sharded now, stay unsharded for the following passes."""
        wrappers = find_wrappers(module)
        local_trainable_count = sum(self._get_size(wrapper).trainable_count for wrapper in wrappers)
        layer_bytes = [
            count_unsharded_bytes(cast("nn.Module", layer), wrapper.compute_dtype)
            for wrapper in wrappers
            for layer in wrapper.model.modules()
            if isinstance(layer, FSDPModule)
        ]
        model_bytes = sum(count_unsharded_bytes(wrapper.model, wrapper.compute_dtype) for wrapper in wrappers)
        self.keeps_layers = self._may_keep_layers and all(
            self._barrier.all_gather(sum(layer_bytes) <= self._get_keepable_bytes(wrappers))
        )
        self._gathered_bytes = 0 if self.keeps_layers else _GATHERED_LAYER_COUNT * max(layer_bytes, default=0)
        if self._device.type != "cuda":  # A GPU's free memory is measured, and so excludes the kept weights.
            self._gathered_bytes += model_bytes - (0 if self.keeps_layers else sum(layer_bytes))
        elif torch.is_grad_enabled():  # The sharded gradients do not exist yet.
            self._gathered_bytes += 4 * local_trainable_count
        return self.keeps_layers

    def _get_keepable_bytes(self, wrappers: Sequence[ModelWrapper]) -> float:
        free_bytes = super()._get_free_bytes(wrappers)
        if self._device.type != "cuda":  # All ranks may share one host's memory.
            free_bytes /= dist.get_world_size()
        return _KEPT_MEMORY_FRACTION * free_bytes

    def _get_free_bytes(self, wrappers: Sequence[ModelWrapper]) -> float:
        return min(self._barrier.all_gather(super()._get_free_bytes(wrappers) - self._gathered_bytes))

    def _count_half_gradient_bytes(self, wrappers: Sequence[ModelWrapper]) -> int:
        return 0  # FSDP adds each layer's gradients to float32 ones as soon as they exist.

    def _reduce_memory(self, module: nn.Module, failed_pass: FailedPass | None) -> str | None:
        if self.keeps_layers:
            self._may_keep_layers = False
            return "with reshard_layers=true"
        return super()._reduce_memory(module, failed_pass)
