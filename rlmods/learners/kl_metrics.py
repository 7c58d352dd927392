"""The policy's distance from the sampler, the old policy and the reference."""

from collections import defaultdict

from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch_module import BatchModule
from rlmods.distributed.process_group import DistributedGroup
from rlmods.objectives.ratios import k3


class KLMetrics:
    """Averages `mismatch`, `ppo_kl` and `kl` over the action tokens that a step ran the model on.

    Args:
        loss: Defines the batch's key names.
        version: The version of the policy's weights. `mismatch` covers only the tokens that this version sampled.
    """

    def __init__(self, loss: BatchModule, version: int) -> None:
        self._loss = loss
        self._version = version
        self.sums: dict[str, Tensor | float] = defaultdict(float)
        self.counts: dict[str, Tensor | int] = defaultdict(int)

    def add_batch(self, batch: TensorDict) -> None:
        read = self._loss.read_optional
        mask = read(batch, "action_mask")
        log_probs = read(batch, "log_probs")
        sample_log_probs = read(batch, "sample_log_probs")
        old_log_probs = read(batch, "old_log_probs")
        if old_log_probs is None:
            old_log_probs = sample_log_probs
        if mask is None or log_probs is None or old_log_probs is None:  # Offline data gives no KL estimate.
            return
        mask = mask.bool()
        log_probs = log_probs.detach()
        versions = read(batch, "policy_version")
        if sample_log_probs is not None and versions is not None:
            self._add_values("mismatch", (log_probs - sample_log_probs).abs(), mask & (versions == self._version))
        self._add_values("ppo_kl", k3(log_probs, old_log_probs), mask)
        ref_log_probs = read(batch, "ref_log_probs")
        if ref_log_probs is not None:
            self._add_values("kl", k3(log_probs, ref_log_probs), mask)

    def compute_means(self, group: DistributedGroup) -> dict[str, float]:
        """Return the means over all ranks. A metric with no tokens is omitted, never reported as 0."""
        sums = group.all_reduce_metrics(self.sums)
        counts = group.all_reduce_metrics(self.counts)
        return {name: total / counts[name] for name, total in sums.items() if counts[name]}

    def _add_values(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.sums[name] += values.where(mask, 0).sum()
        self.counts[name] += mask.sum()
