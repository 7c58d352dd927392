"""Dynamic sampling: groups that fail a collector's `keep` filter are dropped and replaced."""

import torch
from tensordict import TensorDict

from rlmods.collectors.episode_metrics import has_distinct_values
from rlmods.core.batch import compute_episode_returns


def has_signal(group: TensorDict) -> bool:
    """Return whether the episodes of `group` have different returns, so that some have a nonzero advantage."""
    return has_distinct_values(compute_episode_returns(group))


def mark_dropped(batch: TensorDict, dropped: bool | list[bool]) -> TensorDict:
    """Write the key `dropped` [B] in place, which is true for the rows of groups that failed the `keep` filter.

    Their `action_mask` is also cleared, so that any loss ignores them, including one that does not read `dropped`.
    """
    is_dropped = torch.tensor(dropped).expand(len(batch)).clone()
    return batch.update({"dropped": is_dropped, "action_mask": batch["action_mask"] & ~is_dropped[:, None]})
