"""Advantages from per-token returns: REINFORCE++ without a critic, and GAE with one."""

from collections.abc import Iterable

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Episodes, Key
from rlmods.objectives.advantages import EpisodeModule, read_episode_returns, subtract_group_mean
from rlmods.objectives.episode_indexer import EpisodeIndexer, discounted_cumsum, shift_left
from rlmods.utils.errors import InputError, check_at_least, check_fraction

_MAX_KL_ERROR = 0.2
"""The adaptive KL controller clips the relative error of the KL divergence to this magnitude."""


class _TokenAdvantage(EpisodeModule):
    """Base class of the estimators that discount per-token rewards, which may include a KL penalty."""

    def __init__(self, in_keys: Iterable[Key], out_keys: Iterable[Key], kl_coef: float, gamma: float) -> None:
        check_at_least(0, kl_coef=kl_coef)
        check_fraction(gamma=gamma)
        kl_keys = ["sample_log_probs", "ref_log_probs"] if kl_coef else []
        super().__init__(["action_mask", *in_keys, *kl_keys], ["advantage", *out_keys], ["old_log_probs", "dropped"])
        self.kl_coef = kl_coef
        self.gamma = gamma

    def _get_mask(self, batch: TensorDict, episodes: Episodes, returns: Tensor) -> Tensor:
        """Return a [B, T] mask of the action tokens of the rows that are not `dropped` and whose return is not NaN."""
        is_excluded = returns.isnan()[episodes.episode_index]
        if (is_dropped := self.read_optional(batch, "dropped")) is not None:
            is_excluded = is_excluded | is_dropped
        return self.read(batch, "action_mask").bool() & ~is_excluded[:, None]

    def _compute_token_rewards(self, batch: TensorDict, mask: Tensor) -> Tensor:
        """Return `token_rewards` minus the KL penalty, as float64 [B, T]."""
        rewards = -self.kl_coef * self._compute_log_ratios(batch, mask)
        token_rewards = self.read_optional(batch, "token_rewards")
        return rewards if token_rewards is None else rewards + token_rewards

    def _compute_log_ratios(self, batch: TensorDict, mask: Tensor) -> Tensor:
        """Return the log-ratios [B, T] of the old policy to the reference, or zeros if `kl_coef` is 0."""
        if not self.kl_coef:
            return torch.zeros_like(mask, dtype=torch.float64)
        old_log_probs = self.read(
            batch, "old_log_probs" if self.resolve_key("old_log_probs") in batch else "sample_log_probs"
        )
        return (old_log_probs - self.read(batch, "ref_log_probs")).double().where(mask, 0)


class ReinforceAdvantage(_TokenAdvantage):
    """REINFORCE++: the discounted return of each action token, whitened over the batch.

    Args:
        baseline: First subtract the group's mean return from each episode's final reward.
        kl_coef: Weight of the per-token penalty `old_log_probs - ref_log_probs`.
        gamma: Discount factor per action token.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import ReinforceAdvantage
        >>> batch = make_batch([[1]] * 3, [[2]] * 3, reward=[0.0, 5.0, 10.0])
        >>> ReinforceAdvantage()(batch)["advantage"][:, 1].tolist()
        [-1.0, 0.0, 1.0]
    """

    def __init__(self, *, baseline: bool = False, kl_coef: float = 0.0, gamma: float = 1.0) -> None:
        super().__init__(["group_id"] if baseline else [], [], kl_coef, gamma)
        self.baseline = baseline

    def forward(self, batch: TensorDict) -> TensorDict:
        """Write `advantage` [B, T] to `batch`, and return `batch`."""
        episodes, returns = read_episode_returns(self, batch)
        mask = self._get_mask(batch, episodes, returns)
        indexer = EpisodeIndexer(mask, episodes)
        final_rewards = self.read(batch, "reward").double()[episodes.last_row]
        if self.baseline:
            centered_returns, _ = subtract_group_mean(returns, self._read_group_indices(batch, episodes))
            final_rewards = (final_rewards - returns) + centered_returns
        rewards = indexer.to_step_rewards(self._compute_token_rewards(batch, mask), final_rewards)
        token_returns = indexer.to_tokens(discounted_cumsum(rewards, self.gamma))
        return batch.set(self.resolve_key("advantage"), masked_whiten(token_returns, mask))


