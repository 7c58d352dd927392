"""Score centering: a policy gradient in which a constant advantage does not pull the policy towards the sampler."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlmods.objectives.ratios import compute_log_ratio
from rlmods.objectives.surrogates import SamplerRatioSurrogate
from rlmods.utils.errors import check_at_least


@dataclass(frozen=True)
class ScoreCentering(SamplerRatioSurrogate):
    """A surrogate that subtracts from each token's weighted score its expectation under the sampler.

    A token's weight is its probability ratio to the sampler if that is in `[low, high]`, and otherwise 0. The
    expectation is exact over the sampler's top tokens, and the other tokens are assumed to share one ratio. This needs
    a `Collector` with `top_log_probs`.

    Args:
        low: Minimum ratio.
        high: Maximum ratio.

    Example:
        >>> import torch
        >>> from rlmods.objectives import ScoreCentering
        >>> logits = torch.zeros(2, requires_grad=True)
        >>> top, sample_top = logits.log_softmax(0).expand(1, 2, 2), torch.tensor([0.95, 0.05]).log().expand(1, 2, 2)
        >>> losses, is_masked = ScoreCentering()(top[:, 0], sample_top[:, 0], torch.ones(1, 2), top, sample_top)
        >>> (losses * sample_top[:, 0].exp()).sum().backward()  # The expected loss under the sampler.
        >>> logits.grad.abs().max().item() < 1e-6, is_masked.tolist()
        (True, [[False, True]])
    """

    low: float = 0.5
    high: float = 5.0

    def __post_init__(self) -> None:
        check_at_least(0, low=self.low)
        check_at_least(self.low, high=self.high)

    def __call__(
        self,
        log_probs: Tensor,
        sample_log_probs: Tensor,
        advantage: Tensor,
        top_log_probs: Tensor,
        sample_top_log_probs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the losses and whether each token's weight is 0, [B, T]. The last two arguments are [B, T, K]."""
        with torch.no_grad():
            ratio = compute_log_ratio(log_probs, sample_log_probs).exp()
            is_kept = self._is_in_range(ratio, 1)
            sample_probs = sample_top_log_probs.exp()
            probs = top_log_probs.exp().where(sample_probs > 0, 0)
            tail = (1 - probs.sum(-1, keepdim=True)).clamp(min=0)
            sample_tail = (1 - sample_probs.sum(-1, keepdim=True)).clamp(min=torch.finfo(probs.dtype).tiny)
            # The scores of all tokens have mean 0 under the policy, so the tail's sum is minus the top tokens' sum.
            coefficients = probs * self._is_in_range(probs, sample_probs) - probs * self._is_in_range(tail, sample_tail)
        centered_scores = ratio * is_kept * log_probs - (coefficients * top_log_probs).sum(-1)
        return -advantage * centered_scores, ~is_kept & (advantage != 0)

    def _is_in_range(self, numerator: Tensor, denominator: Tensor | float) -> Tensor:
        return (self.low * denominator <= numerator) & (numerator <= self.high * denominator)
