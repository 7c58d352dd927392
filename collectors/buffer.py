"""The replay buffer, which stores collected groups and forms minibatches from them."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, groupby, pairwise
from random import Random
from typing import NamedTuple, SupportsFloat

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import build_missing_key_error, cat_batches, group_rows_by_id
from rlmods.core.protocols import StateDict
from rlmods.core.records import from_json_lines, to_json_lines
from rlmods.utils.errors import InputError, check_at_least


class _StoredGroup(NamedTuple):
    """A group's rows in a batch. They are indexed lazily, because a control task has thousands of one-row groups."""

    batch: TensorDict
    row_indices: list[int]

    def select_rows(self) -> TensorDict:
        return self.batch[self.row_indices]


class ReplayBuffer:
    """A buffer of complete groups. A minibatch never splits a group, so it computes each shared prompt once.

    Args:
        batch_size: The maximum number of rows in a minibatch, unless one group has more. By default, all rows.
        passes: The number of epochs over the rows that `drain` yields.
        capacity: The maximum number of rows to store. The oldest groups are evicted first.
        max_version_lag: Evict a group once its oldest sampled token is more than this many policy versions behind.
        priority: A function from a group to a weight, in proportion to which `sample` selects the group.
        seed: The seed for shuffling and sampling.

    Attributes:
        evicted: The number of rows evicted so far by `capacity` or `max_version_lag`.

    Example:
        >>> from rlmods.collectors import ReplayBuffer
        >>> from rlmods.testing import random_batch
        >>> buffer = ReplayBuffer(batch_size=10)
        >>> buffer.extend(random_batch(groups=3, group_size=4))
        >>> [len(minibatch) for minibatch in buffer.drain()], len(buffer)
        ([8, 4], 0)
    """

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        passes: int = 1,
        capacity: int | None = None,
        max_version_lag: int | None = None,
        priority: Callable[[TensorDict], SupportsFloat] | None = None,
        seed: int = 0,
    ) -> None:
        check_at_least(1, batch_size=batch_size, passes=passes, capacity=capacity)
        check_at_least(0, max_version_lag=max_version_lag)
        self.batch_size = batch_size
        self.passes = passes
        self.capacity = capacity
        self.max_version_lag = max_version_lag
        self.priority = priority
        self.evicted = 0
        self._rng = Random(seed)
        self._groups: list[_StoredGroup] = []

    def __len__(self) -> int:
        return sum(len(group.row_indices) for group in self._groups)

    def extend(self, batch: TensorDict) -> None:
        """Store a detached copy of `batch`. If it has no `group_id`, each row is a group."""
        group_ids = batch.get("group_id", None)
        groups = [[index] for index in range(len(batch))] if group_ids is None else group_rows_by_id(group_ids)
        with torch.no_grad():
            batch = batch[torch.arange(len(batch))]
        self._groups += [_StoredGroup(batch, row_indices) for row_indices in groups]
        excess_rows = len(self) - self.capacity if self.capacity else 0
        while excess_rows > 0 and len(self._groups) > 1:
            row_count = len(self._groups.pop(0).row_indices)
            excess_rows -= row_count
            self.evicted += row_count
        if self.max_version_lag is not None:
            versions = _get_token_versions(batch)
            if len(versions):
                self.evict(int(versions.max()))

    def evict(self, version: int) -> None:
        """Evict the groups that are too stale for the policy `version`. `extend` does so for its newest token."""
        if self.max_version_lag is None:
            raise InputError("evict needs a limit on staleness. Construct the buffer with max_version_lag=.")
        initial_size = len(self)
        min_version = version - self.max_version_lag
        self._groups = [
            group for group in self._groups if (_get_token_versions(group.select_rows()) >= min_version).all()
        ]
        self.evicted += initial_size - len(self)

    def drain(self) -> Iterator[TensorDict]:
        """Empty the buffer, and return its rows in shuffled minibatches. Each row occurs once in each of `passes`."""
        groups = self._groups
        self._groups = []
        return chain.from_iterable(self._split_minibatches(self._shuffle_groups(groups)) for _ in range(self.passes))

    def sample(self) -> TensorDict:
        """Return a random minibatch, without removing it from the buffer."""
        if not self._groups:
            raise InputError("The buffer is empty. Call extend(batch) first.")
        if self.priority is None:
            return self._build_first_minibatch(self._shuffle_groups(self._groups))
        weights = [float(self.priority(group.select_rows())) for group in self._groups]
        if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise InputError(f"priority must return finite, non-negative values, not all 0, unlike {weights!r:.100}.")
        # Sorting by exponential variates with these rates is weighted sampling without replacement.
        order = sorted((self._rng.expovariate(weight), index) for index, weight in enumerate(weights) if weight)
        return self._build_first_minibatch([self._groups[index] for _, index in order])

    def state_dict(self) -> StateDict:
        return {"rng": self._rng.getstate(), "groups": [to_json_lines(group.select_rows()) for group in self._groups]}

    def load_state_dict(self, state: StateDict) -> None:
        self._rng.setstate(state["rng"])
        self._groups = [_StoredGroup(from_json_lines(lines), list(range(len(lines)))) for lines in state["groups"]]

    def _shuffle_groups(self, groups: Iterable[_StoredGroup]) -> list[_StoredGroup]:
        shuffled = list(groups)
        self._rng.shuffle(shuffled)
        return shuffled

    def _split_minibatches(self, groups: list[_StoredGroup]) -> Iterable[TensorDict]:
        if not groups:
            return ()
        return _concatenate_groups(groups).split([row_count for _, row_count in self._iter_boundaries(groups)])

    def _build_first_minibatch(self, groups: list[_StoredGroup]) -> TensorDict:
        end_index, _ = next(self._iter_boundaries(groups))
        return _concatenate_groups(groups[:end_index])

    def _iter_boundaries(self, groups: list[_StoredGroup]) -> Iterator[tuple[int, int]]:
        """Yield, for each minibatch, the index after its last group and its number of rows."""
        max_rows = self.batch_size or math.inf
        row_count = 0
        for index, (_, row_indices) in enumerate(groups):
            if row_count and row_count + len(row_indices) > max_rows:
                yield index, row_count
                row_count = 0
            row_count += len(row_indices)
        yield len(groups), row_count


def _concatenate_groups(groups: list[_StoredGroup]) -> TensorDict:
    """Return the rows of `groups`, with one indexing operation for each run of groups from the same batch."""
    batches, row_indices = zip(*groups, strict=True)
    run_ends = accumulate(len(list(run)) for _, run in groupby(map(id, batches)))
    selections = [
        batches[start][torch.from_numpy(np.fromiter(chain.from_iterable(row_indices[start:end]), np.int64))]
        for start, end in pairwise([0, *run_ends])
    ]
    return selections[0] if len(selections) == 1 else cat_batches(selections)


def _get_token_versions(batch: TensorDict) -> Tensor:
    if "policy_version" not in batch:
        raise build_missing_key_error("A ReplayBuffer with max_version_lag", "policy_version", "policy_version")
    return batch["policy_version"][batch["action_mask"]]
