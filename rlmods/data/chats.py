"""Normalizes the chats of a data row: messages get the standard keys and roles, and images move into them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rlmods.chat.images import Image
from rlmods.chat.messages import Message, RawMessage, convert_message, get_image_source
from rlmods.data.columns import parse_json_text
from rlmods.data.row import Row
from rlmods.utils.errors import InputError

_IMAGE_COLUMNS = ("image", "images")
_CHAT_COLUMNS = ("prompt", "messages", "completion", "chosen", "rejected")
_IMAGE_PLACEHOLDER = "<image>"
_CONTAINER_TYPES = frozenset({list, dict})


def normalize_chats(row: Row, directory: Path | None) -> None:
    """Convert the messages of `row` in place, and move the column `image` or `images` into them.

    The images fill the image placeholders of the messages. Without placeholders, they precede the text of the first
    user message. Relative image paths are resolved against `directory`.
    """
    if "image" not in row and "images" not in row and _CONTAINER_TYPES.isdisjoint(map(type, row.values())):
        return
    source_lists = [_list_image_sources(row.pop(name, None)) for name in _IMAGE_COLUMNS]
    images = [Image(source, directory) for source in next(filter(None, source_lists), [])]
    if images and isinstance(row.get("prompt"), str):
        row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    are_images_inserted = False
    for name in _CHAT_COLUMNS:
        if isinstance(row.get(name), dict) and ("role" in row[name] or "from" in row[name]):
            row[name] = [row[name]]
        chat = row.get(name)
        if isinstance(chat, list) and all(isinstance(message, Mapping) for message in chat):
            chat = list(map(convert_message, chat))
            has_user_message = any(message.get("role") == "user" for message in chat)
            row[name] = _insert_images(chat, images if has_user_message else [], directory)
            are_images_inserted |= has_user_message
    if images and not are_images_inserted:
        raise InputError("The row has an image, but no user message in 'prompt' or 'messages' to attach it to.")


def _list_image_sources(cell: object) -> list[object]:
    """Return the arguments for `Image` in a cell that is empty, one source, a list, or a list as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = parse_json_text(cell)
    if isinstance(cell, str):
        cell = cell.strip() or None
    if cell is None:
        return []
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _insert_images(chat: Sequence[RawMessage], images: list[Image], directory: Path | None) -> Sequence[RawMessage]:
    """Return `chat` with an `Image` for each of its image sources, and with `images` in its placeholders."""
    if not images and all(isinstance(message.get("content"), str) and "images" not in message for message in chat):
        return chat
    messages: list[Message] = [{**message, "content": _split_content(message, bool(images))} for message in chat]
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    placeholders = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
            if (source := get_image_source(part)) is None:
                placeholders.append(part)
            else:
                part["image"] = Image(source, directory)
    for message in messages:
        if message.get("images"):
            message["images"] = [Image(source, directory) for source in message["images"]]
    if images and not placeholders:
        user_message = next(message for message in messages if message.get("role") == "user")
        placeholders = [{"type": "image"} for _ in images]
        user_message["content"] = [*placeholders, *(user_message["content"] or [])]
    if len(placeholders) != len(images):
        raise InputError(
            f"The messages have {len(placeholders)} image placeholders, but the row has {len(images)} images."
        )
    for part, image in zip(placeholders, images, strict=True):
        part["image"] = image
    return messages


def _split_content(message: RawMessage, has_images: bool) -> object:
    """Return a copy of the content. If `has_images`, split a user's text into parts at each `<image>`."""
    content = message.get("content")
    if isinstance(content, str) and has_images and message.get("role") == "user":
        first_part, *later_parts = ({"type": "text", "text": text} for text in content.split(_IMAGE_PLACEHOLDER))
        return [first_part, *(part for text_part in later_parts for part in ({"type": "image"}, text_part))]
    if isinstance(content, list):
        return [dict(part) if isinstance(part, Mapping) else part for part in content]
    return content
