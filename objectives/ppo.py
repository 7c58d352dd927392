"""PPO with a critic."""

from typing import Unpack

from tensordict import TensorDict
from torch import Tensor

from rlmods.objectives.grpo import GRPOLoss, PolicyLossOptions
from rlmods.objectives.reducers import TokenMean
from rlmods.utils.errors import check_at_least


class PPOLoss(GRPOLoss):
    """The policy loss of `GRPOLoss` plus `value_coef` times the clipped value loss.

    A token's value loss is `max((values - returns)², (clipped - returns)²) / 2`, where `clipped` is `values` clamped
    to `old_values ± value_clip`. `GAE` writes `returns` and `old_values`. All are [B, T].

    Args:
        value_coef: Weight of the value loss.
        value_clip: Clipping range of the values. None disables value clipping.
        **policy: The arguments of `GRPOLoss`.

    Example:
        >>> from rlmods.objectives import GAE, PPOLoss
        >>> from rlmods.testing import random_batch
        >>> batch = GAE()(random_batch())
        >>> sorted(PPOLoss(value_coef=0.5, entropy_coef=0.01)(batch).keys())
        ['clip_ratio', 'entropy', 'loss', 'value_clip_ratio', 'value_loss']
    """

    name = "ppo"

    def __init__(
        self, *, value_coef: float = 0.1, value_clip: float | None = 0.2, **policy: Unpack[PolicyLossOptions]
    ) -> None:
        check_at_least(0, value_coef=value_coef, value_clip=value_clip)
        super().__init__(**policy)
        self.declare_keys(in_keys=["values", "returns", "old_values"])
        self.value_coef = value_coef
        self.value_clip = value_clip

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        result = super().compute(batch, totals)
        mask = self._get_mask(batch)
        values = self._read_masked(batch, "values", mask)
        returns = self._read_masked(batch, "returns", mask)
        old_values = self._read_masked(batch, "old_values", mask)
        errors = unclipped_errors = (values - returns).square()
        if self.value_clip is not None:
            clipped_values = values.clamp(old_values - self.value_clip, old_values + self.value_clip)
            clipped_errors = (clipped_values - returns).square()
            errors = clipped_errors.where(clipped_errors > unclipped_errors, unclipped_errors)
        value_loss = self.reducer(errors / 2, mask, totals)
        return result | {
            "loss": result["loss"] + self.value_coef * value_loss,
            "value_loss": value_loss.detach(),
            "value_clip_ratio": TokenMean()(errors > unclipped_errors, mask, totals),
        }

    def get_active_rows(self, batch: TensorDict) -> Tensor:
        """Include the rows whose advantages are all 0, since they still train the critic."""
        return self._get_mask(batch).any(1)
