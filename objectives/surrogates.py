"""Surrogate objectives: per-token losses whose gradient estimates the policy gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlmods.objectives.ratios import compute_log_ratio
from rlmods.objectives.reducers import masked_row_mean
from rlmods.utils.errors import InputError, check_at_least

Surrogate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor | tuple[Tensor, Tensor]]
"""Maps `(log_probs, old_log_probs, advantage, mask)` to `losses` or `(losses, is_clipped)`. All are [B, T]."""


@dataclass(frozen=True)
class PPOClip:
    """PPO's clipped surrogate: `-min(r * A, clip(r, 1 - low, 1 + high) * A)`, where `r` is a token's probability ratio.

    Args:
        low: Lower clipping range.
        high: Upper clipping range. 0.28 is DAPO's clip-higher.
        dual: Dual clip: the maximum ratio for tokens with a negative advantage. None disables it.

    Example:
        >>> import torch
        >>> from rlmods.objectives import PPOClip
        >>> log_ratios, ones = torch.tensor([[1.0, 2.0]]).log(), torch.ones(1, 2)
        >>> losses, is_clipped = PPOClip(high=0.25)(log_ratios, torch.zeros(1, 2), ones, ones.bool())
        >>> losses.tolist(), is_clipped.tolist()
        ([[-1.0, -1.25]], [[False, True]])
    """

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None

    def __post_init__(self) -> None:
        check_at_least(0, low=self.low, high=self.high)
        check_at_least(1 + self.high, dual=self.dual)

    def __call__(
        self, log_probs: Tensor, old_log_probs: Tensor, advantage: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        ratio = self._compute_ratio(log_probs, old_log_probs, mask)
        clipped_ratio = torch.where(advantage > 0, ratio.clamp(max=1 + self.high), ratio.clamp(1 - self.low, self.dual))
        return -clipped_ratio * advantage, (clipped_ratio != ratio) & (advantage != 0)

    def _compute_ratio(self, log_probs: Tensor, old_log_probs: Tensor, mask: Tensor) -> Tensor:
        return compute_log_ratio(log_probs, old_log_probs).exp()


@dataclass(frozen=True)
class SequenceClip(PPOClip):
    """GSPO: `PPOClip` on the geometric mean of each row's token ratios. Advantages remain per token.

    Args:
        low: Lower clipping range.
        high: Upper clipping range.
        dual: Dual clip: the maximum ratio for tokens with a negative advantage. None disables it.

    Example:
        >>> import torch
        >>> from rlmods.objectives import SequenceClip
        >>> log_ratios, ones = torch.tensor([[1.0, -1.0]]), torch.ones(1, 2)  # The geometric mean ratio is 1.
        >>> losses, is_clipped = SequenceClip()(log_ratios, torch.zeros(1, 2), ones, ones.bool())
        >>> losses.tolist(), is_clipped.tolist()
        ([[-1.0, -1.0]], [[False, False]])
    """

    low: float = 3e-4
    high: float = 4e-4

    def _compute_ratio(self, log_probs: Tensor, old_log_probs: Tensor, mask: Tensor) -> Tensor:
        mean_log_ratio = masked_row_mean(compute_log_ratio(log_probs, old_log_probs), mask).detach()[:, None]
        # The value is the row's ratio, and the gradient flows through each token's log-prob.
        return (mean_log_ratio + (log_probs - log_probs.detach())).exp()


@dataclass(frozen=True)
class CISPO:
    """CISPO: `-stop_gradient(clip(r, 1 - low, 1 + high)) * A * log_probs`, where `r` is a token's probability ratio.

    Only the importance weight is clipped, so clipped tokens keep a gradient.

    Args:
        low: Lower clipping range. The default of 1 sets no lower bound.
        high: Upper clipping range. The maximum weight is `1 + high`.

    Example:
        >>> import torch
        >>> from rlmods.objectives import CISPO
        >>> log_probs, old_log_probs, ones = torch.tensor([[-1.0]]), torch.tensor([[-9.0]]), torch.ones(1, 1)
        >>> losses, is_clipped = CISPO(high=4.0)(log_probs, old_log_probs, ones, ones.bool())
        >>> losses.item(), is_clipped.item()
        (5.0, True)
    """

    low: float = 1.0
    high: float = 4.0

    def __post_init__(self) -> None:
        check_at_least(0, low=self.low, high=self.high)

    def __call__(
        self, log_probs: Tensor, old_log_probs: Tensor, advantage: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        ratio = compute_log_ratio(log_probs, old_log_probs).exp().detach()
        weight = ratio.clamp(1 - self.low, 1 + self.high)
        return -weight * advantage * log_probs, (weight != ratio) & (advantage != 0)


@dataclass(frozen=True)
class SAPO:
    """SAPO: `-A * sigmoid(tau * (r - 1)) * 4 / tau`, where `r` is a token's probability ratio.

    At `r = 1` it has the gradient of `PPOClip`. Away from 1, the gradient decays smoothly instead of being clipped.

    Args:
        tau_positive: `tau` for tokens with a positive advantage. A higher value makes the gradient decay faster.
        tau_negative: `tau` for the other tokens.

    Example:
        >>> import torch
        >>> from rlmods.objectives import SAPO
        >>> log_probs, ones = torch.tensor([[-1.0]]), torch.ones(1, 1)
        >>> SAPO(tau_positive=2.0)(log_probs, log_probs, ones, ones.bool()).item()
        -1.0
    """

    tau_positive: float = 1.0
    tau_negative: float = 1.05

    def __post_init__(self) -> None:
        for name, tau in vars(self).items():
            if not tau > 0:
                raise InputError(f"{name} must be above 0, not {tau}.")

    def __call__(self, log_probs: Tensor, old_log_probs: Tensor, advantage: Tensor, mask: Tensor) -> Tensor:
        ratio = compute_log_ratio(log_probs, old_log_probs).exp()
        tau = torch.where(advantage > 0, self.tau_positive, self.tau_negative)
        return -advantage * (tau * (ratio - 1)).sigmoid() * 4 / tau


class SamplerRatioSurrogate:
    """Base class of the surrogates to which `GRPOLoss` always passes `sample_log_probs` as the old log-probs."""


@dataclass(frozen=True)
class ProbabilityShiftMask(SamplerRatioSurrogate):
    """`-A * r`, or 0 for a token whose probability differs from that at sampling time by more than `max_shift`.

    `r` is the ratio of the two probabilities, so it also corrects for a stale sampler. Unlike a clip on the ratio, the
    mask does not restrict the updates of improbable tokens.

    Args:
        max_shift: The maximum absolute difference of the probabilities.

    Example:
        >>> import torch
        >>> from rlmods.objectives import ProbabilityShiftMask
        >>> probs, sample_probs, ones = torch.tensor([[0.25, 1.0]]), torch.tensor([[0.125, 0.5]]), torch.ones(1, 2)
        >>> losses, is_masked = ProbabilityShiftMask()(probs.log(), sample_probs.log(), ones, ones.bool())
        >>> losses.round().tolist(), is_masked.tolist()
        ([[-2.0, 0.0]], [[False, True]])
    """

    max_shift: float = 0.3

    def __post_init__(self) -> None:
        if not 0 < self.max_shift <= 1:
            raise InputError(f"max_shift must be in (0, 1], not {self.max_shift}.")

    def __call__(
        self, log_probs: Tensor, old_log_probs: Tensor, advantage: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_shifted = (log_probs.detach().exp() - old_log_probs.exp()).abs() > self.max_shift
        losses = -advantage * compute_log_ratio(log_probs, old_log_probs).exp()
        return losses.where(~is_shifted, 0), is_shifted & (advantage != 0)
