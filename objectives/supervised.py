"""Losses on labeled tokens."""

from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from rlmods.objectives.reducers import Reducer, TokenMean
from rlmods.objectives.token_loss import ActionLoss


class SFTLoss(ActionLoss):
    """Supervised fine-tuning: the negative log-likelihood of the action tokens.

    Args:
        reducer: Reduces the token losses to a scalar. Defaults to `TokenMean()`.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import SFTLoss
        >>> batch = make_batch([[1]], [[2, 3]], log_probs=[[0.0, -1.0, -2.0]])
        >>> SFTLoss()(batch)["loss"].item()
        1.5
    """

    name = "sft"

    def __init__(self, *, reducer: Reducer | None = None) -> None:
        super().__init__(["log_probs"], reducer, drop_truncated=False)

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        mask = self._get_mask(batch)
        return {"loss": self.reducer(-self._read_masked(batch, "log_probs", mask), mask, totals)}


class ProcessRewardLoss(ActionLoss):
    """Binary cross-entropy at the last token of each reasoning step, which `action_mask` marks.

    `scores` [B, T] holds the logit that a step is correct, and `step_labels` [B, T] the label.

    Args:
        last_step_only: Train only on the last step of each row.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import ProcessRewardLoss
        >>> batch = make_batch([[1]], [[2, 3]], scores=[[0.0, 2.0, 1.0]], step_labels=[[False, True, False]])
        >>> ProcessRewardLoss()(batch)["accuracy"].item()
        0.5
    """

    name = "process_reward"

    def __init__(self, *, last_step_only: bool = False) -> None:
        super().__init__(["scores", "step_labels"], None, drop_truncated=False)
        self.last_step_only = last_step_only

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        mask = self._get_mask(batch)
        scores = self._read_masked(batch, "scores", mask)
        labels = self._read_masked(batch, "step_labels", mask).float()
        return {
            "loss": self.reducer(binary_cross_entropy_with_logits(scores, labels, reduction="none"), mask, totals),
            "accuracy": TokenMean()((scores > 0) == (labels > 0.5), mask, totals),
        }

    def _get_mask(self, batch: TensorDict) -> Tensor:
        mask = super()._get_mask(batch)
        if self.last_step_only:
            return mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
        return mask
