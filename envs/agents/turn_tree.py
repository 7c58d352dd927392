"""The completions of one episode, linked to those that their requests continue, and their conversion to batch rows."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.chat.history import History
from rlmods.chat.messages import Message
from rlmods.chat.reasoning import get_reasoning
from rlmods.core.batch import TOKEN_KEYS
from rlmods.core.token_records import TokenRecord, join_records
from rlmods.envs.incremental_chat import IncrementalChat


@dataclass
class Branch:
    """The state that passes from a turn to the first turn that continues it."""

    chat: IncrementalChat
    conversation: Hashable


@dataclass(eq=False, kw_only=True)
class Turn:
    """One request and its completion. It stores only what it adds to `parent`, so memory is linear in the turns."""

    parent: Turn | None
    """The last earlier completion that the request contains."""
    request: History
    """The request's messages after that completion, as the client sent them, without a prefill."""
    completion: Message
    escaped_messages: list[Message]
    """The messages of `request` and `completion` as they are rendered in later prompts."""
    segment: dict[str, Tensor]
    """The values of `TOKEN_KEYS`: those after the parent's if `extends_parent`, and otherwise the whole context."""
    records: dict[str, TokenRecord]
    """The sampler's records of the tokens of `segment`."""
    extends_parent: bool
    is_extensible: bool
    """Whether the tokens of a later turn may be appended to this one's."""
    branch: Branch | None

    def get_path(self, tokens_only: bool = False) -> list[Turn]:
        """Return the ancestors and this turn, oldest first. With `tokens_only`, only those in its token sequence."""
        path = [self]
        while path[-1].parent and (path[-1].extends_parent or not tokens_only):
            path.append(path[-1].parent)
        return path[::-1]

    def get_history(self) -> History:
        """Return the chat up to and including the completion."""
        messages = [message for turn in self.get_path() for message in turn.escaped_messages]
        return self.request.with_messages(messages)

    def concatenate_segments(self) -> TensorDict:
        """Return a new row with the per-token values of the whole context and the completion."""
        path = self.get_path(tokens_only=True)
        row = TensorDict({key: torch.cat([turn.segment[key] for turn in path]) for key in TOKEN_KEYS})
        for key in self.records:
            ends = accumulate(len(turn.segment["tokens"]) for turn in path)
            row.set_non_tensor(key, join_records(zip(ends, (turn.records[key] for turn in path), strict=True)))
        return row


class TurnTree:
    """A forest of turns. A retry is a sibling, and a subagent or a compacted context is another root."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        """In order of completion."""
        self._children: defaultdict[Turn | None, list[Turn]] = defaultdict(list)

    def add(self, turn: Turn) -> None:
        self.turns.append(turn)
        self._children[turn.parent].append(turn)

    def find_parent(self, history: History) -> tuple[Turn | None, int]:
        """Return the last turn whose chat starts `history`, and the number of messages of that chat.

        If equal completions match, the one with the same call ids is preferred, then one that has not been continued,
        then the latest.
        """
        messages = history.messages[: -1 if history.has_prefill else None]
        matches: list[tuple[Turn | None, int]] = [(None, 0)]
        for parent, start in matches:  # Breadth-first: the loop also visits what it appends.
            for turn in self._children.get(parent, ()):
                index = start + len(turn.request)
                if (
                    index < len(messages)
                    and turn.request == history.with_messages(messages[start:index])
                    and _is_same_completion(messages[index], turn.completion)
                ):
                    matches.append((turn, index + 1))

        def get_rank(match: tuple[Turn | None, int]) -> tuple[int, bool, bool]:
            turn, length = match
            if turn is None:
                return 0, False, False
            return length, get_call_ids(messages[length - 1]) == get_call_ids(turn.completion), bool(turn.branch)

        return max(reversed(matches), key=get_rank)

    def build_rows(self, has_images: bool) -> list[TensorDict]:
        """Return the per-token keys of each maximal token sequence. The last turn is in the last row.

        A completion that several rows share is in the `action_mask` of the first of them only.
        """
        extended_turns = {turn.parent for turn in self.turns if turn.extends_parent}
        trained_turns: set[Turn] = set()
        rows = []
        for leaf in self.turns:
            if leaf in extended_turns:
                continue
            path = leaf.get_path(tokens_only=True)
            row = leaf.concatenate_segments()
            shared_length = sum(len(turn.segment["tokens"]) for turn in path if turn in trained_turns)
            for key in ("action_mask", "sample_log_probs", "policy_version"):
                row[key][:shared_length] = 0
            if has_images:
                row.set_non_tensor("images", leaf.get_history().images)
            trained_turns.update(path)
            rows.append(row)
        return rows


def get_call_ids(message: Message) -> Sequence[str]:
    return [call["id"] for call in message.get("tool_calls", ())]


def _is_same_completion(message: Message, completion: Message) -> bool:
    """Return whether a client's `message` is `completion`, perhaps trimmed, serialized again, or without reasoning."""
    return (
        message["role"] == "assistant"
        and "images" not in message
        and message["content"].strip() == completion["content"].strip()
        and _get_functions(message) == _get_functions(completion)
        and get_reasoning(message).strip() in ("", get_reasoning(completion).strip())
    )


def _get_functions(message: Message) -> list[object]:
    return [call["function"] for call in message.get("tool_calls", ())]
