"""Group-relative advantages. Baselines average over episodes, not rows, and exclude episodes with a NaN reward."""

from collections.abc import Iterable

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Episodes, Key
from rlmods.core.batch_module import BatchModule
from rlmods.utils.errors import InputError


def read_episode_returns(module: BatchModule, batch: TensorDict) -> tuple[Episodes, Tensor]:
    """Return the row-to-episode mapping of `batch` and the returns [episodes], using the key names of `module`."""
    reward = module.read(batch, "reward")
    episodes = Episodes(len(batch), module.read_optional(batch, "episode_id"), reward.device)
    episode_reward = reward[episodes.last_row]
    if not reward.isclose(episode_reward[episodes.episode_index], equal_nan=True).all():
        raise InputError(
            "Rows with the same episode_id have different rewards. If they are different episodes, for example after "
            "concatenating batches from generate(), assign distinct episode_id values."
        )
    return episodes, episodes.compute_returns(reward, module.read_optional(batch, "token_rewards"))


class EpisodeModule(BatchModule):
    """Base class of the modules that read episode returns: `reward` plus the sum of `token_rewards`."""

    def __init__(self, in_keys: Iterable[Key], out_keys: Iterable[Key], optional_keys: Iterable[Key] = ()) -> None:
        super().__init__(["reward", *in_keys], out_keys, ["episode_id", "token_rewards", *optional_keys])

    def _read_group_indices(self, batch: TensorDict, episodes: Episodes) -> Tensor:
        """Return the group of each episode as a contiguous index from 0, with shape [episodes]."""
        group_ids = self.read(batch, "group_id")[episodes.last_row]
        return group_ids.unique(return_inverse=True)[1]


class GroupAdvantage(EpisodeModule):
    """Group-relative advantage of GRPO, Dr.GRPO and RLOO: `(R - mean(R)) / (std(R) + eps)`.

    `R` is an episode's return, and the statistics are over the episodes with the same `group_id`. The result is
    written to `advantage` [B, T] at each action token. It is 0 elsewhere, and for an episode whose reward is NaN.

    Args:
        scale: Divide by the group's sample standard deviation plus `eps`, as GRPO does. Dr.GRPO sets it to False.
        leave_one_out: Use the mean return of the group's other episodes as the baseline, as RLOO does.
        eps: Added to the standard deviation.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import GroupAdvantage
        >>> batch = make_batch([[1], [1]], [[2], [3]], reward=[1.0, 0.0], group_id=[0, 0])
        >>> GroupAdvantage(scale=False)(batch)["advantage"].tolist()
        [[0.0, 0.5], [0.0, -0.5]]
    """

    def __init__(self, *, scale: bool = True, leave_one_out: bool = False, eps: float = 1e-6) -> None:
        super().__init__(["action_mask", "group_id"], ["advantage"])
        self.scale = scale
        self.leave_one_out = leave_one_out
        self.eps = eps

    def forward(self, batch: TensorDict) -> TensorDict:
        """Write `advantage` [B, T] to `batch`, and return `batch`."""
        episodes, returns = read_episode_returns(self, batch)
        group_indices = self._read_group_indices(batch, episodes)
        advantage, group_sizes = subtract_group_mean(returns, group_indices)
        if self.scale:
            advantage = _divide_by_group_std(advantage, group_sizes, group_indices, self.eps)
        if self.leave_one_out:
            advantage = advantage * group_sizes / (group_sizes - 1).clamp(min=1)
        action_mask = self.read(batch, "action_mask").bool()
        token_advantage = advantage.float()[episodes.episode_index, None].where(action_mask, 0)
        return batch.set(self.resolve_key("advantage"), token_advantage)


def subtract_group_mean(values: Tensor, group_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return each value minus the mean of its group, and the size of that group. All tensors have shape [N].

    NaN values are excluded from the means and sizes, and their result is 0.
    """
    is_valid = ~values.isnan()
    # Subtracting the group's maximum first maps equal values to exactly 0. Otherwise a later division by the standard
    # deviation would amplify the rounding error of the mean.
    group_max = reduce_by_group(values.where(is_valid, -torch.inf), group_indices, "amax")
    shifted = (values - group_max).where(is_valid, 0)
    group_sizes = reduce_by_group(is_valid.to(values.dtype), group_indices, "sum")
    group_mean = reduce_by_group(shifted, group_indices, "sum") / group_sizes.clamp(min=1)
    return (shifted - group_mean).where(is_valid, 0), group_sizes


def normalize_by_group(values: Tensor, group_indices: Tensor, eps: float) -> Tensor:
    """Return `(values - mean) / (std + eps)`, with the statistics of each value's group. A NaN value gives 0."""
    return _divide_by_group_std(*subtract_group_mean(values, group_indices), group_indices, eps)


def reduce_by_group(values: Tensor, group_indices: Tensor, reduction: str) -> Tensor:
    """Return, for each value, the reduction over its group. `group_indices` must be contiguous from 0."""
    reduced = torch.zeros_like(values).scatter_reduce(0, group_indices, values, reduction, include_self=False)
    return reduced[group_indices]


def _divide_by_group_std(centered: Tensor, group_sizes: Tensor, group_indices: Tensor, eps: float) -> Tensor:
    std = (reduce_by_group(centered.square(), group_indices, "sum") / (group_sizes - 1).clamp(min=1)).sqrt()
    return centered / (std + eps).clamp(min=torch.finfo(torch.float64).tiny)
