"""Implicit language Q-learning (Snell et al., 2022)."""

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Key
from rlmods.objectives.advantages import read_episode_returns
from rlmods.objectives.episode_indexer import EpisodeIndexer, shift_left
from rlmods.objectives.ratios import compute_log_ratio
from rlmods.objectives.token_loss import ActionLoss
from rlmods.utils.errors import check_at_least, check_fraction


class ILQLLoss(ActionLoss):
    """The ILQL loss on the outputs of `ILQLHeads`: the mean over action tokens of four terms.

    - `q_loss`: `(Q - r - gamma * V_next)²`, summed over the Q heads.
    - `v_loss`: the expectile regression of `V` on the target Q.
    - `cql_loss`: the cross-entropy of each Q head's logits, summed over the heads.
    - `awac_loss`: `-exp(awac_beta * (target_q - V)) * log_probs`.

    `log_probs`, `values` and `target_q` are [B, T]. `q_values` and `q_log_probs` are [B, T, heads].

    Args:
        gamma: Discount factor per action token.
        expectile: The expectile of the target Q that V estimates. Above 0.5 it favors tokens with a higher Q.
        cql_coef: Weight of `cql_loss`, which lowers the Q of tokens that are absent from the data.
        awac_coef: Weight of `awac_loss`.
        awac_beta: Inverse temperature of the advantage weights. At 0, `awac_loss` is the language-modeling loss.

    Example:
        >>> from rlmods.objectives import ILQLLoss
        >>> from rlmods.testing import random_batch
        >>> sorted(ILQLLoss(expectile=0.8)(random_batch()).keys())
        ['awac_loss', 'cql_loss', 'loss', 'q_loss', 'v_loss']
    """

    name = "ilql"

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        expectile: float = 0.7,
        cql_coef: float = 0.1,
        awac_coef: float = 1.0,
        awac_beta: float = 0.0,
    ) -> None:
        check_fraction(gamma=gamma, expectile=expectile)
        check_at_least(0, cql_coef=cql_coef, awac_coef=awac_coef, awac_beta=awac_beta)
        in_keys = ["log_probs", "values", "q_values", "target_q", "q_log_probs", "reward"]
        super().__init__(in_keys, None, drop_truncated=False, optional_keys=["episode_id", "token_rewards"])
        self.gamma = gamma
        self.expectile = expectile
        self.cql_coef = cql_coef
        self.awac_coef = awac_coef
        self.awac_beta = awac_beta

    @property
    def together(self) -> Key:  # type: ignore[override]
        """The TD targets span the rows of an episode, so those must be in one micro-batch."""
        return self.resolve_key("episode_id")

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        mask = self._get_mask(batch)
        values = self._read_masked(batch, "values", mask)
        target_q = self._read_masked(batch, "target_q", mask).detach()
        advantage = target_q - values
        td_targets = self._compute_td_targets(batch, values.detach(), mask)
        awac_weights = compute_log_ratio(self.awac_beta * target_q, self.awac_beta * values.detach()).exp()
        terms = {
            "q_loss": (self._read_masked(batch, "q_values", mask) - td_targets[..., None]).square().sum(-1),
            "v_loss": torch.where(advantage < 0, 1 - self.expectile, self.expectile) * advantage.square(),
            "cql_loss": -self._read_masked(batch, "q_log_probs", mask).sum(-1),
            "awac_loss": -awac_weights * self._read_masked(batch, "log_probs", mask),
        }
        coefficients = {"q_loss": 1.0, "v_loss": 1.0, "cql_loss": self.cql_coef, "awac_loss": self.awac_coef}
        metrics = {name: self.reducer(term.detach(), mask, totals) for name, term in terms.items()}
        losses = torch.stack([coefficients[name] * term for name, term in terms.items()]).sum(0)
        return {"loss": self.reducer(losses, mask, totals), **metrics}

    def _compute_td_targets(self, batch: TensorDict, values: Tensor, mask: Tensor) -> Tensor:
        """Return `r + gamma * V_next` [B, T], where `V_next` is the value at the episode's next action token."""
        episodes, _ = read_episode_returns(self, batch)
        indexer = EpisodeIndexer(mask, episodes)
        token_rewards = self.read_optional(batch, "token_rewards")
        if token_rewards is None:
            token_rewards = torch.zeros_like(values)
        rewards = indexer.to_step_rewards(token_rewards, self.read(batch, "reward")[episodes.last_row])
        return indexer.to_tokens(rewards + self.gamma * shift_left(indexer.to_steps(values)))
