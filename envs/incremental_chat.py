"""Tokenizes each turn of an episode without rendering all earlier turns."""

import re
from collections.abc import Hashable
from contextlib import suppress
from itertools import pairwise

from rlmods.chat.history import History
from rlmods.chat.messages import Message, normalize_message
from rlmods.chat.template_analysis import analyze_chat_template
from rlmods.core.sampler import Sampler
from rlmods.envs.continuation import compute_continuation
from rlmods.utils.errors import InputError
from rlmods.utils.prefixes import get_common_prefix_length


class IncrementalChat:
    """Tracks one episode's history, and computes each continuation from a window of bounded size.

    A turn is an assistant message and the messages up to the next one. Two turns have the same signature if their
    messages have the same roles, fields and template markers.

    A template carries state between messages, such as whether a tool was called or where the last user message is.
    The window preserves that state: it holds the prompt, the first and the last turn of each signature, and the
    current turn. The whole chat is rendered instead in these cases:

    - The template has a length threshold, or a transform has edited an earlier message.
    - The template renders an earlier turn differently than before. The episode then starts a new row.
    - The window's result has not been verified for this sequence of roles since the number of omitted turns doubled.
      A mismatch, as from a template that numbers its turns, disables the window for the episode.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.previous_history = History()
        """A copy of the history as it was after the last completion, before the transforms ran."""
        self._sampler = sampler
        self._is_window_enabled = True
        self._index = _TurnIndex()

    def record_completion(self, history: History) -> None:
        """Update `previous_history`, copying only the messages that have changed or are new."""
        copies = self.previous_history.messages[:-1]
        if copies != history.messages[: len(copies)]:
            del copies[get_common_prefix_length(copies, history.messages) :]
            self._index = _TurnIndex()
        elif _get_roles(history.messages[self._index.stop :][:1]) != ("assistant",):
            self._index = _TurnIndex()  # A transform has removed the completion that ended the last indexed turn.
        copies += map(normalize_message, history.messages[len(copies) :])
        self.previous_history = history.with_messages(copies)

    def compute_continuation(self, history: History, last_token: int) -> list[int] | None:
        """Return the tokens from the last completion to the next one, or None if the chat must be tokenized again."""
        completion_index = len(self.previous_history) - 1
        window = self._select_window(history)
        tokens = None
        if window is not None:
            with suppress(InputError):  # The whole chat decides whether the template rejects the messages.
                tokens = compute_continuation(
                    history.with_messages(window + history.messages[completion_index:]),
                    self.previous_history.with_messages([*window, self.previous_history[-1]]),
                    last_token,
                    self._sampler,
                )
        roles = _get_roles(history.messages[completion_index:])
        cache_key = roles, frozenset(self._index.omitted_roles), self._index.omitted_count.bit_length()
        if tokens is not None and cache_key in self._index.verified_keys:
            return tokens
        expected = compute_continuation(history, self.previous_history, last_token, self._sampler)
        if tokens is not None:
            self._index.verified_keys.add(cache_key)
            self._is_window_enabled = tokens == expected
        return expected

    def _select_window(self, history: History) -> list[Message] | None:
        """Return the window's messages before the last completion, or None if the whole chat must be rendered."""
        earlier = self.previous_history.messages[:-1]
        analysis = analyze_chat_template(self._sampler.tokenizer)
        if analysis.has_length_threshold or not self._is_window_enabled or earlier != history.messages[: len(earlier)]:
            return None
        self._index.update(self.previous_history.messages, analysis.marker_pattern)
        return self._index.select_window(earlier) if self._index.omitted_count else None


class _TurnIndex:
    """The message indices of the first and the last turn of each signature, and a summary of the other turns."""

    def __init__(self) -> None:
        self.stop = 0
        """The index of the assistant message that follows the last indexed turn."""
        self.omitted_count = 0
        self.omitted_roles: set[tuple[str, ...]] = set()
        self.verified_keys: set[Hashable] = set()
        self._first_turns: dict[Hashable, range] = {}
        self._last_turns: dict[Hashable, range] = {}

    def update(self, messages: list[Message], marker_pattern: re.Pattern[str]) -> None:
        """Add the turns that have been completed since the last call."""
        turn_starts = [index for index in range(self.stop, len(messages)) if messages[index]["role"] == "assistant"]
        for start, stop in pairwise(turn_starts):
            signature = tuple(_compute_signature(message, marker_pattern) for message in messages[start:stop])
            first = self._first_turns.setdefault(signature, range(start, stop))
            if self._last_turns.get(signature, first) != first:
                self.omitted_roles.add(_get_roles(messages[start:stop]))
                self.omitted_count += 1
            self._last_turns[signature] = range(start, stop)
            self.stop = stop

    def select_window(self, messages: list[Message]) -> list[Message]:
        indices = sorted(set().union(*self._first_turns.values(), *self._last_turns.values()))
        return messages[: indices[0]] + [messages[index] for index in indices]


def _get_roles(messages: list[Message]) -> tuple[str, ...]:
    return tuple(message["role"] for message in messages)


def _compute_signature(message: Message, marker_pattern: re.Pattern[str]) -> Hashable:
    """Return the role, which fields are empty, and which markers the content has, with or without text after them."""
    # After the leading "", markers are at even indices, and the text that follows each is at the next index.
    segments = ["", *marker_pattern.split(message["content"])]
    has_text = [bool(text.strip()) for text in segments[1::2]]
    fields = frozenset((key, bool(value)) for key, value in message.items())
    return message["role"], fields, frozenset(zip(segments[::2], has_text, strict=True)), has_text[-1]
