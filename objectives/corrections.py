"""Importance weights that correct for a mismatch between the sampler's and the learner's probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from rlmods.utils.errors import check_at_least

Correction = Callable[[Tensor], Tensor]
"""Maps the ratios `exp(old_log_probs - sample_log_probs)` [B, T] to the weights of the token losses [B, T]."""


@dataclass(frozen=True)
class TruncatedIS:
    """Truncated importance sampling: the weight is `min(ratio, cap)`.

    Args:
        cap: Maximum weight, at least 1.

    Example:
        >>> import torch
        >>> from rlmods.objectives import TruncatedIS
        >>> TruncatedIS(cap=2.0)(torch.tensor([0.5, 3.0])).tolist()
        [0.5, 2.0]
    """

    cap: float = 2.0

    def __post_init__(self) -> None:
        check_at_least(1, cap=self.cap)

    def __call__(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(max=self.cap)


@dataclass(frozen=True)
class IcePop:
    """Masked importance sampling: the weight is the ratio if it is in `[low, high]`, and 0 otherwise.

    Tokens with weight 0 still count in the reducer's denominator.

    Args:
        low: Minimum ratio.
        high: Maximum ratio.

    Example:
        >>> import torch
        >>> from rlmods.objectives import IcePop
        >>> IcePop(low=0.5, high=5.0)(torch.tensor([0.25, 2.0, 8.0])).tolist()
        [0.0, 2.0, 0.0]
    """

    low: float = 0.5
    high: float = 5.0

    def __post_init__(self) -> None:
        check_at_least(self.low, high=self.high)

    def __call__(self, ratio: Tensor) -> Tensor:
        return ratio.where((self.low <= ratio) & (ratio <= self.high), 0)
