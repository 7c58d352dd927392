"""Verification of a sync. Checksums detect any wrong value, and log-probs detect a wrong architecture or layout."""

import torch
from tensordict import TensorDict

from rlmods.core.batch import make_batch
from rlmods.core.protocols import HasPrecision
from rlmods.core.sampler import Sampler
from rlmods.utils.interfaces import implements
from rlmods.weight_sync.checksums import WeightChecksums, compute_checksums
from rlmods.weight_sync.export import iter_sampler_tensors
from rlmods.weight_sync.receiver import WeightReceiver, get_transfer_dtype
from rlmods.weight_sync.source import LocalWeightSource, WeightSource

TOLERANCES = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1, "fp8": 0.5}
"""The maximum mean absolute log-prob difference, by the lower of the learner's and the sampler's precision."""
_TEXT = "The river rose in the night, and by morning 12 of the 30 boats had drifted down to the old stone bridge."
_MAX_TOKENS = 32
_MAX_LISTED_MISMATCHES = 3


class SyncVerifier:
    """Compare a sampler with a learner. Construction reads and runs the learner, which may then be offloaded."""

    def __init__(self, sampler: WeightReceiver, learner: WeightSource) -> None:
        self._sampler = sampler
        self._error_prefix = f"Weight sync verification failed at version={learner.version}:"
        learner_precision = learner.policy.precision if implements(learner.policy, HasPrecision) else "fp32"
        self._precision = max(sampler.precision, learner_precision, key=TOLERANCES.__getitem__)
        self._batch = _build_batch(sampler)
        self._expected_log_probs = learner.log_probs(self._batch)[self._batch["action_mask"]]
        self._expected_checksums = compute_learner_checksums(sampler, learner)

    def verify_sampler(self) -> float:
        """Raise `RuntimeError` if a replica differs from the learner. Return the largest log-prob difference."""
        # This request comes first, because the checksums cover the adapter that the last request used.
        log_probs = torch.stack(self._sampler.compute_replica_log_probs(self._batch))[:, self._batch["action_mask"]]
        self._check_checksums()
        differences = (log_probs - self._expected_log_probs).abs()
        difference = float(differences.mean(1).max())
        tolerance = TOLERANCES[self._precision]
        if not difference <= tolerance:
            raise RuntimeError(
                f"{self._error_prefix} the mean absolute log-prob difference {difference:.2g} exceeds "
                f"tolerance={tolerance} for precision={self._precision!r}. "
                "Check that the sampler and the learner load the same model."
            )
        return float(differences.max())

    def _check_checksums(self) -> None:
        mismatches = self._sampler.find_weight_mismatches(self._expected_checksums)
        if not mismatches:
            return
        message = f"{self._error_prefix} the sampler's checksum differs from the learner's for "
        message += ", ".join(mismatches[:_MAX_LISTED_MISMATCHES])
        if (unlisted_count := len(mismatches) - _MAX_LISTED_MISMATCHES) > 0:
            message += f" and {unlisted_count} more"
        if self._sampler.weight_format == "adapter":
            message += ". If vLLM ignores a part of the LoRA adapter, set vllm.merge_lora=true"
        raise RuntimeError(f"{message}.")


def compute_learner_checksums(sampler: WeightReceiver, learner: WeightSource) -> WeightChecksums:
    """Return the checksums that `sampler` must have after a sync. They do not depend on what a transport sends."""
    return learner.run_on_workers(_compute_rank_checksums, sampler.weight_format, get_transfer_dtype(sampler))[0]


def _compute_rank_checksums(learner: LocalWeightSource, weight_format: str, dtype: torch.dtype) -> WeightChecksums:
    learner.reload()
    return compute_checksums(iter_sampler_tensors(learner.policy, weight_format, dtype), dtype)


def _build_batch(sampler: Sampler) -> TensorDict:
    tokens = sampler.tokenizer.encode(_TEXT)[:_MAX_TOKENS] if sampler.tokenizer else list(range(3, 19))
    tokens = tokens[: (sampler.context_length or len(tokens)) - 1]
    return make_batch([tokens[:2]], [tokens[2:]])
