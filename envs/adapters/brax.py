"""Brax environments as a Gymnasium vector environment. `GymEnv` imports this module for the source `brax:NAME`."""

import brax.envs
import jax
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from rlmods.utils.errors import InputError, check_at_least


class BraxVectorEnv(VectorEnv):
    """Steps `count` copies of a Brax environment with one compiled function.

    Brax's own auto-reset is not used, because it discards the final observation, from which a truncated episode is
    bootstrapped, and starts every episode from the same state.

    Args:
        name: A name in Brax's registry, such as "ant".
        count: The number of environments.
        episode_length: The number of steps after which an episode is truncated.
        **options: Keyword arguments of the environment's class, such as `backend`.
    """

    def __init__(self, name: str, count: int, episode_length: int = 1000, **options: object) -> None:
        check_at_least(1, episode_length=episode_length)
        try:
            env = brax.envs.get_environment(name, **options)
        except KeyError as error:
            raise InputError(f"Brax has no environment {name!r}.") from error
        self.num_envs = count
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (env.observation_size,))
        self.single_action_space = spaces.Box(-1.0, 1.0, (env.action_size,))
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self._episode_length = episode_length
        self._reset_all = jax.jit(jax.vmap(lambda seed: env.reset(jax.random.PRNGKey(seed))))
        self._step_all = jax.jit(jax.vmap(env.step))

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        self._state = self._sample_initial_states()
        self._step_counts = np.zeros(self.num_envs, dtype=np.int64)
        self._is_done = np.zeros(self.num_envs, dtype=bool)
        return np.array(self._state.obs), {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, object]]:
        """Step all environments, except that those whose episode has ended are reset, with a reward of 0."""
        self._state = self._step_all(self._state, actions)
        if self._is_done.any():
            self._state = _select_states(self._is_done, self._sample_initial_states(), self._state)
        self._step_counts = np.where(self._is_done, 0, self._step_counts + 1)
        terminated = np.array(self._state.done, dtype=bool)
        truncated = ~terminated & (self._step_counts >= self._episode_length)
        self._is_done = terminated | truncated
        return np.array(self._state.obs), np.array(self._state.reward), terminated, truncated, {}

    def _sample_initial_states(self) -> brax.envs.State:
        return self._reset_all(self.np_random.integers(2**31, size=self.num_envs))


@jax.jit
@jax.vmap
def _select_states(is_first: jax.Array, first: brax.envs.State, second: brax.envs.State) -> brax.envs.State:
    return jax.tree.map(lambda left, right: jax.numpy.where(is_first, left, right), first, second)
