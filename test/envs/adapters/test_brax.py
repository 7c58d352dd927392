import numpy as np
import pytest

import rlmods
from rlmods import InputError
from rlmods.envs import GymEnv

pytestmark = pytest.mark.brax


def test_an_episode_ends_with_its_final_observation_and_restarts_on_the_next_step():
    with GymEnv("brax:inverted_pendulum", 2, backend="spring", episode_length=8) as env:
        initial = env.reset(seed=0)
        transitions = [env.step(np.float32([[0], [1]])) for _ in range(9)]
        assert (env.reset(seed=0) == initial).all() and (initial[0] != initial[1]).any()
    observations, rewards, terminated, truncated = map(np.array, zip(*transitions, strict=True))
    assert truncated[:, 0].tolist() == [False] * 7 + [True, False] and rewards[:, 0].tolist() == [1] * 8 + [0]
    end = terminated[:, 1].argmax()  # The pole of the second environment falls at an angle of 0.2.
    assert abs(observations[end, 1, 1]) > 0.2 > 0.02 > abs(observations[end + 1, 1, 1]) and rewards[end + 1, 1] == 0
    assert (observations[end + 1, 1] != initial[1]).any()


def test_the_inverted_pendulum_learns():
    env = {"name": "brax:inverted_pendulum", "options": {"backend": "spring", "episode_length": 200}}
    metrics = rlmods.train(recipe="gym_ppo", env=env, total_frames=20_000, progress=False).metrics
    assert metrics[-1]["eval/reward/mean"] > metrics[0]["eval/reward/mean"] + 100


def test_an_unknown_name_is_an_input_error():
    with pytest.raises(InputError, match="Brax has no environment 'aunt'"):
        GymEnv("brax:aunt")
