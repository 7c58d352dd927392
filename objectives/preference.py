"""Losses on pairs of a chosen and a rejected completion."""

from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlmods.objectives.pairs import PairLoss
from rlmods.objectives.reducers import masked_row_sum
from rlmods.utils.errors import InputError, check_at_least, check_choice

_TIE_TOLERANCE = 1e-4
"""Margins up to this magnitude count as ties in `accuracy`. DPO's initial margins are rounding errors."""


class DPOLoss(PairLoss):
    """Direct preference optimization.

    The loss is a function of `h = log_ratio(chosen) - log_ratio(rejected)`, where an episode's log-ratio is the sum
    of `log_probs - ref_log_probs` over its action tokens.

    Args:
        beta: Strength of the implicit KL penalty to the reference policy.
        loss_type: "sigmoid" is `-log sigmoid(beta * h)`. "ipo" is `(h - 1 / (2 * beta))²`, with each log-ratio
            divided by the episode's number of action tokens.
        label_smoothing: The probability that a preference label is flipped. For "sigmoid" only.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import DPOLoss
        >>> batch = make_batch([[1]] * 2, [[2], [3]], reward=[1.0, 0], group_id=[0, 0], log_probs=[[0, -1.0]] * 2)
        >>> batch["ref_log_probs"] = batch["log_probs"]
        >>> round(DPOLoss(beta=0.1)(batch)["loss"].item(), 4)  # log(2), since the policy equals the reference.
        0.6931
    """

    name = "dpo"

    def __init__(self, *, beta: float = 0.1, loss_type: str = "sigmoid", label_smoothing: float = 0.0) -> None:
        check_choice("loss_type", loss_type, ["sigmoid", "ipo"])
        check_beta(beta)
        if not 0 <= label_smoothing < 0.5 or (label_smoothing and loss_type == "ipo"):
            raise InputError(f"label_smoothing must be in [0, 0.5), and 0 for loss_type='ipo', not {label_smoothing}.")
        super().__init__(["log_probs", "ref_log_probs", "action_mask"])
        self.beta = beta
        self.loss_type = loss_type
        self.label_smoothing = label_smoothing

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        episodes, pairs = self.find_pairs(batch)
        mask = self.read(batch, "action_mask").bool()
        token_log_ratios = self.read(batch, "log_probs").float() - self.read(batch, "ref_log_probs").detach()
        log_ratios = episodes.sum(masked_row_sum(token_log_ratios, mask))[pairs]
        chosen, rejected = (self.beta * log_ratios).unbind(1)
        if self.loss_type == "ipo":
            mean_log_ratios = log_ratios / episodes.sum(mask.sum(1))[pairs].clamp(min=1)
            losses = (mean_log_ratios[:, 0] - mean_log_ratios[:, 1] - 1 / (2 * self.beta)).square()
        else:
            losses = compute_sigmoid_loss(chosen - rejected, self.label_smoothing)
        return self.reduce_pairs(losses, compute_pair_metrics(chosen, rejected), totals)


class RewardModelLoss(PairLoss):
    """Bradley-Terry loss: `-log sigmoid(chosen - rejected - margin) + centre_coef * (chosen + rejected)²`.

    `chosen` and `rejected` are the `scores` [B, T] at the last non-padding token of each episode.

    Args:
        margin: The score difference at which the first term is log(2).
        centre_coef: Weight of the penalty that keeps the scores centered at 0.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import RewardModelLoss
        >>> batch = make_batch([[1]] * 2, [[2], [3]], reward=[1.0, 0], group_id=[0, 0], scores=[[0, 2.0], [0, -1.0]])
        >>> result = RewardModelLoss()(batch)
        >>> round(result["loss"].item(), 4), result["margin"].item(), result["accuracy"].item()
        (0.0486, 3.0, 1.0)
    """

    name = "reward_model"

    def __init__(self, *, margin: float = 0.0, centre_coef: float = 0.0) -> None:
        check_at_least(0, margin=margin, centre_coef=centre_coef)
        super().__init__(["scores", "attention_mask"])
        self.margin = margin
        self.centre_coef = centre_coef

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        episodes, pairs = self.find_pairs(batch)
        last_token_indices = self.read(batch, "attention_mask").cumsum(1).argmax(1, keepdim=True)
        scores = self.read(batch, "scores").float().gather(1, last_token_indices)[:, 0]
        chosen, rejected = scores[episodes.last_row[pairs]].unbind(1)
        losses = -logsigmoid(chosen - rejected - self.margin) + self.centre_coef * (chosen + rejected).square()
        return self.reduce_pairs(losses, compute_pair_metrics(chosen, rejected), totals)


def check_beta(beta: float) -> None:
    if not beta > 0:
        raise InputError(f"beta must be above 0, not {beta}.")


def compute_sigmoid_loss(margin: Tensor, label_smoothing: float) -> Tensor:
    """Return the cross-entropy of the logits `margin` with the target probability `1 - label_smoothing`."""
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def compute_accuracy(margin: Tensor) -> Tensor:
    """Return 1 where `margin` is positive, 0 where it is negative, and 0.5 for a tie."""
    return (margin.where(margin.abs() > _TIE_TOLERANCE, 0).sign() + 1) / 2


def compute_pair_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """Return the metrics of the scores, each with shape [pairs]."""
    margin = chosen - rejected
    return {"accuracy": compute_accuracy(margin), "margin": margin, "score/chosen": chosen, "score/rejected": rejected}
