"""The type of a chat message, and its conversion from the OpenAI and ShareGPT formats."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from rlmods.chat.images import Image
from rlmods.utils.errors import InputError, check_choice

type Message = dict[str, Any]
"""A message with the keys `role` and `content`, and optionally `tool_calls`, `images` and reasoning."""
type RawMessage = Mapping[str, Any]
"""A message as a dataset or a user wrote it, before `normalize_message`."""
type ToolCall = dict[str, Any]
"""An item of a message's `tool_calls`, in OpenAI's format, or only its `function`."""
type ToolSchema = Mapping[str, Any]
"""The JSON schema of a tool, in OpenAI's format, or only its `function`."""

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_CALL_ROLES = ("function_call", "tool_call")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_IMAGE_SOURCE_KEYS = ("image", "path", "url", "image_url")


def normalize_message(message: object) -> Message:
    """Validate `message`, and return a deep copy whose `content` is a string.

    Image parts move to the key `images`. The key `image_places` holds the character offset of each image in `content`.
    It is omitted if all images precede the text.
    """
    if not isinstance(message, Mapping) or "role" not in message:
        raise InputError(f'A message must look like {{"role": "user", "content": "..."}}, not {message!r:.100}.')
    check_choice("A message's role", message["role"], ROLES)
    if message.get("weight") not in (None, 0, 1):
        raise InputError(f"A message's weight must be 0 or 1, not {message['weight']!r:.100}.")
    if isinstance(message.get("content"), list):
        message = {**message, **_join_content_parts(message["content"])}
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise InputError(f"A message's content must be text, not {content!r:.100}.")

    normalized: Message = {key: value if type(value) is str else deepcopy(value) for key, value in message.items()}
    normalized["content"] = content
    if images := normalized.pop("images", None):
        normalized["images"] = [image if isinstance(image, Image) else Image(image) for image in images]
    for call in normalized.get("tool_calls") or ():
        # OpenAI's format stores the arguments as JSON text, which a chat template would encode a second time.
        with suppress(AttributeError, KeyError, TypeError, json.JSONDecodeError):
            function = call.get("function", call)
            function["arguments"] = json.loads(function["arguments"])
    return normalized


def convert_message(message: RawMessage) -> RawMessage:
    """Convert ShareGPT's keys and roles, and the function calls of ShareGPT and of OpenAI's legacy format."""
    if "role" not in message and message.keys() >= {"from", "value"}:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    role = message.get("role")
    if isinstance(role, str) and role not in ROLES:
        role = role.strip().lower()
        if role in _CALL_ROLES:
            calls = _parse_function_calls(message.get("content"))
            return {**message, "role": "assistant", "content": "", "tool_calls": calls}
        message = {**message, "role": _ROLE_ALIASES.get(role, role)}
    if message.get("function_call") and not message.get("tool_calls"):
        calls = _parse_function_calls(message["function_call"])
        return {key: value for key, value in message.items() if key != "function_call"} | {"tool_calls": calls}
    return message


def get_image_source(content_part: Mapping[str, object]) -> object:
    """Return the argument for `Image` that an image part holds, or None if the part is only a placeholder."""
    return next((content_part[key] for key in _IMAGE_SOURCE_KEYS if content_part.get(key) is not None), None)


def _parse_function_calls(value: object) -> list[ToolCall]:
    """Convert one function call or a list of them, parsed or as JSON text, to a message's `tool_calls`."""
    if isinstance(value, str | bytes):
        with suppress(json.JSONDecodeError, RecursionError):
            value = json.loads(value)
    items = value if isinstance(value, list) else [value]
    functions = [item for item in items if isinstance(item, Mapping) and "name" in item]
    if not items or len(functions) != len(items):
        raise InputError(
            f'A function call must be JSON of the form {{"name": ..., "arguments": ...}}, not {value!r:.100}.'
        )
    return [{"type": "function", "function": dict(function)} for function in functions]


def _join_content_parts(content_parts: Sequence[object]) -> Message:
    """Return the message fields `content`, `images` and `image_places` for a list of text and image parts."""
    text = ""
    image_sources: list[object] = []
    image_offsets: list[int] = []
    for content_part in content_parts:
        part_fields = content_part if isinstance(content_part, Mapping) else {}
        if part_fields.get("type") == "text" and isinstance(part_fields.get("text"), str):
            text += part_fields["text"]
        elif part_fields.get("type") in ("image", "image_url"):
            image_sources.append(get_image_source(part_fields))
            image_offsets.append(len(text))
        else:
            raise InputError(
                f"A message's content must be text, or a list of text and image parts, not {content_part!r:.100}."
            )
    fields: Message = {"content": text}
    if image_sources:
        fields["images"] = image_sources
    if any(image_offsets):
        fields["image_places"] = image_offsets
    return fields
