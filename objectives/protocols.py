"""Optional interfaces of advantage estimators and row selectors, which may also be functions without any of them."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from rlmods.core.batch import Key


@runtime_checkable
class KeyReader(Protocol):
    """Declares the batch keys that it requires."""

    @property
    def in_keys(self) -> Sequence[Key]: ...


@runtime_checkable
class MetricsReporter(Protocol):
    """Exposes the metrics of its last call."""

    @property
    def metrics(self) -> Mapping[str, float]: ...


@runtime_checkable
class FixedSizeSelector(Protocol):
    """Selects `rows_kept` episodes from each group that it does not drop."""

    @property
    def rows_kept(self) -> int: ...


@runtime_checkable
class RewardWeightsReader(Protocol):
    """Needs the weights with which the named rewards are summed, by task. The task is None without a task mix."""

    def set_reward_weights(self, weights_by_task: Mapping[str | None, Mapping[str, float]]) -> None: ...
