import math
from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from tensordict import TensorDict
from torchrl.objectives.llm import MCAdvantage

from rlmods import InputError, make_batch
from rlmods.objectives import GAE, GroupAdvantage, ReinforceAdvantage
from rlmods.testing import random_batch
from rlmods.testing.strategies import batches

NAN = math.nan


def compute_advantages(rewards, groups=None, episodes=None, **options):
    size = len(rewards)
    columns = {"reward": rewards, "group_id": groups or [0] * size, "episode_id": episodes or list(range(size))}
    batch = GroupAdvantage(**options)(make_batch([[1]] * size, [[2]] * size, **columns))
    assert not batch["advantage"][:, 0].any()
    return batch["advantage"][:, 1].tolist()


def test_grpo_matches_torchrl():
    rewards = [0.2, 1.0, -3.0, 0.7]
    oracle = MCAdvantage(4, trajectory_return="sum")
    for reward in rewards:
        next_step = {"reward": torch.tensor([[reward]]), "done": torch.tensor([[True]])}
        result = oracle.inv(TensorDict({"next": next_step, "query": "q"}, batch_size=[1]))
    assert compute_advantages(rewards) == pytest.approx(result["advantage"].flatten().tolist(), abs=1e-5)


@given(batches())
def test_group_advantages_match_the_reference_formulas(batch):
    rewards = batch["reward"].tolist()
    groups = batch["group_id"].tolist()
    results = [
        compute_advantages(rewards, groups, **options)
        for options in ({}, {"scale": False}, {"scale": False, "leave_one_out": True})
    ]
    for row, (reward, group) in enumerate(zip(rewards, groups, strict=True)):
        others = [value for index, value in enumerate(rewards) if groups[index] == group and index != row]
        centered = reward - fmean([reward, *others])
        expected = (
            [centered / (stdev([reward, *others]) + 1e-6), centered, reward - fmean(others)] if others else [0] * 3
        )
        assert [result[row] for result in results] == pytest.approx(expected, abs=1e-4)


def test_rounding_errors_are_not_amplified():
    assert compute_advantages([0.35] * 8) == compute_advantages([0.35] * 8, eps=0) == [0] * 8
    assert max(map(abs, compute_advantages([0.95] * 7 + [0], leave_one_out=True))) < 10


def test_a_group_of_one_has_zero_advantage():
    assert compute_advantages([3.0, 1.0, 0.0], [0, 1, 1], scale=False) == [0, 0.5, -0.5]
    assert compute_advantages([3.0]) == [0]


def test_missing_rewards_are_excluded_from_the_baseline():
    assert compute_advantages([1, 0, NAN, 1], scale=False) == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])
    assert compute_advantages([1, NAN]) == compute_advantages([NAN, NAN]) == [0, 0]


def test_groups_are_found_by_id():
    assert compute_advantages([1.0, 5, 0, 5, 5], [9, 4, 9, 4, 4], scale=False) == [0.5, 0, -0.5, 0, 0]


def test_baselines_count_episodes_not_rows():
    assert compute_advantages([1.0, 1, 1, 0], episodes=[0, 0, 0, 1], scale=False) == [0.5, 0.5, 0.5, -0.5]


@pytest.mark.parametrize("gamma", [1.0, 0.9])
@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce_pp_matches_a_reference_loop(baseline, gamma):
    batch = random_batch(2, 4)
    batch["episode_id"] = torch.tensor([5, 1, 5, 2, 3, 4, 6, 6])
    batch["reward"] = torch.tensor([1.0, 0.2, 1.0, NAN, 0.5, -1, 2, 2])
    mask = batch["action_mask"] & ~batch["reward"].isnan()[:, None]
    batch["token_rewards"] = torch.rand(mask.shape) * mask
    rewards = batch["token_rewards"] - 0.1 * (batch["old_log_probs"] - batch["ref_log_probs"])
    expected = torch.zeros(mask.shape)
    for group in [[0, 2], [1]], [[4], [5], [6, 7]]:
        mean = fmean(batch["reward"][rows[0]] + batch["token_rewards"][rows].sum() for rows in group)
        for rows in group:
            future_return = (batch["reward"][rows[0]] - baseline * mean) / gamma
            for position in reversed([(row, int(t)) for row in rows for t in mask[row].nonzero()]):
                expected[position] = future_return = rewards[position] + gamma * future_return
    expected = (expected - expected[mask].mean()) / (expected[mask].var() + 1e-8).sqrt() * mask
    actual = ReinforceAdvantage(baseline=baseline, kl_coef=0.1, gamma=gamma)(batch)["advantage"]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("estimator", [GAE, ReinforceAdvantage])
def test_dropped_rows_are_excluded_from_whitening_and_kl_metrics(estimator):
    batch = random_batch()
    batch["dropped"] = is_dropped = batch["group_id"] == 1
    with_dropped, without_dropped = estimator(kl_coef=0.1), estimator(kl_coef=0.1)
    expected = without_dropped(batch[~is_dropped])["advantage"]
    actual = with_dropped(batch)["advantage"]
    torch.testing.assert_close(actual[~is_dropped], expected)
    assert not actual[is_dropped].any()
    if estimator is GAE:
        assert with_dropped.metrics == pytest.approx(without_dropped.metrics)


@pytest.mark.parametrize("estimator", [GroupAdvantage, ReinforceAdvantage])
def test_keys_can_be_renamed(estimator):
    expected = estimator()(random_batch())["advantage"]
    renamed = estimator().set_keys(reward=("rewards", "x"), advantage="custom")
    assert torch.equal(renamed(random_batch().rename_key_("reward", ("rewards", "x")))["custom"], expected)


def test_conflicting_rewards_for_one_episode_id_raise():
    batch = make_batch([[1]] * 4, [[2]] * 4, reward=[1.0, 1, -1, -1], group_id=[0] * 4, episode_id=[0, 1, 0, 1])
    with pytest.raises(InputError, match="same episode_id"):
        GroupAdvantage()(batch)
