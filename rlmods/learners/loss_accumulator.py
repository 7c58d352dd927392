"""The forward and backward passes of one step, over the micro-batches of its plan."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key, build_missing_key_error
from rlmods.core.protocols import HasPrecision
from rlmods.learners.kl_metrics import KLMetrics
from rlmods.learners.micro_batch_plan import MicroBatch
from rlmods.learners.micro_batch_runner import MicroBatchRunner
from rlmods.models.base import ModelWrapper
from rlmods.objectives import Loss
from rlmods.utils.interfaces import implements


class LossAccumulator:
    """Sums a loss and its metrics over micro-batches, and accumulates its gradient if gradients are enabled.

    Args:
        policy: The module whose outputs the loss reads.
        loss: The loss.
        runner: Plans the micro-batches and runs their forward passes.
        totals: The sum of `loss.counts` over all batches and ranks. It normalizes each micro-batch's loss.
        version: The version of the policy's weights.
        is_old_policy: Whether the current weights are those of `old_log_probs`, which a batch may then lack.
        loss_scale: Multiplies the loss before the backward pass.
    """

    def __init__(
        self,
        policy: nn.Module,
        loss: Loss,
        runner: MicroBatchRunner,
        totals: TensorDict,
        *,
        version: int,
        is_old_policy: bool,
        loss_scale: float,
    ) -> None:
        self._policy = policy
        self._loss = loss
        self._runner = runner
        self._totals = totals
        self._is_old_policy = is_old_policy
        self._loss_scale = loss_scale
        self._kl_metrics = KLMetrics(loss, version)
        self._metric_sums: dict[str, Tensor | float] = defaultdict(float)

    def add_batches(self, batches: Iterable[TensorDict]) -> None:
        """Run the rows that affect the loss. With gradients enabled, every weight must have a `grad` to add to."""
        with self._accumulate_gradients(in_place=True):
            for batch in filter(len, batches):
                self._add_batch(batch)

    def reduce_metrics(self) -> dict[str, float]:
        """Return the metrics over all ranks. This is a collective call."""
        group = self._runner.group
        return self._kl_metrics.compute_means(group) | group.all_reduce_metrics(self._metric_sums)

    def _add_batch(self, batch: TensorDict) -> None:
        # If no row does, one still runs: it measures the sampler mismatch, and gives the optimizer a zero gradient.
        row_indices = self._loss.get_active_rows(batch).nonzero()[:, 0].tolist() or [0]
        plan = self._runner.create_plan(self._policy, batch, row_indices, self._get_group_by_key(batch))
        for micro_batch in plan:
            for name, value in self._run_micro_batch(micro_batch, batch).items():
                self._metric_sums[name] += 0 if micro_batch.is_dummy else value
            for prefix in micro_batch.finished_prefixes:
                if torch.is_grad_enabled():
                    prefix.backward()
                prefix.release()

    def _accumulate_gradients(self, in_place: bool) -> AbstractContextManager[None]:
        return self._policy.accumulate_gradients(in_place) if isinstance(self._policy, ModelWrapper) else nullcontext()

    def _get_group_by_key(self, batch: TensorDict) -> Key | None:
        key = self._loss.together
        if key is None or key in batch:
            return key
        if key in self._loss.optional_keys:
            return None
        raise build_missing_key_error(type(self._loss).__name__, key, key)

    def _run_micro_batch(self, micro_batch: MicroBatch, batch: TensorDict) -> TensorDict:
        """Run one forward and backward pass, and return the detached output of the loss.

        No reference to the autograd graph outlives this call, because its nodes would fragment the freed heap.
        """
        rows = self._runner.run_forward(self._policy, micro_batch, batch, self._call_policy)
        old_key = self._loss.resolve_key("old_log_probs")
        if self._is_old_policy and old_key not in rows and needs_old_log_probs(self._policy, self._loss, rows):
            rows.set(old_key, self._loss.read(rows, "log_probs").detach())
        with self._accumulate_gradients(in_place=False):  # A loss may compute gradients that must not reach the update.
            output = self._loss(rows, self._totals)
        if torch.is_grad_enabled():
            (output["loss"] * (0 if micro_batch.is_dummy else self._loss_scale)).backward()
        if not micro_batch.is_dummy:
            self._kl_metrics.add_batch(rows)
        return output.detach()

    def _call_policy(self, rows: TensorDict) -> TensorDict:
        rows = rows.copy()
        if isinstance(self._policy, ModelWrapper):
            return self._policy(rows, self._loss.in_keys)
        return rows.update(self._policy(rows))


def needs_old_log_probs(policy: nn.Module, loss: Loss, batch: TensorDict) -> bool:
    """Return whether `loss` requires `old_log_probs`, or can use them and `sample_log_probs` is no substitute.

    It is a substitute only for on-policy float32 samples. The loss would clip staleness or bf16 rounding as if they
    were a change of the policy.
    """
    old_key = loss.resolve_key("old_log_probs")
    if old_key in loss.in_keys:
        return True
    is_low_precision = implements(policy, HasPrecision) and policy.precision != "fp32"
    return old_key in loss.optional_keys and (is_low_precision or loss.resolve_key("staleness") in batch)
