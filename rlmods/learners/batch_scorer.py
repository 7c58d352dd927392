"""The forward passes that precede a step: they write `old_log_probs`, `ref_log_probs` and `values`."""

from collections.abc import Iterable

from tensordict import TensorDict
from torch import Tensor, nn

from rlmods.core.batch import Key
from rlmods.learners.loss_accumulator import needs_old_log_probs
from rlmods.learners.micro_batch_runner import MicroBatchRunner
from rlmods.learners.module_access import resolve_module_key
from rlmods.learners.reference import ReferenceModel
from rlmods.models.base import ModelWrapper
from rlmods.objectives import Loss


class BatchScorer:
    """Computes the scores that a loss or other components read. `Learner` documents the arguments.

    Attributes:
        reference: Computes `ref_log_probs`. It is None if nothing reads them.
    """

    def __init__(
        self,
        policy: nn.Module,
        loss: Loss,
        runner: MicroBatchRunner,
        score_keys: Iterable[Key],
        reference: nn.Module | None,
        cache_reference: bool,
    ) -> None:
        self._policy = policy
        self._runner = runner
        self._score_keys = list(score_keys)
        self.reference: ReferenceModel | None = None
        if reference is not None or loss.resolve_key("ref_log_probs") in [*loss.in_keys, *self._score_keys]:
            self.reference = ReferenceModel(policy, reference, runner, loss.resolve_key("log_probs"), cache_reference)

    def write_scores(self, batch: TensorDict, loss: Loss, updates: int | None) -> None:
        """Write the scores of a non-empty `batch`, on which `updates` steps will minimize `loss`."""
        policy, reference, resolve_key = self._policy, self.reference, loss.resolve_key
        sources = {}  # For each key to write, the policy's output that provides it.
        if resolve_key("values") in self._score_keys or resolve_key("old_values") in loss.in_keys:
            sources[resolve_key("values")] = "values"
        old_key = resolve_key("old_log_probs")
        if old_key in self._score_keys or (updates != 1 and needs_old_log_probs(policy, loss, batch)):
            sources[old_key] = "log_probs"
        if sources:
            keys = [resolve_module_key(policy, key, resolve_key(key)) for key in sources.values()]
            batch.update(dict(zip(sources, self._runner.compute_outputs(policy, batch, keys), strict=True)))
        if reference is None:
            return

        def compute_log_ratios(rows: TensorDict) -> Tensor:
            """Return the policy's log-probs minus the reference's, for rows that are not part of the training data."""
            key = resolve_module_key(policy, "log_probs", resolve_key("log_probs"))
            return self._runner.compute_outputs(policy, rows, [key])[0] - reference.compute_log_probs(rows)

        batch.set(resolve_key("ref_log_probs"), reference.get_log_probs(batch))
        context_length = policy.context_length if isinstance(policy, ModelWrapper) else None
        loss.write_auxiliary_scores(batch, compute_log_ratios, context_length)
