"""On-policy distillation: the student is trained to match the teacher on completions that the student sampled."""

from tensordict import TensorDict
from torch import Tensor

from rlmods.objectives.ratios import compute_log_ratio
from rlmods.objectives.reducers import Reducer, TokenMean
from rlmods.objectives.token_loss import ActionLoss


class DistillationLoss(ActionLoss):
    """Minimizes the reverse KL divergence, KL(student ‖ teacher), at each action token.

    By default the token loss is `exp(log_probs - sample_log_probs) * stop_gradient(log_probs - ref_log_probs)`. It
    needs only the teacher's log-probs of the sampled tokens, so pass the teacher as the learner's `reference`.

    Args:
        exact: Minimize `teacher_kl` [B, T] instead, the KL divergence over the whole vocabulary. The `TeacherKL`
            head writes it.
        reducer: Reduces the token losses to a scalar. Defaults to `TokenMean()`.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import DistillationLoss
        >>> log_probs = [[0.0, -1.0]]
        >>> batch = make_batch([[1]], [[2]], log_probs=log_probs, sample_log_probs=log_probs, ref_log_probs=[[0, -3.0]])
        >>> DistillationLoss()(batch)["kl"].item()
        2.0
    """

    name = "distillation"

    def __init__(self, *, exact: bool = False, reducer: Reducer | None = None) -> None:
        in_keys = ["teacher_kl"] if exact else ["log_probs", "sample_log_probs", "ref_log_probs"]
        super().__init__(in_keys, reducer, drop_truncated=False)
        self.exact = exact

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        mask = self._get_mask(batch)
        if self.exact:
            losses = kl = self._read_masked(batch, "teacher_kl", mask)
        else:
            log_probs = self._read_masked(batch, "log_probs", mask)
            teacher_log_probs = self._read_masked(batch, "ref_log_probs", mask)
            sample_log_probs = self._read_masked(batch, "sample_log_probs", mask)
            kl = (log_probs - teacher_log_probs).detach()
            losses = compute_log_ratio(log_probs, sample_log_probs).exp() * kl
        return {"loss": self.reducer(losses, mask, totals), "kl": TokenMean()(kl.detach(), mask, totals)}

    def _get_mask(self, batch: TensorDict) -> Tensor:
        """Return `action_mask`. Rewards are only logged, so a NaN reward does not exclude a row."""
        return self.read(batch, "action_mask").bool()
