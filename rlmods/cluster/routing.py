"""Selecting the replica for a request."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self
from uuid import uuid4
from weakref import WeakValueDictionary

from rlmods.utils.errors import check_choice

_MAX_LOAD_IMBALANCE = 64
"""A replica with this many more requests than the least loaded one gets no further episodes of its groups."""


@dataclass
class _Affinity:
    """The replica that has a prompt in its prefix cache. It exists while a request or a conversation refers to it."""

    replica_index: int


@dataclass(eq=False)
class RoutedConversation:
    """The routing state of a multi-turn episode."""

    group: Hashable = None
    id: str = field(default_factory=lambda: uuid4().hex)
    affinity: _Affinity | None = None
    replica_indices: set[int] = field(default_factory=set)
    """The replicas that have served at least one turn."""


class Router:
    """Select a replica for each request. Ties are broken in round-robin order.

    Args:
        strategy: With "prefix", all turns of a group go to one replica, as do equal prompts without a group. A new
            group goes to the replica with the fewest requests. "requests" selects the fewest requests, "cache" the
            fewest tokens that the requests may need in the KV cache, and "round_robin" ignores the load.
        replica_count: The number of replicas, including those that are not live.
    """

    def __init__(self, strategy: str, replica_count: int) -> None:
        check_choice("routing", strategy, ["prefix", "requests", "cache", "round_robin"])
        self.strategy = strategy
        self._last_index = -1
        self._request_counts = [0] * replica_count
        self._token_counts = [0] * replica_count
        self._affinities: WeakValueDictionary[Hashable, _Affinity] = WeakValueDictionary()

    def __reduce__(self) -> tuple[type[Self], tuple[str, int]]:
        """A copy in another process counts only its own requests."""
        return type(self), (self.strategy, len(self._request_counts))

    @contextmanager
    def route_request(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        conversation: RoutedConversation | None,
        live_indices: Collection[int],
    ) -> Iterator[int]:
        """Yield one of `live_indices`, and count the request as that replica's load until the block ends."""
        if self.strategy == "prefix":
            affinity = self._get_affinity(prompt, conversation, live_indices)
        else:
            affinity = _Affinity(self._select_least_loaded(live_indices))
        index = affinity.replica_index
        if conversation:
            conversation.affinity = affinity
            conversation.replica_indices.add(index)
        token_count = len(prompt) + max_new_tokens
        self._request_counts[index] += 1
        self._token_counts[index] += token_count
        try:
            yield index
        finally:
            self._request_counts[index] -= 1
            self._token_counts[index] -= token_count

    def _get_affinity(
        self, prompt: Sequence[int], conversation: RoutedConversation | None, live_indices: Collection[int]
    ) -> _Affinity:
        if conversation and conversation.affinity and conversation.affinity.replica_index in live_indices:
            return conversation.affinity
        key = hash(tuple(prompt)) if not conversation or conversation.group is None else ("group", conversation.group)
        request_limit = min(self._request_counts[index] for index in live_indices) + _MAX_LOAD_IMBALANCE
        affinity = self._affinities.get(key)
        if (
            affinity is None
            or affinity.replica_index not in live_indices
            or self._request_counts[affinity.replica_index] >= request_limit
        ):
            affinity = self._affinities[key] = _Affinity(self._select_least_loaded(live_indices))
        return affinity

    def _select_least_loaded(self, live_indices: Collection[int]) -> int:
        replica_count = len(self._request_counts)
        loads_by_strategy = {"cache": self._token_counts, "round_robin": [0] * replica_count}
        loads = loads_by_strategy.get(self.strategy, self._request_counts)
        next_index = self._last_index + 1
        self._last_index = min(live_indices, key=lambda index: (loads[index], (index - next_index) % replica_count))
        return self._last_index
