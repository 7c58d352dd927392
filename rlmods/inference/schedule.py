"""The work that the scheduler hands to a model runner."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rlmods.inference.request import Request
from rlmods.inference.state_allocator import ZERO_STATE, RequestStates

PADDING_ROW = 0
"""The row of the slot table that no request gets. The padding rows of a decode step use it."""


class PrefillChunk(NamedTuple):
    tokens: np.ndarray
    context_slots: np.ndarray
    """The slots of all positions up to the chunk's end. The last `len(tokens)` are to be written."""
    cached_length: int = 0
    """The keys and values before this position are not written. Their tokens run only to restore a recurrent state."""
    source_state: int = ZERO_STATE
    target_state: int = ZERO_STATE


@dataclass(eq=False)
class RunningRequest:
    request: Request
    table_row: int
    """Its row in the model runner's slot table."""
    context: np.ndarray
    """The tokens at admission. The last one is not prefilled: it is the input of the first decode step."""
    slots: array[int]
    """The KV cache slot of each position. While decoding, each token that was scheduled as an input has one."""
    prefilled_count: int
    cached_length: int
    """The number of tokens whose keys and values were cached at admission."""
    states: RequestStates | None
    is_decoding: bool = False


@dataclass
class Schedule:
    """One prefill pass that is merged into the first of `max(step_counts)` decode steps."""

    prefills: list[PrefillChunk] = field(default_factory=list)
    started: list[RunningRequest] = field(default_factory=list)
    """The members of `decodes` whose first decode step since admission is in this schedule."""
    decodes: list[RunningRequest] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    """For each of `decodes`, the position of its first input token."""
    step_counts: list[int] = field(default_factory=list)
    new_slots: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int32))
    """The slots of the input tokens of `decodes`, request by request."""
    slot_capacity: int = 0
    """The number of slots that the KV cache must have."""
    state_capacity: int = 0

    @property
    def top_count(self) -> int:
        """The number of top tokens to report at each position: the most that one of `decodes` needs."""
        return max(running.request.top_tokens.width for running in self.decodes)
