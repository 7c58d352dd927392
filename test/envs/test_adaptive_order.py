import math
from collections import Counter
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rlmods.collectors import AsyncCollector, Collector
from rlmods.envs import AdaptiveOrder, ChatEnv, Reward
from rlmods.testing import ScriptedSampler
from rlmods.utils.errors import InputError


def build_batch(prompt_id, returns):
    count = len(returns)
    keys = {"prompt_id": torch.full((count,), prompt_id), "episode_id": torch.arange(count)}
    return TensorDict(keys | {"reward": torch.tensor(returns)}, [count])


def count_draws(order, get_returns, draw_count, size=40):
    rng = Random(0)
    counts = Counter()
    for _ in range(draw_count):
        (prompt_id,) = order.draw(1, size, rng)
        order.observe(build_batch(prompt_id, get_returns(prompt_id)))
        counts[prompt_id] += 1
    return counts


@pytest.mark.parametrize(("scale", "offset", "noise"), [(1, 0, 0), (1e-3, 0, 0), (100, -5000, 0), (1, 0, 0.01)])
def test_most_draws_have_a_signal_and_the_other_rows_are_revisited(scale, offset, noise):
    def get_returns(prompt_id):
        outcomes = [0, 1] * 4 if prompt_id < 10 else [prompt_id % 2] * 8
        return [float(scale * outcome + offset + noise * (index % 2)) for index, outcome in enumerate(outcomes)]

    counts = count_draws(AdaptiveOrder(), get_returns, 1200)
    assert sum(counts[prompt_id] for prompt_id in range(10)) > 0.75 * 1200
    assert min(counts[prompt_id] for prompt_id in range(40)) > 1


def test_probabilities_are_recomputed_only_after_the_statistics_change():
    order = AdaptiveOrder()
    order.draw(1, 2, Random(0))
    initial_state = order.state_dict()
    assert initial_state.keys() == {"drawn", "epoch_seed", "revisit_probability", "statistics"}
    with patch.object(AdaptiveOrder, "compute_probabilities", wraps=order.compute_probabilities) as compute:
        order.observe(build_batch(0, [0.0] * 8))
        assert sum(order.draw(1, 2, Random(seed)) == [0] for seed in range(100)) < 20
        assert compute.call_count == 1
    order.load_state_dict(initial_state)
    assert order.draw(100, 2, Random(0)).count(0) > 45


def test_the_first_pass_selects_every_row_once():
    assert count_draws(AdaptiveOrder(), lambda _: [0.0] * 8, 40) == dict.fromkeys(range(40), 1)


def test_groups_of_one_episode_use_the_variance_between_visits():
    rng = Random(0)
    counts = count_draws(AdaptiveOrder(), lambda prompt_id: [float(prompt_id < 10 and rng.random() < 0.5)], 1200)
    assert sum(counts[prompt_id] for prompt_id in range(10)) > 0.65 * 1200


def test_a_rows_probability_follows_its_recent_returns():
    order = AdaptiveOrder()
    order.draw(1, 2, Random(0))
    order.observe(build_batch(1, [0.0, 1.0] * 4))
    probabilities = []
    for returns in [[0.0] * 8, [math.nan] * 8, [0.0, 1.0] * 4, *[[1.0] * 8] * 6]:
        order.observe(build_batch(0, returns))
        probabilities.append(order.compute_probabilities()[0].item())
    assert probabilities[0] == probabilities[1] == probabilities[-1] == 1 / 16
    assert probabilities[2] > 0.9


@given(st.lists(st.lists(st.floats(-10, 10, width=32), min_size=8, max_size=8), min_size=1, max_size=5))
def test_statistics_equal_numpys_weighted_moments(groups):
    order = AdaptiveOrder()
    order.draw(1, 1, Random(0))
    for returns in groups:
        order.observe(build_batch(0, returns))
    group_weights = [0.25**age * (0.75 if age < len(groups) - 1 else 1) for age in reversed(range(len(groups)))]
    values, weights = np.ravel(groups), np.repeat(group_weights, 8)
    expected = [len(values), np.average(values, weights=weights), np.cov(values, aweights=weights, ddof=0).item()]
    assert order.statistics[0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("collector_class", [Collector, AsyncCollector])
def test_a_saved_state_resumes_with_the_same_prompts(collector_class):
    def score_first_rows(completions, index):
        return [float(index[0] < 3 and position % 2) for position in range(len(completions))]

    def build_collector():
        rows = [{"prompt": "Hi", "index": index} for index in range(8)]
        env = ChatEnv(rows, [Reward(score_first_rows)], order=AdaptiveOrder())
        options = {"max_staleness": 0} if collector_class is AsyncCollector else {}
        return collector_class(env, ScriptedSampler("a"), prompts_per_step=4, group_size=4, steps=6, **options)

    collector = build_collector()
    prompt_ids = []
    for batch in collector:
        prompt_ids.append(batch["prompt_id"].tolist())
        if collector.step == 3:
            torch.save(collector.state_dict(), "state.pt")
    resumed = build_collector()
    resumed.load_state_dict(torch.load("state.pt"))
    assert [batch["prompt_id"].tolist() for batch in resumed] == prompt_ids[3:]
    assert np.mean(np.array(prompt_ids[3:]) < 3) > 0.6


def test_a_revisit_probability_of_zero_is_rejected():
    with pytest.raises(InputError, match="revisit_probability must be between"):
        AdaptiveOrder(0)
