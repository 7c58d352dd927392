"""Time steps of episodes. Each action token is one step, and an episode may span several rows of a batch."""

import torch
from torch import Tensor

from rlmods.core.batch import Episodes


class EpisodeIndexer:
    """Converts tensors between the token layout [B, T] and the step layout [episodes, max_steps + 1].

    The step layout is padded with zeros, and has at least one padding step after each episode.

    Args:
        mask: [B, T], True at the action tokens.
        episodes: The row-to-episode mapping of the batch.
    """

    def __init__(self, mask: Tensor, episodes: Episodes) -> None:
        row_step_counts = mask.sum(1)
        self._mask = mask
        self._step_counts = episodes.sum(row_step_counts)

        # A row's offset is the number of steps in the earlier rows of its episode.
        row_order = episodes.episode_index.argsort(stable=True)
        sorted_counts = row_step_counts[row_order]
        row_offsets = torch.empty_like(row_step_counts).scatter(0, row_order, sorted_counts.cumsum(0) - sorted_counts)
        episode_offsets = self._step_counts.cumsum(0) - self._step_counts
        row_offsets -= episode_offsets[episodes.episode_index]

        episode_indices = episodes.episode_index[:, None].expand_as(mask)
        step_indices = (row_offsets[:, None] + mask.cumsum(1) - 1).clamp(min=0)
        self._indices = episode_indices, step_indices

    def to_steps(self, values: Tensor) -> Tensor:
        """Return the `values` [B, T] of the action tokens in the step layout."""
        return self._sum_by_step(values.where(self._mask, 0))

    def to_step_rewards(self, token_rewards: Tensor, final_rewards: Tensor) -> Tensor:
        """Return the reward of each step, from `token_rewards` [B, T] and `final_rewards` [episodes].

        A reward on a non-action token is credited to the preceding action, and the final reward to the last action.
        """
        last_steps = (self._step_counts[:, None] - 1).clamp(min=0)
        final_rewards = final_rewards[:, None].to(token_rewards.dtype)
        return self._sum_by_step(token_rewards).scatter_add_(1, last_steps, final_rewards)

    def to_tokens(self, step_values: Tensor) -> Tensor:
        """Return `step_values` in the token layout [B, T], with zeros at non-action tokens."""
        return step_values[self._indices].where(self._mask, 0)

    def _sum_by_step(self, values: Tensor) -> Tensor:
        step_values = values.new_zeros(len(self._step_counts), int(self._step_counts.max()) + 1)
        return step_values.index_put(self._indices, values, accumulate=True)


def shift_left(values: Tensor) -> Tensor:
    """Return `y` [N, steps] with `y[:, t] = values[:, t + 1]`, and 0 in the last column."""
    return torch.nn.functional.pad(values[:, 1:], (0, 1))


def discounted_cumsum(values: Tensor, discount: float) -> Tensor:
    """Return `y` [N, steps] with `y[:, t] = values[:, t] + discount * y[:, t + 1]`, in log2(steps) iterations."""
    sums = values.clone()
    window = 1
    while window < sums.shape[1]:  # Each iteration doubles the number of steps in each sum.
        sums[:, :-window] += discount**window * sums[:, window:]
        window *= 2
    return sums
