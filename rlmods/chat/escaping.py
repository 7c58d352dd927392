"""Prevents untrusted text, from a model or a tool, from being tokenized as special tokens."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


def escape_special_tokens(text: str, tokenizer: PreTrainedTokenizerBase, is_tool_output: bool = False) -> str:
    """Insert a space into each special token, so that it cannot end a turn.

    If `is_tool_output`, also escape the tool tags and the other added tokens that the chat template writes.
    """
    return _compile_marker_regex(tokenizer, str(tokenizer.chat_template), is_tool_output).sub(r"\g<0> ", text)


@lru_cache(maxsize=16)
def _compile_marker_regex(tokenizer: PreTrainedTokenizerBase, template: str, includes_tags: bool) -> re.Pattern[str]:
    """Return a pattern that matches the first character of each marker."""
    added_tokens = tokenizer.added_tokens_decoder.values()
    texts = [token.content for token in added_tokens if token.special or (includes_tags and token.content in template)]
    texts = [text for text in [*texts, *(_TOOL_TAGS if includes_tags else ())] if len(text.strip()) > 1]
    return re.compile(f"(?={'|'.join(map(re.escape, texts)) or '(?!)'}).", re.DOTALL)
