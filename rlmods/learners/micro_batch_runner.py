"""Plans the micro-batches of a batch, and runs a module's forward pass on each."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key, build_missing_key_error, group_rows_by_id
from rlmods.core.micro_batches import count_pass_tokens, partition_by_rank, plan_micro_batches
from rlmods.core.token_records import EXPERTS_KEY
from rlmods.distributed.process_group import DistributedGroup
from rlmods.inference.wrapper import TransformersWrapper
from rlmods.learners.memory import FailedPass, MicroBatchSizer
from rlmods.learners.micro_batch_plan import MicroBatch, assign_shared_prefixes
from rlmods.learners.module_access import get_marked_tokens, resolve_module_key, uses_prefix_tree, write_outputs
from rlmods.utils.prefixes import unpad_rows


class MicroBatchRunner:
    """Runs the forward passes of one data-parallel rank.

    Args:
        token_budget: The maximum number of tokens per micro-batch. None selects it automatically.
        device: The device that runs the passes.
        group: The data-parallel ranks.

    Attributes:
        is_batch_replicated: Whether all ranks have the same batch, and so each runs a partition of its rows.
            Otherwise each rank runs all rows of its own batch.
    """

    def __init__(self, token_budget: int | None, device: torch.device, group: DistributedGroup) -> None:
        self.token_budget = token_budget
        self.device = device
        self.group = group
        self.is_batch_replicated = True
        self._sizer = MicroBatchSizer(token_budget, device)
        self._last_pass: tuple[MicroBatch, TensorDict] | None = None

    def create_plan(
        self, module: nn.Module, batch: TensorDict, row_indices: Iterable[int], group_by_key: Key | None = None
    ) -> list[MicroBatch]:
        """Return this rank's micro-batches for `row_indices`. Rows with equal `batch[group_by_key]` stay together."""
        required_rows = set(row_indices)
        if group_by_key is None:
            row_groups = [[index] for index in range(len(batch))]
        else:
            row_groups = group_rows_by_id(batch[group_by_key])
        row_groups = [row_group for row_group in row_groups if required_rows.intersection(row_group)]
        has_tokens = all(resolve_module_key(module, key) in batch for key in ("tokens", "attention_mask"))
        tokens = get_marked_tokens(module, batch) if has_tokens else None
        group_sizes = {row_group[0]: len(row_group) for row_group in row_groups}  # By the group's first row.
        plan = [
            MicroBatch(rows, is_splittable=tokens is not None and len(rows) > group_sizes[rows[0]])
            for rows in self._partition_rows(module, batch, tokens, row_groups)
        ]
        if tokens is not None:
            self._share_prefixes(plan, module, batch, tokens)
        return self._align_plan(plan, module, row_groups)

    def run_forward(
        self, module: nn.Module, micro_batch: MicroBatch, batch: TensorDict, forward: Callable[[TensorDict], TensorDict]
    ) -> TensorDict:
        """Return `forward`, a function that calls `module`, of the rows of `batch` that `micro_batch` selects."""
        self._last_pass = micro_batch, batch
        rows = batch[micro_batch.row_indices].to(self.device)
        if micro_batch.prefix is None:
            return forward(rows)
        assert isinstance(module, TransformersWrapper)
        with module.use_shared_prefix(micro_batch.prefix):
            return forward(rows)

    def run_with_retries[Result](self, module: nn.Module, run_passes: Callable[[], Result]) -> Result:
        """Return `run_passes()`, which plans and runs passes of `module`, and makes no collective call.

        After an out-of-memory error it is called again, and its plans then need less memory.
        """
        try:
            return self._sizer.run_with_retries(module, run_passes, partial(self._pop_failed_pass, module))
        finally:
            self._last_pass = None

    def compute_outputs(self, module: nn.Module, batch: TensorDict, keys: Sequence[Key]) -> list[Tensor]:
        """Return what `module` writes under each of `keys`, for the whole batch and on its device.

        Gradients must be disabled, because shared prefixes get no backward pass.
        """
        output_device = next(value.device for value in batch.values() if isinstance(value, Tensor))
        run_passes = partial(self._compute_local_outputs, module, batch.exclude(*keys), keys, output_device)
        results = self.run_with_retries(module, run_passes)
        if self.is_batch_replicated:
            results = [result for rank_results in self.group.all_gather(results) for result in rank_results]
        order = torch.tensor([index for row_indices, _ in results for index in row_indices]).argsort()
        columns = zip(*(outputs for _, outputs in results), strict=True)
        return [torch.cat([values.to(output_device) for values in column])[order] for column in columns]

    def _compute_local_outputs(
        self, module: nn.Module, inputs: TensorDict, keys: Sequence[Key], output_device: torch.device
    ) -> list[tuple[list[int], list[Tensor]]]:
        """Return the row indices and the outputs of each of this rank's micro-batches."""
        results = []
        for micro_batch in self.create_plan(module, inputs, range(len(inputs))):
            output = self.run_forward(module, micro_batch, inputs, partial(write_outputs, module, keys=keys))
            for key in keys:
                if key not in output:
                    raise build_missing_key_error("The learner", key, key)
            if not micro_batch.is_dummy:
                results.append((micro_batch.row_indices, [output[key].to(output_device) for key in keys]))
            for prefix in micro_batch.finished_prefixes:
                prefix.release()
        return results

    def _pop_failed_pass(self, module: nn.Module) -> FailedPass | None:
        if self._last_pass is None:
            return None
        (micro_batch, batch), self._last_pass = self._last_pass, None
        if not micro_batch.is_splittable:
            return FailedPass(0, is_splittable=False)
        batch = batch[micro_batch.row_indices]
        rows = unpad_rows(get_marked_tokens(module, batch), batch[resolve_module_key(module, "attention_mask")])
        return FailedPass(count_pass_tokens(rows, uses_prefix_tree(module)), is_splittable=True)

    def _partition_rows(
        self, module: nn.Module, batch: TensorDict, tokens: Tensor | None, row_groups: list[list[int]]
    ) -> list[list[int]]:
        """Return the row indices of each of this rank's micro-batches. A batch without tokens takes one pass."""
        rank, world_size = (self.group.rank, self.group.world_size) if self.is_batch_replicated else (0, 1)
        if tokens is None:
            row_indices = [index for row_group in row_groups[rank::world_size] for index in row_group]
            return [row_indices] if row_indices else []
        rows = unpad_rows(tokens, batch[resolve_module_key(module, "attention_mask")])
        shares_prefixes = uses_prefix_tree(module)
        if not row_groups:
            return []
        # From the rows of all ranks, so that FSDP ranks select the same budget and gradient checkpointing.
        largest_group = max(sum(len(rows[index]) for index in row_group) for row_group in row_groups)
        replays_routing = resolve_module_key(module, EXPERTS_KEY) in batch
        token_budget = self._sizer.select_budget(module, max(map(len, rows)), largest_group, replays_routing)
        if world_size > 1:
            row_groups = partition_by_rank(rows, row_groups, world_size, shares_prefixes)[rank]
        return plan_micro_batches(rows, row_groups, token_budget, shares_prefixes, self.device) if row_groups else []

    def _align_plan(
        self, plan: list[MicroBatch], module: nn.Module, row_groups: Sequence[list[int]]
    ) -> list[MicroBatch]:
        """Return `plan` with the dummy passes that collective calls require. Replicated weights require none."""
        return plan

    def _share_prefixes(self, plan: list[MicroBatch], module: nn.Module, batch: TensorDict, tokens: Tensor) -> None:
        if not (isinstance(module, TransformersWrapper) and uses_prefix_tree(module)):
            return
        action_mask = module.read_optional(batch, "action_mask")
        if action_mask is None or (module.gradient_checkpointing and torch.is_grad_enabled()):
            return
        prompts = unpad_rows(tokens, module.read(batch, "attention_mask").bool() & (action_mask.cumsum(1) == 0))
        # A prompt's last token predicts the first action, so it is never cached.
        assign_shared_prefixes(plan, [prompt[:-1] for prompt in prompts], module.model.device)
