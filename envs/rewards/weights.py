"""The weights with which an environment sums its named rewards."""

from collections.abc import Sequence

from rlmods.envs.adapters.trl_reward import TRLReward
from rlmods.envs.rewards.reward import Reward, get_unique_name
from rlmods.envs.transform import Transform


def get_reward_weights(transforms: Sequence[Transform]) -> dict[str, float]:
    """Return the weight of each name that `transforms` declare under `rewards`. It is 1 for a custom transform."""
    weights: dict[str, float] = {}
    for transform in transforms:
        if isinstance(transform, TRLReward):
            terms = [(reward.name, transform.weight * reward.weight) for reward in transform.rewards]
        else:
            weight = transform.weight if isinstance(transform, Reward) else 1.0
            terms = [(key[1], weight) for key in transform.out_keys if key[0] == "rewards"]
        for name, weight in terms:
            weights[get_unique_name(name, list(weights))] = weight
    return weights
