"""Converts saved chat messages to the text that the page displays and searches."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypedDict

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Equal to `rlmods.chat.reasoning.REASONING_KEYS`, whose package imports torch."""


class ToolCallView(TypedDict):
    """A call's function name, and the name and the text of each argument."""

    name: str
    arguments: list[tuple[str, str]]


class MessageView(TypedDict, total=False):
    """The JSON data of a message on the page. Only `role` and `content` are always present."""

    role: str
    content: str
    name: str
    reasoning: str
    calls: list[ToolCallView]
    image_count: int


def build_message_view(message: Mapping[str, object]) -> MessageView:
    view = MessageView(role=str(message["role"]), content=_format_value(message.get("content") or ""))
    if name := message.get("name"):
        view["name"] = str(name)
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        view["reasoning"] = _format_value(reasoning)
    if isinstance(calls := message.get("tool_calls"), list) and calls:
        view["calls"] = [_build_call_view(call.get("function", call)) for call in calls]
    if isinstance(images := message.get("images"), list) and images:
        view["image_count"] = len(images)
    return view


def _build_call_view(function: Mapping[str, object]) -> ToolCallView:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's format stores the arguments as JSON text.
        with suppress(ValueError):
            arguments = json.loads(arguments)
    named_values = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
    return ToolCallView(
        name=str(function.get("name", "")),
        arguments=[argument for name, value in named_values for argument in _flatten_argument(name, value)],
    )


def _flatten_argument(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield `value` as text, or each of its items if JSON would escape a character of a string in it."""
    text = _format_value(value)
    if isinstance(value, dict | list) and "\\" in text:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten_argument(f"{name}.{key}", item)
    else:
        yield name, text


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
