"""Plans and runs the passes of one FSDP rank, in agreement with the other ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key
from rlmods.distributed.failure_barrier import FailureBarrier
from rlmods.distributed.mesh import DeviceMeshes, Parallel
from rlmods.distributed.process_group import DistributedGroup
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.learners.fsdp_root import FSDPRoot
from rlmods.learners.memory import FailedPass, is_out_of_memory
from rlmods.learners.micro_batch_plan import MicroBatch
from rlmods.learners.micro_batch_runner import MicroBatchRunner
from rlmods.learners.plan_alignment import align_plan, get_plan_shape
from rlmods.learners.sharded_memory import ShardedMicroBatchSizer


class ShardedMicroBatchRunner(MicroBatchRunner):
    """Unless the layers stay unsharded, each layer of each pass is a collective call, and the plans are aligned.

    Args:
        token_budget: The maximum number of tokens per micro-batch. None selects it automatically.
        meshes: The arrangement of the ranks.
        fsdp_roots: The root unit of each sharded module.
        reshard_layers: The argument of `ShardedLearner`.
    """

    def __init__(
        self,
        token_budget: int | None,
        meshes: DeviceMeshes,
        fsdp_roots: Mapping[nn.Module, FSDPRoot],
        reshard_layers: bool,
    ) -> None:
        super().__init__(token_budget, meshes.device, DistributedGroup(meshes.data["rows"].get_group()))
        self._fsdp_roots = fsdp_roots
        # Model parallelism makes collective calls inside the layers, which the barrier cannot guard.
        is_data_parallel = meshes.parallel == Parallel()
        self._barrier = FailureBarrier(is_enabled=is_data_parallel)
        for root in fsdp_roots.values():
            for unit in root.get_units():
                self._barrier.guard_collectives(unit)
        self._sizer: ShardedMicroBatchSizer = ShardedMicroBatchSizer(
            token_budget, meshes.device, self._barrier, may_keep_layers=is_data_parallel and not reshard_layers
        )

    def run_forward(
        self, module: nn.Module, micro_batch: MicroBatch, batch: TensorDict, forward: Callable[[TensorDict], TensorDict]
    ) -> TensorDict:
        if micro_batch.is_dummy and isinstance(module, TransformersWrapper):
            forward = partial(_run_without_actions, forward, module.resolve_key("action_mask"))
        run_forward = partial(super().run_forward, module, micro_batch, batch, forward)
        root = self._fsdp_roots.get(module)
        if root is None:
            return run_forward()
        outputs = []

        def compute_output_tensors() -> list[Tensor]:  # FSDP registers its backward hooks on a list, not a TensorDict.
            outputs.append(run_forward())
            tensors = [value for value in outputs[0].values(True, True) if isinstance(value, Tensor)]
            # Private API: FSDP warns about views. It can go when a tensor has a public accessor for a view's base.
            return [tensor if tensor._base is None else tensor._base for tensor in tensors]

        root(compute_output_tensors)
        return outputs.pop()

    def run_with_retries[Result](self, module: nn.Module, run_passes: Callable[[], Result]) -> Result:
        """If any rank runs out of memory, all ranks abandon their passes, apply the same remedy and repeat them."""
        root = self._fsdp_roots.get(module)
        has_failed_locally = False

        def run_on_all_ranks() -> Result:
            nonlocal has_failed_locally
            has_failed_locally = False
            with self._barrier.propagate_errors():
                try:
                    keeps_layers = self._sizer.select_kept_layers(module)
                    with root.unshard_for_passes(keeps_layers, self._barrier) if root else nullcontext():
                        return run_passes()
                except Exception as error:
                    has_failed_locally = is_out_of_memory(error)
                    raise

        def get_failed_pass() -> FailedPass | None:
            failed_pass = self._pop_failed_pass(module)
            return next(filter(None, self._barrier.all_gather(failed_pass if has_failed_locally else None)), None)

        try:
            if not self._barrier.is_enabled:  # The other ranks may be blocked in a collective call of the failed pass.
                return run_on_all_ranks()
            return self._sizer.run_with_retries(module, run_on_all_ranks, get_failed_pass)
        finally:
            self._last_pass = None

    def _align_plan(
        self, plan: list[MicroBatch], module: nn.Module, row_groups: Sequence[list[int]]
    ) -> list[MicroBatch]:
        if module not in self._fsdp_roots or self._sizer.keeps_layers or not row_groups:
            return plan
        return align_plan(plan, self._barrier.all_gather(get_plan_shape(plan)), dummy_rows=row_groups[0])


def _run_without_actions(forward: Callable[[TensorDict], TensorDict], mask_key: Key, rows: TensorDict) -> TensorDict:
    """Return `forward(rows)` with zeros as outputs. The model runs on one token per row, not on whole prompts."""
    action_mask = rows[mask_key]
    return forward(rows.set(mask_key, torch.zeros_like(action_mask))).set(mask_key, action_mask)
