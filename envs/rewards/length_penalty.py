"""DAPO's soft overlong penalty."""

from collections.abc import Sequence

from tensordict import TensorDict

from rlmods.envs.rewards.reward import Reward
from rlmods.utils.errors import check_at_least


class LengthPenalty(Reward):
    """A reward of 0 up to `max_tokens - buffer` sampled tokens, which falls linearly to -1 at `max_tokens`.

    Args:
        max_tokens: The length from which the reward is -1.
        buffer: The width of the linear range, in tokens. Defaults to a fifth of `max_tokens`.
        weight: Multiplies the penalty.
        name: The name in metrics and under `rewards`.

    Example:
        >>> from rlmods.envs import LengthPenalty
        >>> LengthPenalty(max_tokens=100, buffer=20).score(lengths=[50, 90, 120])
        [0.0, -0.5, -1.0]
    """

    def __init__(
        self, max_tokens: int, buffer: int | None = None, *, weight: float = 1.0, name: str = "length"
    ) -> None:
        self.max_tokens = max_tokens
        self.buffer = max(1, max_tokens // 5) if buffer is None else buffer
        check_at_least(1, buffer=self.buffer)
        check_at_least(self.buffer, max_tokens=max_tokens)
        super().__init__(self._compute_penalties, weight=weight, name=name)

    def _compute_penalties(self, lengths: Sequence[int]) -> list[float]:
        return [max(-1.0, min(0.0, (self.max_tokens - self.buffer - length) / self.buffer)) for length in lengths]


class LongestCompletionPenalty(LengthPenalty):
    """`LengthPenalty` on the length of an episode's longest completion, instead of the sum over its turns."""

    def may_read(self, column: str) -> bool:
        return False

    def _compute_penalties(self, episodes: Sequence[TensorDict]) -> list[float]:
        return super()._compute_penalties([int(episode["longest_reply"]) for episode in episodes])
