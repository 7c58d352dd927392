"""Joins the values of several columns into one prompt."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

from rlmods.chat.messages import RawMessage, convert_message
from rlmods.utils.errors import InputError

_CHOICE_LABEL = re.compile(r"[A-Za-z]|\d{1,2}")
_LABELLED_TEXTS = (
    ("label", "text", ". "),  # ARC, CommonsenseQA.
    ("key", "value", ". "),  # MedQA in BigBio's schema.
    ("title", "sentences", "\n"),  # HotpotQA.
    ("title", "text", "\n"),  # Retrieved passages.
)


def is_message(value: object) -> TypeGuard[RawMessage]:
    return isinstance(value, Mapping) and ("role" in value or value.keys() >= {"from", "value"})


def is_chat(value: object) -> TypeGuard[list[RawMessage]]:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def join_texts(values: Iterable[object]) -> str:
    """Join the non-empty values with a blank line. The items of a list are on separate lines."""
    texts = [value if isinstance(value, str) else _format_value(value) for value in values]
    return "\n\n".join([text for text in texts if text.strip()])


def join_values(values: Sequence[object]) -> str | list[RawMessage]:
    """Like `join_texts`, but if a value is a chat, each text joins the nearest user message or becomes one."""
    if not any(map(is_chat, values)):
        return join_texts(values)
    messages: list[RawMessage] = []
    pending: list[object] = []
    for value in values:
        if not is_chat(value):
            pending.append(value)
            continue
        for message in map(convert_message, value):
            if message.get("role") == "user":
                message = _extend_message(message, before=join_texts(pending))
                pending = []
            messages.append(message)
    if text := join_texts(pending):
        last_message = messages.pop() if messages[-1].get("role") == "user" else {"role": "user", "content": ""}
        messages.append(_extend_message(last_message, after=text))
    return messages


def _extend_message(message: RawMessage, before: str = "", after: str = "") -> RawMessage:
    """Return `message` with the texts `before` and `after` around its content."""
    if not before and not after:
        return message
    if not isinstance(content := message.get("content"), list):
        return {**message, "content": join_texts([before, content, after])}
    start = [{"type": "text", "text": f"{before}\n\n"}] if before else []
    end = [{"type": "text", "text": f"\n\n{after}"}] if after else []
    return {**message, "content": [*start, *content, *end]}


def _format_value(value: object) -> str:
    if value is None or isinstance(value, str | int | float):
        return "" if value is None or value != value else str(value)  # NaN is an empty cell.
    if isinstance(value, list | tuple):
        return "\n".join(_format_value(item) for item in value if item is not None and item == item)
    if isinstance(value, Mapping):
        return _format_mapping(value)
    raise InputError(f"Only text and numbers can be joined into a prompt, not {value!r:.100}.")


def _format_mapping(value: Mapping[object, object]) -> str:
    """Format labelled choices or titled passages, one per line.

    Any other mapping raises `InputError`, since it may hold the answer, as PubMedQA's `context` does.
    """
    if all(_CHOICE_LABEL.fullmatch(str(key)) for key in value):
        return "\n".join(f"{label}. {_format_value(text)}" for label, text in value.items() if text is not None)
    for label_key, text_key, separator in _LABELLED_TEXTS:
        if value.keys() == {label_key, text_key}:
            labels = value[label_key]
            texts = value[text_key]
            if not isinstance(labels, list):
                labels, texts = [labels], [texts]
            if isinstance(texts, list) and len(labels) == len(texts):
                pairs = zip(labels, texts, strict=True)
                return "\n".join(f"{label}{separator}{_format_value(text)}" for label, text in pairs)
    raise InputError(
        f"Only text and numbers can be joined into a prompt, not an object with the keys {list(value)!r:.100}. "
        "Select one as <column>.<key>."
    )