class GAE(_TokenAdvantage):
    """Generalized advantage estimation over the action tokens of each episode.

    With `delta[t] = r[t] + gamma * V[t + 1] - V[t]`, the advantage is `A[t] = delta[t] + gamma * lam * A[t + 1]`.
    It reads `values` [B, T], and writes `advantage`, `old_values` and the critic's targets `returns = A + V`.

    If the batch has a `bootstrap_mask` [B, T], the value at that position estimates the remaining return of a
    truncated episode.

    Args:
        gamma: Discount factor per action token.
        lam: GAE's lambda. 1 gives Monte Carlo returns, and 0 one-step TD errors.
        kl_coef: Weight of the per-token penalty `old_log_probs - ref_log_probs`.
        kl_target: If set, `kl_coef` is adapted after each batch, towards this KL divergence per episode.
        kl_horizon: The adaptive `kl_coef` changes by at most 20% in this many episodes.
        whiten: Normalize the advantages to mean 0 and standard deviation 1 over the batch. `returns` is unaffected.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import GAE
        >>> batch = make_batch([[1]], [[2, 3]], reward=[1.0], values=[[0.0, 0.25, 0.5]])
        >>> batch = GAE(lam=1.0, whiten=False)(batch)
        >>> batch["advantage"].tolist(), batch["returns"].tolist()
        ([[0.0, 0.75, 0.5]], [[0.0, 1.0, 1.0]])
    """

    def __init__(
        self,
        *,
        gamma: float = 1.0,
        lam: float = 0.95,
        kl_coef: float = 0.0,
        kl_target: float | None = None,
        kl_horizon: int = 10_000,
        whiten: bool = True,
    ) -> None:
        check_fraction(lam=lam)
        check_at_least(1, kl_horizon=kl_horizon)
        if kl_target is not None and not (kl_target > 0 and kl_coef > 0):
            raise InputError(
                "An adaptive KL penalty needs kl_target and the initial kl_coef above 0, "
                f"not kl_target={kl_target} and kl_coef={kl_coef}."
            )
        super().__init__(["values"], ["returns", "old_values"], kl_coef, gamma)
        self.optional_keys.append("bootstrap_mask")
        self.declare_keys(other_keys=["bootstrap_mask"])
        self.lam = lam
        self.kl_target = kl_target
        self.kl_horizon = kl_horizon
        self.whiten = whiten
        self.metrics: dict[str, float] = {}

    def forward(self, batch: TensorDict) -> TensorDict:
        """Write `advantage`, `returns` and `old_values`, each [B, T], to `batch`, and return `batch`."""
        episodes, returns = read_episode_returns(self, batch)
        mask = self._get_mask(batch, episodes, returns)
        indexer = EpisodeIndexer(mask, episodes)
        old_values = self.read(batch, "values").detach()
        final_rewards = self.read(batch, "reward")
        if (bootstrap_mask := self.read_optional(batch, "bootstrap_mask")) is not None:
            final_rewards = final_rewards + self.gamma * old_values.where(bootstrap_mask, 0).sum(1)

        values = indexer.to_steps(old_values.double())
        rewards = indexer.to_step_rewards(self._compute_token_rewards(batch, mask), final_rewards[episodes.last_row])
        td_errors = rewards + self.gamma * shift_left(values) - values
        step_advantage = discounted_cumsum(td_errors, self.gamma * self.lam)

        advantage = indexer.to_tokens(step_advantage)
        batch.set(self.resolve_key("advantage"), masked_whiten(advantage, mask) if self.whiten else advantage.float())
        batch.set(self.resolve_key("returns"), indexer.to_tokens(step_advantage + values).float())
        if self.kl_coef:
            self._update_kl_coef(batch, episodes, mask)
        return batch.set(self.resolve_key("old_values"), old_values)

    def get_extra_state(self) -> float:
        return self.kl_coef

    def set_extra_state(self, state: float) -> None:
        self.kl_coef = state

    def _update_kl_coef(self, batch: TensorDict, episodes: Episodes, mask: Tensor) -> None:
        """Record the mean KL divergence per episode, and apply the proportional controller if `kl_target` is set."""
        episode_count = len(episodes.episode_index[mask.any(1)].unique())
        if not episode_count:
            return
        episode_kl = float(self._compute_log_ratios(batch, mask).sum()) / episode_count
        self.metrics = {"kl_coef": self.kl_coef, "episode_kl": episode_kl}
        if self.kl_target:
            error = min(max(episode_kl / self.kl_target - 1, -_MAX_KL_ERROR), _MAX_KL_ERROR)
            self.kl_coef *= 1 + error * min(1, episode_count / self.kl_horizon)


def masked_whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Return float32 `values` [B, T] with mean 0 and sample standard deviation 1 over `mask`, and 0 elsewhere."""
    selected = values[mask]
    centered, count = subtract_group_mean(selected, torch.zeros_like(selected, dtype=torch.int64))
    variance = centered.square().sum() / (count - 1).clamp(min=1)
    return torch.zeros_like(values).masked_scatter(mask, centered / (variance + 1e-8).sqrt()).float()
