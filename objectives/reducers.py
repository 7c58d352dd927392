"""Reductions of per-token losses to a scalar. The denominators are counts over the whole optimizer step."""

from collections.abc import Callable
from dataclasses import dataclass

from tensordict import TensorDict
from torch import Tensor

from rlmods.utils.errors import check_at_least

Reducer = Callable[[Tensor, Tensor, TensorDict], Tensor]
"""Maps values [B, T], a mask [B, T] and the step's totals (`tokens`, `rows`) to this batch's term of the mean."""


def masked_row_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Return the float32 sums [B] of `values` [B, T] where `mask` is True."""
    # Multiplying by the mask would propagate NaN from the masked positions.
    return values.float().where(mask, 0).sum(1)


def masked_row_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the float32 means [B] of `values` [B, T] where `mask` is True. A fully masked row gives 0."""
    return masked_row_sum(values, mask) / mask.sum(1).clamp(min=1)


@dataclass(frozen=True)
class TokenMean:
    """The mean over all action tokens of the step, as in DAPO. Every token has the same weight.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import SFTLoss, TokenMean
        >>> batch = make_batch([[1], [1]], [[2], [2, 2, 2]], log_probs=[[0, -4.0, 0, 0], [0, 0, 0, 0]])
        >>> SFTLoss(reducer=TokenMean())(batch)["loss"].item()  # 4 / 4 tokens
        1.0
    """

    def __call__(self, values: Tensor, mask: Tensor, totals: TensorDict) -> Tensor:
        return masked_row_sum(values, mask).sum() / totals["tokens"].clamp(min=1)


@dataclass(frozen=True)
class SequenceMean:
    """The mean over rows of each row's token mean, as in the original GRPO. Every row has the same weight.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import SequenceMean, SFTLoss
        >>> batch = make_batch([[1], [1]], [[2], [2, 2, 2]], log_probs=[[0, -4.0, 0, 0], [0, 0, 0, 0]])
        >>> SFTLoss(reducer=SequenceMean())(batch)["loss"].item()  # (4 / 1 + 0 / 3) / 2 rows
        2.0
    """

    def __call__(self, values: Tensor, mask: Tensor, totals: TensorDict) -> Tensor:
        return masked_row_mean(values, mask).sum() / totals["rows"].clamp(min=1)


@dataclass(frozen=True)
class ConstantLength:
    """The mean over rows of each row's sum divided by a constant, as in Dr.GRPO. It has no length bias.

    Args:
        length: The divisor, in tokens. It is usually `max_new_tokens`.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import ConstantLength, SFTLoss
        >>> batch = make_batch([[1], [1]], [[2], [2, 2, 2]], log_probs=[[0, -4.0, 0, 0], [0, 0, 0, 0]])
        >>> SFTLoss(reducer=ConstantLength(8))(batch)["loss"].item()  # 4 / (2 rows * 8)
        0.25
    """

    length: int

    def __post_init__(self) -> None:
        check_at_least(1, length=self.length)

    def __call__(self, values: Tensor, mask: Tensor, totals: TensorDict) -> Tensor:
        return masked_row_sum(values, mask).sum() / (totals["rows"].clamp(min=1) * self.length)
