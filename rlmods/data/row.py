"""The type of a data row, and accessors of its standard columns."""

import json
from typing import Any

from rlmods.chat.messages import ToolSchema
from rlmods.utils.errors import InputError

type Row = dict[str, Any]


class UnnamedRow(dict[str, Any]):
    """The row for a record that is only a string or a chat, with no column name. It is stored under `prompt`."""


def get_system_prompt(row: Row, default: str | None) -> str | None:
    """Return the column `system`, or `default` if that is missing or blank."""
    if not isinstance(text := row.get("system") or "", str):
        raise InputError(f"The column 'system' must be the text of a system message, not {text!r:.100}.")
    return text if text.strip() else default


def get_tools(row: Row) -> list[ToolSchema]:
    """Return the tool schemas of the column `tools`, which is a list or its JSON text."""
    tools = _parse_json_column(row, "tools")
    if not tools:
        return []
    if not isinstance(tools, list):
        raise InputError(f"The column 'tools' must be a list of tool schemas, not {tools!r:.100}.")
    return tools


def get_chat_template_kwargs(row: Row) -> dict[str, object]:
    """Return the column `chat_template_kwargs`, which is a dict or its JSON text, without its null values."""
    if (kwargs := _parse_json_column(row, "chat_template_kwargs")) is None:
        return {}
    if not isinstance(kwargs, dict):
        raise InputError(f"The column 'chat_template_kwargs' must map names to values, not {kwargs!r:.100}.")
    return {name: value for name, value in kwargs.items() if value is not None}


def _parse_json_column(row: Row, name: str) -> object:
    if not isinstance(value := row.get(name), str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"The column {name!r} is not valid JSON: {value!r:.100}.") from error
