"""One rank of a learner whose weights, gradients and optimizer state are sharded with FSDP2."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rlmods.core.protocols import StateDict
from rlmods.distributed.mesh import DeviceMeshes
from rlmods.distributed.process_group import DistributedGroup
from rlmods.learners.distributed_checkpoint import save_shards
from rlmods.learners.learner import Learner
from rlmods.learners.micro_batch_runner import MicroBatchRunner
from rlmods.learners.module_access import find_teachers
from rlmods.learners.optimizers import OptimizerSource
from rlmods.learners.parallel import parallelize
from rlmods.learners.sharded_export import save_sharded_policy
from rlmods.learners.sharded_runner import ShardedMicroBatchRunner
from rlmods.models.lazy_weights import materialize_weights
from rlmods.models.trainable_state import compute_frozen_checksum
from rlmods.objectives import Loss


class ShardedLearner(Learner):
    """Every rank must make the same calls with the same batch. The constructor makes no collective call.

    Args:
        meshes: The arrangement of the ranks.
        reshard_layers: Free each layer's unsharded weights after each use, even if there is memory to keep them for
            the whole step. The other arguments are those of `Learner`.
    """

    def __init__(
        self,
        meshes: DeviceMeshes,
        policy: nn.Module,
        loss: Loss,
        optimizer: OptimizerSource,
        *,
        reshard_layers: bool = False,
        **options: Any,
    ) -> None:
        self._meshes = meshes
        self._reshard_layers = reshard_layers
        self._frozen_checksum = compute_frozen_checksum(policy)
        self._fsdp_roots = {policy: parallelize(policy, meshes)}
        reference = options.get("reference")
        if reference is not None and list(reference.parameters()):
            reference.requires_grad_(False)
            self._fsdp_roots[reference] = parallelize(reference, meshes, uses_model_parallelism=False)
        for teacher in find_teachers(policy):
            materialize_weights(teacher, meshes.device)
        super().__init__(policy, loss.to(meshes.device), optimizer, **options)
        self._move_to(meshes.device)
        self._loss_scale = 1 / meshes.parallel.sequence  # Each rank that splits a row computes that row's whole loss.

    def save_file(self, file: Path) -> None:
        """Write this rank's shards of the checkpoint. This is a collective call."""
        save_shards(self.state_dict(), file)

    def save_pretrained(self, directory: Path, merge: bool = True, save_dtype: str | None = None) -> None:
        """Save the policy as its wrapper does, without gathering it. This is a collective call."""
        self.reload()
        save_sharded_policy(self.policy, directory, merge, save_dtype)

    def _set_up_ranks(self, token_budget: int | None) -> tuple[MicroBatchRunner, DistributedGroup]:
        runner = ShardedMicroBatchRunner(token_budget, self._meshes, self._fsdp_roots, self._reshard_layers)
        return runner, DistributedGroup(self._meshes.dense["fsdp"].get_group())

    def _move_to(self, device: torch.device) -> None:
        for root in self._fsdp_roots.values():  # Only the root's `to` also moves the shards that FSDP all-gathers.
            root.to(device)
        super()._move_to(device)

    def _get_frozen_checksum(self) -> int:
        return self._frozen_checksum

    def _needs_resharding(self, state: StateDict) -> bool:
        return not any(isinstance(value, DTensor) for value in state["weights"].values())
