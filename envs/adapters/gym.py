"""Gymnasium environments, vectorized and with flat observation and action arrays."""

from __future__ import annotations  # `inspect.signature` would evaluate the annotations that name gymnasium.

from collections.abc import Callable
from contextlib import closing, suppress
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from rlmods.utils.closeable import Closeable
from rlmods.utils.errors import InputError, check_at_least, require_extra

if TYPE_CHECKING:
    from gymnasium import Env, Space
    from gymnasium.vector import VectorEnv

type GymSource = str | Env | VectorEnv | Callable[..., Env | VectorEnv]
_BRAX_PREFIX = "brax:"


class GymEnv(Closeable):
    """A vector of Gymnasium environments. After an episode ends, that environment's next step resets it.

    Observations of any fixed-size space are flattened. Continuous actions are clipped to their bounds.

    Args:
        source: An id for `gymnasium.make`, `brax:NAME`, an environment, a vector environment, or a function that
            returns one.
        count: The number of environments. It is ignored for a vector environment.
        **options: Keyword arguments for `gymnasium.make`, or for the function.

    Example:
        >>> from rlmods.envs import GymEnv
        >>> with GymEnv("CartPole-v1", count=2) as env:
        ...     env.reset(seed=0).shape, env.choices
        ((2, 4), [2])
    """

    def __init__(self, source: GymSource, count: int = 1, **options: object) -> None:
        check_at_least(1, count=count)
        with require_extra("gym"):
            import gymnasium
        try:
            self.vector = _make_vector_env(source, count, options)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise InputError(f"Cannot make the environment {source!r}: {error}") from error
        autoreset_mode = self.vector.metadata.get("autoreset_mode")
        if autoreset_mode not in (None, gymnasium.vector.AutoresetMode.NEXT_STEP):
            raise InputError(
                f"A vector environment must reset on the next step, which is Gymnasium's default, but its "
                f"autoreset_mode is {autoreset_mode}."
            )
        observation_space = self.vector.single_observation_space
        if not observation_space.is_np_flattenable:
            raise InputError(f"The observation space must have a fixed size, unlike {observation_space}.")
        if not isinstance(observation_space, gymnasium.spaces.Box):
            self.vector = gymnasium.wrappers.vector.FlattenObservation(self.vector)
        self.count: int = self.vector.num_envs
        self.observation_size: int = gymnasium.spaces.flatdim(observation_space)

        self._action_space = self.vector.single_action_space
        self.action_size = int(np.prod(self._action_space.shape or ()))
        choices, bounds = _describe_action_space(self._action_space, self.action_size)
        self.choices = choices
        """The number of values of each action dimension, or None for continuous actions."""
        self.bounds = bounds
        """The minimum and the maximum of each action dimension, as [2, action_size]. None for binary actions."""

    def reset(self, seed: int) -> np.ndarray:
        """Reset all environments, and return the observations [count, observation_size]."""
        observations, _ = self.vector.reset(seed=seed)
        return np.reshape(observations, (self.count, -1))

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Apply `actions` [count, action_size], and return `(observations, rewards, terminated, truncated)`."""
        space = self._action_space
        actions = actions.reshape(self.count, *space.shape)
        if not self.choices:
            actions = np.minimum(np.maximum(actions, space.low), space.high)
        observations, rewards, terminated, truncated, _ = self.vector.step(actions.astype(space.dtype, copy=False))
        return observations.reshape(self.count, -1), rewards, terminated, truncated

    def close(self) -> None:
        """Close the environments."""
        self.vector.close()


def _describe_action_space(space: Space, action_size: int) -> tuple[list[int] | None, list[list[float]] | None]:
    """Return the values of `GymEnv.choices` and `GymEnv.bounds`."""
    from gymnasium import spaces

    if isinstance(space, spaces.Box):
        return None, np.stack([space.low.ravel(), space.high.ravel()]).tolist()
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.nvec if space.shape else space.n)
        starts = np.ravel(space.start)
        return sizes.tolist(), np.stack([starts, starts + sizes - 1]).tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * action_size, None
    raise InputError(f"The action space must be Box, Discrete, MultiDiscrete or MultiBinary, not {space}.")


def _make_vector_env(source: GymSource, count: int, options: dict[str, object]) -> VectorEnv:
    import gymnasium

    if isinstance(source, str) and source.startswith(_BRAX_PREFIX):
        with require_extra("brax"):
            from rlmods.envs.adapters.brax import BraxVectorEnv
        return BraxVectorEnv(source.removeprefix(_BRAX_PREFIX), count, **options)  # type: ignore[arg-type]
    if isinstance(source, str):
        env_id = _resolve_env_id(source, options)
        if gymnasium.spec(env_id).vector_entry_point:
            with suppress(TypeError):  # The native vector implementation is faster, but may accept fewer options.
                return gymnasium.make_vec(env_id, count, **options)
        return _vectorize(partial(gymnasium.make, env_id, disable_env_checker=True, **options), count)
    if callable(source):
        return _vectorize(partial(source, **options), count)
    if options or _is_rebuilt_on_copy(source):
        raise InputError(f"Pass a function that returns {source!r:.100}: an instance cannot be copied or take options.")
    return _vectorize(partial(deepcopy, source), count)


def _resolve_env_id(source: str, options: dict[str, object]) -> str:
    """Return the versioned id for `source`, which is `id` or `module:id`."""
    import gymnasium

    module_name, _, env_id = source.rpartition(":")
    if module_name:
        import_module(module_name)  # The import registers the module's environments.
    # Unlike `gymnasium.spec`, `make` adds a missing version and explains an invalid id.
    with closing(gymnasium.make(env_id, **options)) as env:
        return env.spec.id


def _is_rebuilt_on_copy(source: object) -> bool:
    """Return whether `deepcopy` would call the constructor again and lose later changes, as for MuJoCo and Box2D."""
    from gymnasium.utils import EzPickle

    sub_envs = getattr(getattr(source, "unwrapped", None), "envs", ())
    return any(isinstance(getattr(env, "unwrapped", None), EzPickle) for env in [source, *sub_envs])


def _vectorize(make_env: Callable[[], Env | VectorEnv], count: int) -> VectorEnv:
    """Return a vector of `count` results of `make_env`, or its first result if that is a vector environment."""
    import gymnasium

    first_env = make_env()
    if isinstance(first_env, gymnasium.vector.VectorEnv):
        return first_env
    if not isinstance(first_env, gymnasium.Env):
        raise InputError(
            f"Expected a Gymnasium environment, its id or a function that returns one, not {first_env!r:.100}."
        )

    class DiscardInfo(gymnasium.Wrapper):
        """Returns an empty `info`, since merging those of the environments takes a tenth of a step's time."""

        def step(self, action: object) -> tuple[object, ...]:
            return *self.env.step(action)[:4], {}

    envs = [first_env, *(make_env() for _ in range(count - 1))]
    return gymnasium.vector.SyncVectorEnv([partial(DiscardInfo, env) for env in envs])
