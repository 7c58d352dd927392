"""GDPO's advantage, which normalizes each reward before it sums them."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Episodes
from rlmods.objectives.advantages import (
    EpisodeModule,
    normalize_by_group,
    read_episode_returns,
    reduce_by_group,
    subtract_group_mean,
)
from rlmods.utils.errors import InputError, check_choice

_SUM_TOLERANCE = 1e-4
"""Relative to the magnitude of the rewards, which are summed in float32."""


class DecoupledAdvantage(EpisodeModule):
    """GDPO: normalizes each of the `rewards` within its group, and their weighted sum over the batch's episodes.

    The scale of a reward therefore has no effect, and only its weight sets its influence. A missing reward contributes
    0, and an episode whose `reward` is NaN is excluded. A failed episode gets the lowest advantage of its group.

    Args:
        weights: The weight of each reward by name, or 1 if it is not listed. By default they are the weights with
            which `reward` was summed. `rlmods.train` provides those, and in a custom loop they are assumed to be 1.
            Without `weights`, a return that has any other term raises `InputError`, since that term would be ignored.
        eps: Added to both standard deviations.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import DecoupledAdvantage
        >>> batch = make_batch([[1]] * 3, [[2]] * 3, reward=[1.0, 100.0, 0.0], group_id=[0, 0, 0])
        >>> batch["rewards"] = {"correct": [1.0, 0.0, 0.0], "style": [0.0, 100.0, 0.0]}
        >>> [round(value, 2) for value in DecoupledAdvantage()(batch)["advantage"][:, 1].tolist()]
        [0.58, 0.58, -1.15]
    """

    def __init__(self, weights: Mapping[str, float] | None = None, *, eps: float = 1e-4) -> None:
        super().__init__(["action_mask", "group_id"], ["advantage"], ["rewards", "task", "failed"])
        self.weights = weights
        self.eps = eps
        self._weights_by_task: Mapping[str | None, Mapping[str, float]] = {}

    def set_reward_weights(self, weights_by_task: Mapping[str | None, Mapping[str, float]]) -> None:
        """Declare the weights with which `reward` is summed, for each task. The task is None without a task mix."""
        self._weights_by_task = weights_by_task

    def forward(self, batch: TensorDict) -> TensorDict:
        """Write `advantage` [B, T] to `batch`, and return `batch`."""
        episodes, returns = read_episode_returns(self, batch)
        group_indices = self._read_group_indices(batch, episodes)
        is_valid = ~returns.isnan()
        failed = self.read_optional(batch, "failed")
        is_failed = torch.zeros_like(is_valid) if failed is None else failed[episodes.last_row]
        returns = returns.where(~is_failed, torch.nan)

        advantage = torch.zeros_like(returns)
        terms = []
        for weights, rewards in self._read_rewards(batch, episodes, can_be_absent=bool(returns.isnan().all())):
            rewards = rewards.where(~returns.isnan(), torch.nan)
            advantage += weights * normalize_by_group(rewards, group_indices, self.eps)
            terms.append((weights * rewards).nan_to_num())
        if self.weights is None:
            _check_sum(returns, terms, group_indices)

        advantage = advantage.where(~is_failed, reduce_by_group(advantage, group_indices, "amin") - 1)
        advantage, _ = subtract_group_mean(advantage.where(is_valid, torch.nan), group_indices)
        advantage = advantage / ((advantage.square().sum() / (is_valid.sum() - 1).clamp(min=1)).sqrt() + self.eps)
        action_mask = self.read(batch, "action_mask").bool()
        token_advantage = advantage.nan_to_num().float()[episodes.episode_index, None].where(action_mask, 0)
        return batch.set(self.resolve_key("advantage"), token_advantage)

    def _read_rewards(self, batch: TensorDict, episodes: Episodes, can_be_absent: bool) -> list[tuple[Tensor, Tensor]]:
        """Return the weights and the values of each reward, both with shape [episodes]."""
        rewards = self.read_optional(batch, "rewards") if can_be_absent else self.read(batch, "rewards")
        if rewards is None:
            return []
        task_column = self.read_optional(batch, "task")
        row_tasks = [None] * len(batch) if task_column is None else task_column.tolist()
        if task_column is None and not can_be_absent:  # A step of a task mix may lack the rewards of some tasks.
            for name in self.weights or ():
                check_choice("A name in the weights of DecoupledAdvantage", name, list(rewards.keys()))
        episode_weights = [
            self._weights_by_task.get(row_tasks[row_index], {}) if self.weights is None else self.weights
            for row_index in episodes.last_row.tolist()
        ]
        columns = []
        for name, values in rewards.items():
            values = values.double()[episodes.last_row]
            columns.append((values.new_tensor([weights.get(name, 1.0) for weights in episode_weights]), values))
        return columns


def _check_sum(returns: Tensor, terms: list[Tensor], group_indices: Tensor) -> None:
    """Raise `InputError` unless `returns` is the sum of `terms`, up to a constant for each group."""
    differences = returns - sum(terms)
    remainders, _ = subtract_group_mean(differences, group_indices)
    magnitudes = returns.nan_to_num().abs() + sum(term.abs() for term in terms)
    is_unexplained = remainders.abs() > _SUM_TOLERANCE * reduce_by_group(magnitudes, group_indices, "amax")
    if is_unexplained.any():
        index = differences.abs().where(is_unexplained, -1).argmax()
        raise InputError(
            f"GDPO normalizes each named reward, but an episode has the return {returns[index]:g}, while its named "
            f"rewards sum to {sum(term[index] for term in terms):g}. Also write each term that a transform adds to "
            "episode['rewards', name], or pass advantage=DecoupledAdvantage(weights={name: weight})."
        )
