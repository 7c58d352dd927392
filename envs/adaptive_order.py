"""A prompt order that prefers the rows whose recent rewards vary."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from random import Random
from statistics import fmean, pvariance
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Episodes, compute_episode_returns
from rlmods.envs.prompt_order import Shuffled
from rlmods.utils.errors import InputError

_HALF_LIFE_EPISODES = 4
"""The number of new episodes of a row that halves the weight of its earlier ones."""
_MIN_EPISODE_COUNT = 4
"""A row is never skipped before it has this many scored episodes."""
_MAX_REPEAT_FRACTION = 0.75
"""The maximum fraction of the first pass's draws that repeat a row instead of trying a new one."""
_MIN_REPEAT_CANDIDATES = 16
"""With fewer rows that have a signal, repeats are proportionally rarer, so that the model does not overfit to them."""


class _Selection(NamedTuple):
    """What a draw derives from the statistics of all rows. It is valid until the next batch is observed."""

    probabilities: np.ndarray
    repeat_candidates: np.ndarray
    """The indices of the rows that are known to have a signal."""
    measured_count: int


class AdaptiveOrder(Shuffled):
    """Shuffles the rows, and skips most of those that are always or never solved.

    A row is selected with a probability proportional to the variance of its recent returns, which is
    `p * (1 - p)` for a pass rate `p`. No row is skipped before it has been sampled. So that a large dataset
    gains too, the first pass alternates new rows with repeats of those that had a signal.

    Args:
        revisit_probability: The minimum probability of selecting a row in one pass over the data.

    Example:
        >>> from rlmods.collectors import Collector
        >>> from rlmods.envs import AdaptiveOrder, ChatEnv, Reward
        >>> from rlmods.testing import ScriptedSampler
        >>> def exact_match(completions, answer):
        ...     return [completion == expected for completion, expected in zip(completions, answer)]
        >>> rows = [{"prompt": "Never solved", "answer": "c"}, {"prompt": "Sometimes solved", "answer": "a"}]
        >>> env = ChatEnv(rows, [Reward(exact_match)], order=AdaptiveOrder())
        >>> (batch,) = Collector(env, ScriptedSampler(["a", "b"]))
        >>> env.order.compute_probabilities().tolist()
        [0.0625, 1.0]
    """

    def __init__(self, revisit_probability: float = 1 / 16) -> None:
        if not 0.001 <= revisit_probability <= 1:
            raise InputError(f"revisit_probability must be between 0.001 and 1, not {revisit_probability}.")
        super().__init__()
        self.revisit_probability = revisit_probability
        self.statistics = torch.zeros(0, 3)
        """Per row: the episode count, and the exponentially weighted mean and variance of the returns."""
        self._selection: _Selection | None = None

    def draw(self, count: int, size: int, rng: Random) -> Sequence[int]:
        if len(self.statistics) != size:
            self.statistics = torch.zeros(size, 3)
            self._selection = None
        self._selection = selection = self._selection or self._compute_selection()
        probabilities = selection.probabilities
        row_indices = _draw_repeats(count, selection, rng) if self.drawn < size else []
        while len(row_indices) < count:
            candidates = super().draw(count - len(row_indices), size, rng)
            row_indices += [index for index in candidates if rng.random() < probabilities[index]]
        return row_indices

    def observe(self, batch: TensorDict) -> None:
        prompt_ids = batch["prompt_id"][Episodes.from_batch(batch).last_row].tolist()
        returns_by_prompt = defaultdict(list)
        for prompt_id, episode_return in zip(prompt_ids, compute_episode_returns(batch).tolist(), strict=True):
            if math.isfinite(episode_return):
                returns_by_prompt[prompt_id].append(episode_return)
        for prompt_id, returns in returns_by_prompt.items():
            self._update_statistics(prompt_id, returns)

    def compute_probabilities(self) -> Tensor:
        """Return the probability of selecting each row in the next pass over the data."""
        episode_counts, _, variances = self.statistics.unbind(1)
        # The mean variance, weighted by itself, is independent of the number of rows without a signal.
        typical_variance = variances.square().sum() / variances.sum()
        probabilities = (variances / typical_variance).nan_to_num(0).clamp(self.revisit_probability, 1)
        return probabilities.where(episode_counts >= _MIN_EPISODE_COUNT, 1)

    def state_dict(self) -> dict[str, object]:
        return deepcopy({name: value for name, value in vars(self).items() if name != "_selection"})

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        super().load_state_dict(state)
        self._selection = None

    def _compute_selection(self) -> _Selection:
        probabilities = self.compute_probabilities().numpy()
        is_measured = self.statistics.numpy()[:, 0] >= _MIN_EPISODE_COUNT
        candidates = np.flatnonzero(is_measured & (probabilities > self.revisit_probability))
        return _Selection(probabilities, candidates, int(np.count_nonzero(is_measured)))

    def _update_statistics(self, prompt_id: int, returns: Sequence[float]) -> None:
        episode_count, mean, variance = self.statistics[prompt_id].tolist()
        episode_count += len(returns)
        weight = max(len(returns) / episode_count, 1 - 0.5 ** (len(returns) / _HALF_LIFE_EPISODES))
        mean_shift = fmean(returns) - mean
        variance = (1 - weight) * (variance + weight * mean_shift**2) + weight * pvariance(returns)
        self.statistics[prompt_id] = torch.tensor([episode_count, mean + weight * mean_shift, variance])
        self._selection = None


def _draw_repeats(count: int, selection: _Selection, rng: Random) -> list[int]:
    """Return up to `count` distinct rows that are known to have a signal. The rarer such rows are, the more."""
    probabilities, candidates, measured_count = selection
    if not len(candidates):
        return []
    fraction = min(1 - len(candidates) / measured_count, _MAX_REPEAT_FRACTION)
    fraction *= min(len(candidates) / _MIN_REPEAT_CANDIDATES, 1)
    repeat_count = min(sum(rng.random() < fraction for _ in range(count)), len(candidates))
    weights = probabilities[candidates].astype(np.float64)
    generator = np.random.default_rng(rng.getrandbits(63))
    return generator.choice(candidates, repeat_count, replace=False, p=weights / weights.sum()).tolist()
