"""Losses on preference pairs that need no reference model."""

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlmods.core.batch import Episodes
from rlmods.objectives.pairs import PairLoss
from rlmods.objectives.preference import check_beta, compute_pair_metrics, compute_sigmoid_loss
from rlmods.objectives.reducers import masked_row_sum
from rlmods.utils.errors import InputError, check_at_least

_MAX_MEAN_LOG_PROB = -torch.finfo(torch.float32).eps
"""The odds of a probability that is rounded to 1 would be infinite."""


class ORPOLoss(PairLoss):
    """Odds ratio preference optimization: `nll - beta * log sigmoid(log_odds(chosen) - log_odds(rejected))`.

    `nll` is the mean negative log-likelihood of all action tokens of the chosen episodes, and the second term is a mean
    over pairs. An episode's odds are `p / (1 - p)`, where `p` is the geometric mean probability of its action tokens.

    Args:
        beta: Weight of the odds ratio term, which the paper calls lambda.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import ORPOLoss
        >>> batch = make_batch([[1]] * 2, [[2], [3]], reward=[1.0, 0], group_id=[0, 0], log_probs=[[0, -1.0]] * 2)
        >>> round(ORPOLoss(beta=0.1)(batch)["loss"].item(), 4)  # 1 + 0.1 * log(2)
        1.0693
    """

    name = "orpo"

    def __init__(self, *, beta: float = 0.1) -> None:
        check_beta(beta)
        super().__init__(["log_probs", "action_mask"])
        self.beta = beta

    def counts(self, batch: TensorDict) -> TensorDict:
        episodes, pairs = self.find_pairs(batch)
        lengths = episodes.sum(self.read(batch, "action_mask").sum(1))
        return TensorDict(pairs=len(pairs), chosen_tokens=lengths[pairs[:, 0]].sum())

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        episodes, pairs = self.find_pairs(batch)
        log_probs, mean_log_probs = _compute_log_likelihoods(self, batch, episodes, pairs)
        clamped = mean_log_probs.clamp(max=_MAX_MEAN_LOG_PROB)
        chosen_log_odds, rejected_log_odds = (clamped - (-clamped.expm1()).log()).unbind(1)
        losses = -self.beta * logsigmoid(chosen_log_odds - rejected_log_odds)
        result = self.reduce_pairs(losses, compute_pair_metrics(*(self.beta * mean_log_probs).unbind(1)), totals)
        nll = -log_probs[:, 0].sum() / totals["chosen_tokens"].clamp(min=1)
        return result | {"loss": nll + result["loss"], "nll": nll.detach()}


class SimPOLoss(PairLoss):
    """Simple preference optimization: `-log sigmoid(beta * (chosen - rejected) - margin)`.

    `chosen` and `rejected` are the mean log-probs of each episode's action tokens.

    Args:
        beta: Scale of the mean log-probs.
        margin: The target difference of the scaled mean log-probs, which the paper calls gamma.
        label_smoothing: The probability that a preference label is flipped.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import SimPOLoss
        >>> batch = make_batch([[1]] * 2, [[2], [3]], reward=[1.0, 0], group_id=[0, 0], log_probs=[[0, -1.0], [0, -2]])
        >>> round(SimPOLoss(beta=2.0, margin=2.0)(batch)["loss"].item(), 4)  # log(2), since the margin is just reached.
        0.6931
    """

    name = "simpo"

    def __init__(self, *, beta: float = 2.0, margin: float = 0.5, label_smoothing: float = 0.0) -> None:
        check_beta(beta)
        check_at_least(0, margin=margin)
        if not 0 <= label_smoothing < 0.5:
            raise InputError(f"label_smoothing must be in [0, 0.5), not {label_smoothing}.")
        super().__init__(["log_probs", "action_mask"])
        self.beta = beta
        self.margin = margin
        self.label_smoothing = label_smoothing

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        _, mean_log_probs = _compute_log_likelihoods(self, batch, *self.find_pairs(batch))
        chosen, rejected = (self.beta * mean_log_probs).unbind(1)
        losses = compute_sigmoid_loss(chosen - rejected - self.margin, self.label_smoothing)
        return self.reduce_pairs(losses, compute_pair_metrics(chosen, rejected), totals)


def _compute_log_likelihoods(
    loss: PairLoss, batch: TensorDict, episodes: Episodes, pairs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the sum and the mean of the log-probs of each episode's action tokens, both with shape [pairs, 2]."""
    mask = loss.read(batch, "action_mask").bool()
    sums = episodes.sum(masked_row_sum(loss.read(batch, "log_probs"), mask))[pairs]
    return sums, sums / episodes.sum(mask.sum(1))[pairs].clamp(min=1)
