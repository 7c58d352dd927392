"""Chat formats: rendering, parsing of completions, stop tokens and assistant masks."""

from rlmods.chat.format import ChatFormat, get_chat_format, set_chat_format
from rlmods.chat.reasoning import ReasoningSyntax
from rlmods.chat.tool_calls import JSONCallParser, ToolCallParser

__all__ = ["ChatFormat", "JSONCallParser", "ReasoningSyntax", "ToolCallParser", "get_chat_format", "set_chat_format"]
