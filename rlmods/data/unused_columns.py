"""Finds columns that look like a part of the prompt, but whose text the model would never see."""

import re
from collections.abc import Callable, Iterator, Mapping

from rlmods.data.columns import (
    PROMPT_LIKE_COLUMNS,
    STANDARD_COLUMNS,
    Columns,
    get_mapped_columns,
    list_sources,
    normalize_name,
    parse_json_text,
)
from rlmods.data.formats import ConvertedRow
from rlmods.data.joining import is_chat, join_values
from rlmods.data.row import Row
from rlmods.utils.errors import InputError

_CHAT_TARGETS = ("prompt", "system", "messages", "text", "chosen", "rejected")
_TEXT_KEYS = ("content", "value", "text")
_MAX_WORD_LENGTH = 8
"""A text up to this length may occur inside another word or number by chance."""


class UnusedColumnFinder:
    """Finds the `PROMPT_LIKE_COLUMNS` of a row that the model would not see.

    A column is used if `columns` maps it, or if its text is in the chat or in another standard column.
    """

    def __init__(self, columns: Columns | None) -> None:
        columns = columns or {}
        mapped_names = get_mapped_columns(columns) | set(columns)
        # A path into an object, such as `context.contexts`, selects the part of it that belongs in the prompt.
        chat_sources = [source for target in _CHAT_TARGETS for source in list_sources(columns.get(target))]
        mapped_names |= {normalize_name(source.partition(".")[0]) for source in chat_sources}
        unmapped_names = [name for name in PROMPT_LIKE_COLUMNS if name not in mapped_names]
        self._candidates = {variant for name in unmapped_names for variant in (name, name.title(), name.upper())}

    def exclude(self, name: str) -> None:
        """Do not report the column `name` again."""
        self._candidates.discard(name)

    def find(self, row: Row, get_chat_text: Callable[[Row], str]) -> list[str]:
        """Return the unused columns of `row`. `get_chat_text` is called only if the prompt lacks one's text."""
        if self._candidates.isdisjoint(row):
            return []
        prompt = row["prompt"] if isinstance(row.get("prompt"), str) else ""
        names = [name for name in row if name in self._candidates and not _is_contained(row[name], prompt)]
        if not names:
            return []
        chat_text = get_chat_text(row)
        normalized_chat_text = _normalize_text(chat_text)
        return [
            name
            for name in names
            if not all(
                _normalize_text(text) in normalized_chat_text and _has_word_boundaries(text, chat_text)
                for text in _list_texts(row[name])
            )
            and not any(row.get(standard_name) == row[name] for standard_name in STANDARD_COLUMNS)
        ]


def build_unused_column_error(name: str, row: Row, columns: Columns | None) -> InputError:
    return InputError(
        f"The column {name!r} looks like a part of the prompt, but the model would not see its text. "
        f"Set {_suggest_mapping(name, row, columns or {})} to include it, or columns.{name}=null to exclude it."
    )


def _suggest_mapping(name: str, row: Row, columns: Columns) -> str:
    """Return the options under which the text of the column `name` is in the chat of `row`."""
    if normalize_name(name) == "system_prompt":
        return f"columns.system={name}"
    source_row = row.get_source_row() if isinstance(row, ConvertedRow) else row
    names = {normalize_name(key): str(key) for key, value in source_row.items() if value is not None}
    path = _find_joinable_path(name, row[name])
    chat_name = names.get("conversations") or names.get("messages") or names.get("conversation")
    targets = {"prompt": names["prompt"]} if "prompt" in names else {}
    if chat_name and row.get("messages") is not None:
        targets["messages"] = chat_name
    if not targets and row.get("prompt") is not None:  # Alpaca's format has derived it.
        sources = [names[key] for key in ("instruction", "input") if key in names]
        completion_name = names.get("output") or names.get("response")
        suffix = f" columns.completion={completion_name}" if completion_name and "completion" in row else ""
        return f"columns.prompt=[{','.join([*sources, path])}]{suffix}"
    if not targets and is_chat(row.get("chosen")):
        targets = {"chosen": "chosen", "rejected": "rejected"}
    if not targets:
        return f"columns.prompt={path}"
    mappings = []
    for target, default_source in targets.items():
        sources = [*list_sources(columns.get(target) or default_source)]
        is_first = target != "prompt" or is_chat(row[name]) or normalize_name(name) == "history"
        mappings.append(f"columns.{target}=[{','.join([path, *sources] if is_first else [*sources, path])}]")
    return " ".join(mappings)


def _find_joinable_path(path: str, value: object) -> str:
    """Return `path`, extended by the key with the most text for as long as `join_values` rejects its value."""
    try:
        join_values([value])
    except InputError:
        if isinstance(value, Mapping):
            key = max(value, key=lambda key: sum(map(len, _list_texts(value[key]))))
            return _find_joinable_path(f"{path}.{key}", value[key])
    return path


def _is_contained(value: object, prompt: str) -> bool:
    return value is None or (isinstance(value, str) and value in prompt and _has_word_boundaries(value, prompt))


def _has_word_boundaries(text: str, chat_text: str) -> bool:
    """Return False for a short word or number that occurs only inside others, as `4` does in `47`."""
    if len(text) > _MAX_WORD_LENGTH or not (text.isascii() and text.isalnum()):
        return True
    return re.search(rf"(?<![a-z\d]){text}(?![a-z\d])", chat_text, re.IGNORECASE) is not None


def _list_texts(value: object) -> Iterator[str]:
    """Yield the strings and numbers in a cell. Of a message or a labelled choice, only the content counts."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = parse_json_text(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        yield str(value).removesuffix(".0")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _list_texts(item)
    elif isinstance(value, Mapping):
        yield from _list_texts([value[key] for key in _TEXT_KEYS if key in value] or list(value.values()))


def _normalize_text(text: str) -> str:
    return "".join(text.split()).casefold()
