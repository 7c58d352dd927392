"""Finds text that a tokenizer would replace with its unknown token."""

import json
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from rlmods.chat.history import History
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

UNKNOWN_TOKEN_POLICIES = ("error", "drop", "keep")
_PROBE_TEXT = "\U00013000 \ua66e \U0001d11e"  # Characters so rare that only a tokenizer with byte tokens encodes all.


class UnknownTextFinder:
    """Finds text that encodes to the unknown token. For speed, it tokenizes only texts with a new character."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        from tokenizers.models import WordLevel

        self._tokenizer = tokenizer
        self.is_lossy = tokenizer.unk_token_id is not None and bool(self._find_unknown_substrings(_PROBE_TEXT))
        """Whether the tokenizer ever produces its unknown token."""
        self._is_word_level = self.is_lossy and isinstance(tokenizer.backend_tokenizer.model, WordLevel)
        self._encodable_units: set[str] = set()
        """The characters, or words for a word-level tokenizer, that were encoded without the unknown token."""

    def find(self, contents: Iterable[History | str]) -> list[str]:
        """Return the distinct substrings of `contents` that would become the unknown token."""
        if not self.is_lossy:
            return []
        unknown_substrings: list[str] = []
        for text in _list_texts(contents):
            units = text.split() if self._is_word_level else text
            if self._encodable_units.issuperset(units):
                continue
            if new_substrings := self._find_unknown_substrings(text):
                unknown_substrings += new_substrings
            else:
                self._encodable_units.update(units)
        return list(dict.fromkeys(unknown_substrings))

    def check(self, contents: Iterable[History | str], policy: str) -> bool:
        """Return whether `contents` have unknown text. Under the policy "error", raise if they do."""
        if (unknown := self.find(contents)) and policy == "error":
            raise InputError(
                f"The tokenizer has no token for {unknown[:5]!r:.200}, so the model would read "
                f"{self._tokenizer.unk_token} instead. Edit the text, or set unknown_tokens to drop or keep."
            )
        return bool(unknown)

    def _find_unknown_substrings(self, text: str) -> list[str]:
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        unknown_id = self._tokenizer.unk_token_id
        spans = zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)
        substrings = [text[start:end] for token_id, (start, end) in spans if token_id == unknown_id]
        return [substring for substring in substrings if substring.strip() != self._tokenizer.unk_token]


@lru_cache(maxsize=16)
def get_unknown_text_finder(tokenizer: PreTrainedTokenizerBase) -> UnknownTextFinder:
    return UnknownTextFinder(tokenizer)


def warn_unknown_tokens(row_description: str, policy: str) -> None:
    warnings.warn(f"{row_description} have text that the tokenizer lacks (unknown_tokens={policy}).", stacklevel=4)


def _list_texts(contents: Iterable[History | str]) -> Iterator[str]:
    for content in contents:
        if isinstance(content, str):
            yield content
            continue
        for message in content:
            yield from (str(message[key]) for key in ("content", "reasoning_content", "thinking") if message.get(key))
            yield from (json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ())
