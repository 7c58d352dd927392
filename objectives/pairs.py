"""Preference pairs: two episodes with the same `group_id`. The one with the higher return is the chosen one."""

import math
from collections.abc import Iterable, Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Episodes, Key, group_rows_by_id
from rlmods.objectives.advantages import EpisodeModule, read_episode_returns
from rlmods.objectives.loss import Loss
from rlmods.utils.errors import InputError


class BestWorstPairs(EpisodeModule):
    """Selects the rows of the episodes with the highest and the lowest return in each group.

    A group without two distinct returns is dropped. `metrics` holds the last call's `pairs/kept` and `pairs/dropped`.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import BestWorstPairs
        >>> batch = make_batch([[1]] * 3, [[2]] * 3, reward=[0.5, 1.0, 0.0], group_id=[0, 0, 0])
        >>> BestWorstPairs()(batch)["reward"].tolist()
        [1.0, 0.0]
    """

    rows_kept = 2

    def __init__(self) -> None:
        super().__init__(["group_id"], [])
        self.metrics: dict[str, float] = {}

    def forward(self, batch: TensorDict) -> TensorDict:
        """Return the selected rows of `batch`, in their original order."""
        episodes, returns = read_episode_returns(self, batch)
        group_indices = self._read_group_indices(batch, episodes)
        pairs = _find_best_and_worst(returns, group_indices)
        self.metrics = {"pairs/kept": len(pairs), "pairs/dropped": len(group_indices.unique()) - len(pairs)}
        return batch[torch.isin(episodes.episode_index, pairs)] if len(pairs) else TensorDict(batch_size=[0])


class PairLoss(Loss):
    """Base class of the losses that are a mean over pairs. Pairs with a tie or a NaN reward are excluded.

    Args:
        in_keys: The batch keys that the loss requires besides `reward` and `group_id`.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import PairLoss
        >>> class HingeLoss(PairLoss):
        ...     def compute(self, batch, totals):
        ...         episodes, pairs = self.find_pairs(batch)
        ...         chosen, rejected = episodes.sum(self.read(batch, "log_probs").sum(1))[pairs].unbind(1)
        ...         return self.reduce_pairs((1 - chosen + rejected).relu(), {}, totals)
        >>> batch = make_batch([[1]] * 2, [[2]] * 2, log_probs=[[0, -2.0], [0, -1.0]], reward=[1.0, 0], group_id=[0, 0])
        >>> HingeLoss(["log_probs"])(batch)["loss"].item()
        2.0
    """

    def __init__(self, in_keys: Iterable[Key]) -> None:
        super().__init__([*in_keys, "reward", "group_id"], ["episode_id", "token_rewards"])

    @property
    def together(self) -> Key:  # type: ignore[override]
        """Both episodes of a pair must be in one micro-batch."""
        return self.resolve_key("group_id")

    def find_pairs(self, batch: TensorDict) -> tuple[Episodes, Tensor]:
        """Return the row-to-episode mapping, and the indices [pairs, 2] of the chosen and the rejected episodes."""
        episodes, returns = read_episode_returns(self, batch)
        group_ids = self.read(batch, "group_id")[episodes.last_row]
        unique_ids, group_sizes = group_ids.unique(return_counts=True)
        invalid_indices = (group_sizes != 2).nonzero()[:, 0]
        if len(invalid_indices):
            index = invalid_indices[0]
            raise InputError(
                f"{type(self).__name__} needs two episodes for each group_id, but group {int(unique_ids[index])} has "
                f"{int(group_sizes[index])}. BestWorstPairs selects a pair from each larger group."
            )
        return episodes, _find_best_and_worst(returns, group_ids)

    def counts(self, batch: TensorDict) -> TensorDict:
        _, pairs = self.find_pairs(batch)
        return TensorDict(pairs=len(pairs))

    def get_active_rows(self, batch: TensorDict) -> Tensor:
        episodes, pairs = self.find_pairs(batch)
        return torch.isin(episodes.episode_index, pairs)

    def reduce_pairs(self, losses: Tensor, metrics: Mapping[str, Tensor], totals: TensorDict) -> dict[str, Tensor]:
        """Sum `losses` and each of the `metrics`, which have shape [pairs], and divide by `totals["pairs"]`."""
        values = {"loss": losses} | {name: value.detach() for name, value in metrics.items()}
        return {name: value.float().sum() / totals["pairs"].clamp(min=1) for name, value in values.items()}


def _find_best_and_worst(returns: Tensor, group_ids: Tensor) -> Tensor:
    """Return the indices [pairs, 2] of the best and the worst episode of each group whose returns differ.

    NaN returns are ignored. Among equal returns, the lowest index is selected.
    """
    values = returns.tolist()
    pairs = []
    for group in group_rows_by_id(group_ids):
        scored_indices = [index for index in group if not math.isnan(values[index])]
        if not scored_indices:
            continue
        best = max(scored_indices, key=values.__getitem__)
        worst = min(scored_indices, key=values.__getitem__)
        if best != worst:
            pairs.append((best, worst))
    return torch.tensor(pairs, dtype=torch.int64, device=returns.device).view(-1, 2)
