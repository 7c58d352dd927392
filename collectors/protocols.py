"""The interface that all collectors share."""

from collections.abc import Generator
from typing import Protocol

from tensordict import TensorDict

from rlmods.core.protocols import Stateful
from rlmods.weight_sync.source import WeightSource


class CollectorProtocol(Stateful, Protocol):
    """A resumable source of batches. A training loop iterates over it, and calls `update_weights` after each batch."""

    step: int
    """The number of batches yielded so far."""
    metrics: dict[str, float]
    """The metrics of the last batch."""

    @property
    def total_steps(self) -> int | None:
        """The value of `step` at which iteration ends, or None if it is not known in advance."""

    def __iter__(self) -> Generator[TensorDict]: ...

    def update_weights(self, learner: WeightSource) -> None:
        """Make subsequent batches use the current weights of `learner`."""
