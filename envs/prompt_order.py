"""The order in which a collector samples the data rows."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from random import Random
from typing import Any

import numpy as np
from tensordict import TensorDict


class PromptOrder:
    """Base class of the strategies that select data rows, optionally based on earlier rewards.

    The instance attributes are saved in checkpoints, so they must be numbers, strings, tensors or containers of them.

    Example:
        >>> from rlmods.collectors import Collector
        >>> from rlmods.envs import ChatEnv, PromptOrder
        >>> from rlmods.testing import ScriptedSampler
        >>> class LastRow(PromptOrder):
        ...     def draw(self, count, size, rng):
        ...         return [size - 1] * count
        >>> env = ChatEnv(["a", "b", "c"], order=LastRow())
        >>> (batch,) = Collector(env, ScriptedSampler("x"), prompts_per_step=2, group_size=1, steps=1)
        >>> batch["prompt_id"].tolist()
        [2, 2]
    """

    def draw(self, count: int, size: int, rng: Random) -> Sequence[int]:
        """Return `count` row indices below `size`. `rng` is derived from the run's seed, so resuming reproduces it."""
        raise NotImplementedError(f"{type(self).__name__} must define draw(count, size, rng).")

    def observe(self, batch: TensorDict) -> None:
        """Update the state from a scored batch. The collector calls this once per batch."""

    def state_dict(self) -> dict[str, Any]:
        """Return a deep copy of the instance attributes."""
        return deepcopy(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        vars(self).update(deepcopy(state))


class InOrder(PromptOrder):
    """Cycles through the rows in the order of the dataset.

    Example:
        >>> from random import Random
        >>> from rlmods.envs import InOrder
        >>> InOrder().draw(count=5, size=3, rng=Random(0))
        [0, 1, 2, 0, 1]
    """

    def __init__(self) -> None:
        self.drawn = 0

    def draw(self, count: int, size: int, rng: Random) -> Sequence[int]:
        self.drawn += count
        return [position % size for position in range(self.drawn - count, self.drawn)]


class Shuffled(PromptOrder):
    """Selects every row once per epoch, with a new permutation in each epoch.

    Example:
        >>> from random import Random
        >>> from rlmods.envs import Shuffled
        >>> sorted(Shuffled().draw(count=6, size=3, rng=Random(0)))  # Two epochs.
        [0, 0, 1, 1, 2, 2]
    """

    def __init__(self) -> None:
        self.drawn = 0
        self.epoch_seed = 0

    def draw(self, count: int, size: int, rng: Random) -> Sequence[int]:
        row_indices = []
        for position in range(self.drawn, self.drawn + count):
            if position % size == 0:
                self.epoch_seed = rng.getrandbits(63)
            row_indices.append(int(_get_permutation(self.epoch_seed, size)[position % size]))
        self.drawn += count
        return row_indices


@lru_cache(maxsize=4)
def _get_permutation(seed: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)
