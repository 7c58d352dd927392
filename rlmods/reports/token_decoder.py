"""Decodes a token sequence into one string for each token."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

_MAX_CHARACTER_BYTES = 4
_REPLACEMENT_CHARACTER = "\ufffd"


class TokenDecoder:
    """Decodes tokens individually with the tokenizer in the file `tokenizer_path`, and caches the results."""

    def __init__(self, tokenizer_path: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer_path))
        self._cache: dict[tuple[int, ...], str] = {}

    def decode_tokens(self, tokens: Sequence[int], start: int) -> Iterator[str]:
        """Yield the text of each token from index `start`.

        Each token is decoded together with the previous one, since some tokenizers strip a leading space. A character
        that spans several tokens is assigned to the last of them, and the others yield "".
        """
        span_start = start
        for span_end in range(start + 1, len(tokens) + 1):
            context = self._decode(tokens[span_start - 1 : span_start])
            text = self._decode(tokens[span_start - 1 : span_end])
            can_extend = span_end - span_start < _MAX_CHARACTER_BYTES and span_end < len(tokens)
            if text.endswith(_REPLACEMENT_CHARACTER) and can_extend:
                yield ""
            else:
                yield text[len(context) :] if text.startswith(context) else self._decode(tokens[span_start:span_end])
                span_start = span_end

    def _decode(self, tokens: Sequence[int]) -> str:
        key = tuple(tokens)
        if key not in self._cache:
            self._cache[key] = self._tokenizer.decode(key, skip_special_tokens=False)
        return self._cache[key]
