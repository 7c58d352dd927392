"""GAE for control tasks."""

import torch
from tensordict import TensorDict

from rlmods.core.running_moments import RunningMoments
from rlmods.objectives.episode_indexer import discounted_cumsum
from rlmods.objectives.returns import GAE

_CONSUMED_KEYS = ("bootstrap_mask", "token_rewards", "values")


class FrameGAE(GAE):
    """`GAE` that returns one row per action, so that a minibatch samples frames from all episodes.

    Args:
        gamma: Discount factor.
        lam: GAE's lambda.
        scale_rewards: First divide `token_rewards` by the running standard deviation of their discounted sums.

    Example:
        >>> import torch
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import FrameGAE
        >>> batch = make_batch([[]], [[0, 0, 0]], reward=[0.0], token_rewards=torch.ones(1, 3))
        >>> batch["values"] = torch.zeros(1, 3)
        >>> FrameGAE(gamma=0.5, lam=1.0, scale_rewards=False)(batch)["returns"].tolist()
        [[1.75], [1.5], [1.0]]
    """

    def __init__(self, *, gamma: float = 0.99, lam: float = 0.95, scale_rewards: bool = True) -> None:
        super().__init__(gamma=gamma, lam=lam)
        self.moments = RunningMoments() if scale_rewards else None

    def forward(self, batch: TensorDict) -> TensorDict:
        """Return a batch of size [frames], in which each [B, T, ...] tensor has become [frames, 1, ...]."""
        mask = self.read(batch, "action_mask")
        rewards = self.read(batch, "token_rewards")
        if self.moments:
            self.moments.observe(discounted_cumsum(rewards, self.gamma)[mask])
            rewards = rewards / self.moments.deviation
        batch = super().forward(batch.copy().set(self.resolve_key("token_rewards"), rewards))
        batch = batch.exclude(*map(self.resolve_key, _CONSUMED_KEYS))
        frames = {
            key: value[mask][:, None] for key, value in batch.items() if torch.is_tensor(value) and value.ndim > 1
        }
        return TensorDict(frames, [int(mask.sum())])
