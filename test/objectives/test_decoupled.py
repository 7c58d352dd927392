import inspect
import math
import textwrap
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trl import GRPOTrainer
from trl.trainer.utils import nanstd

from rlmods import InputError, make_batch
from rlmods.core.batch import stack_objects
from rlmods.envs import LengthPenalty, Reward, TRLReward
from rlmods.envs.rewards.weights import get_reward_weights
from rlmods.objectives import DecoupledAdvantage

WEIGHTS = {"a": 1.0, "b": 0.25, "c": -2.0}


def build_batch(rewards, group_size, weights=WEIGHTS):
    """Build a batch from `rewards` [B, rewards]. Its `reward` is NaN only if all of a row's rewards are."""
    rewards = torch.as_tensor(rewards, dtype=torch.float32)
    row_count, reward_count = rewards.shape
    total = (rewards * torch.tensor(list(weights.values()))[:reward_count]).nansum(1)
    batch = make_batch([[1]] * row_count, [[2]] * row_count, group_id=torch.arange(row_count) // group_size)
    batch["reward"] = total.where(~rewards.isnan().all(1), math.nan)
    return batch.set("rewards", dict(zip(weights, rewards.T, strict=False)))


def compute_advantages(batch, weights=WEIGHTS):
    estimator = DecoupledAdvantage()
    estimator.set_reward_weights({None: weights})
    return estimator(batch)["advantage"][:, 1]


def compute_trl_advantages(rewards, group_size):
    """Run the branch of TRL's rollout method that computes these advantages, which is not a function of its own."""
    source = inspect.getsource(GRPOTrainer).partition('== "normalize_then_sum":\n')[2].partition("\n        else:")[0]
    variables = {"rewards_per_func": rewards, "num_generations": group_size, "unscorable_mask": rewards.isnan().all(1)}
    trainer = SimpleNamespace(reward_funcs=WEIGHTS, reward_weights=torch.tensor(list(WEIGHTS.values())))
    exec(textwrap.dedent(source), {"self": trainer, "torch": torch, "nanstd": nanstd, "device": "cpu"}, variables)
    return variables["advantages"].nan_to_num()


@pytest.mark.parametrize("seed", range(3))
def test_advantages_match_trl(seed):
    rewards = torch.randn(16, 3, generator=torch.Generator().manual_seed(seed)) * torch.tensor([1, 100, 0.1])
    rewards[:4, 0] = 0.3
    rewards[5, 1] = rewards[9] = math.nan
    torch.testing.assert_close(compute_advantages(build_batch(rewards, 4)), compute_trl_advantages(rewards, 4))


@given(st.lists(st.sampled_from([0.1, 0.3, -7.7, 1e4]), min_size=3, max_size=3))
def test_constant_rewards_give_no_advantage(rewards):
    assert not compute_advantages(build_batch([rewards] * 6, 3)).any()


def test_an_episode_counts_once_however_many_rows_it_has():
    batch = build_batch([[1, 0], [0, 5], [0, 1]], 3).set("episode_id", torch.arange(3))
    torch.testing.assert_close(compute_advantages(batch[[0, 0, 0, 1, 2]])[2:], compute_advantages(batch))


def test_each_task_has_its_own_weights():
    batch = build_batch([[1, 0], [0, 1]] * 2, 2).set("task", stack_objects("xxyy"))
    batch["reward"] = torch.tensor([3.0, 1, 1, 3])
    estimator = DecoupledAdvantage()
    estimator.set_reward_weights({"x": {"a": 3}, "y": {"b": 3}})
    assert estimator(batch)["advantage"][:, 1].sign().tolist() == [1, -1, -1, 1]


def test_a_failed_episode_has_the_lowest_advantage():
    batch = build_batch([[0, 0, 1], [0, 0, 2], [0, 0, 0], [1, 1, 1], [1, 1, 1], [0, 0, 0]], 3)
    batch["failed"] = torch.tensor([False, False, True] * 2)
    batch["reward"][batch["failed"]] = -5
    advantages = compute_advantages(batch).view(2, 3)
    assert (advantages[:, 2] < advantages[:, :2].amin(1)).all() and advantages.sum(1).abs().max() < 1e-6


def test_a_term_without_a_name_raises_unless_weights_are_given():
    batch = build_batch([[1, 0], [0, 0]], 2)
    batch["reward"][1] += 0.5
    with pytest.raises(InputError, match=r"has the return 0\.5, while its named rewards sum to 0"):
        compute_advantages(batch)
    assert DecoupledAdvantage({"a": -1})(batch)["advantage"][:, 1].sign().tolist() == [-1, 1]
    with pytest.raises(InputError, match="weights of DecoupledAdvantage"):
        DecoupledAdvantage({"typo": 1})(batch)


def test_weights_are_read_from_an_environments_transforms():
    def score(completions):
        return [0] * len(completions)

    trl_reward = TRLReward([score, score], [2, 3])
    trl_reward.weight = 10
    weights = get_reward_weights([Reward(score, weight=0.5), trl_reward, LengthPenalty(9, weight=0.1)])
    assert weights == {"score": 0.5, "score_2": 20, "score_3": 30, "length": 0.1}
