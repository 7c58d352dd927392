"""Derives the standard columns of published dataset formats: Alpaca, LLaMA-Factory, ShareGPT, OpenAI and verl."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlmods.chat.messages import convert_message
from rlmods.data.columns import (
    MISSING,
    Columns,
    get_mapped_columns,
    get_nested_value,
    list_sources,
    normalize_name,
    parse_json_text,
)
from rlmods.data.joining import is_chat, join_texts
from rlmods.data.row import Row
from rlmods.utils.errors import InputError


class ConvertedRow(dict[str, Any]):
    """A row with derived columns. Checksums cover the row without them, so no new format invalidates a checkpoint."""

    __slots__ = ("_added_names", "_replaced_values")

    def __init__(self, row: Row, derived_values: Row) -> None:
        super().__init__(row, **derived_values)
        source_row = row.get_source_row() if isinstance(row, ConvertedRow) else row
        self._added_names = tuple(self.keys() - source_row.keys())
        self._replaced_values = {name: value for name, value in source_row.items() if self[name] is not value}

    def get_source_row(self) -> Row:
        """Return the row as it was before the conversion."""
        return {name: value for name, value in self.items() if name not in self._added_names} | self._replaced_values


class FormatConverter:
    """Derives standard columns from those of a published format. Each `_convert_*` returns the derived columns.

    Args:
        original_names: The data's column names, by normalized name.
        columns: The user's column mapping, which takes precedence.
    """

    def __init__(self, original_names: Mapping[str, Sequence[str]], columns: Columns) -> None:
        mapped_names = get_mapped_columns(columns)
        self._original_names = {name: names for name, names in original_names.items() if name not in mapped_names}
        names = original_names.keys() | {target for target, source in columns.items() if source is not None}
        self._is_instruction_mapped = [*map(normalize_name, list_sources(columns.get("prompt")))] == ["instruction"]
        self._is_dolly = "response" in names
        is_alpaca = self._is_instruction_mapped or "instruction" in self._original_names
        self._converters: list[Callable[[Row], Row]] = []
        if is_alpaca:
            self._converters.append(self._convert_alpaca)
        if "conversation" in self._original_names:
            self._converters.append(self._convert_conversation)
        if names & {"messages", "conversations", "conversation"}:
            self._converters.append(self._convert_chat)
        if names & {"reward_model", "reward_model.ground_truth"}:
            self._converters.append(_convert_verl)

    def convert(self, row: Row) -> Row:
        for convert in self._converters:
            if derived_values := convert(row):
                row = ConvertedRow(row, derived_values)
        return row

    def _get_value(self, row: Row, name: str) -> object:
        """Return the value of a column that `columns` does not map, or None."""
        for original_name in self._original_names.get(name, ()):
            if original_name in row:
                return row[original_name]
        return None

    def _convert_alpaca(self, row: Row) -> Row:
        """Derive `prompt` from `instruction`, `input` and `history`, and the completion or pair from `output`."""
        if self._is_instruction_mapped:
            instruction = row["prompt"]
        elif row.get("prompt") is None and not row.get("messages") and ("completion" in row or not row.get("text")):
            instruction = self._get_value(row, "instruction")
        else:
            return {}
        if not isinstance(instruction, str):
            return {}
        context = self._get_value(row, "context") if self._is_dolly else None
        prompt = join_texts([instruction, self._get_value(row, "input"), context])
        history = _parse_history(self._get_value(row, "history"))
        derived: Row = {}
        if history or prompt != row.get("prompt"):
            derived["prompt"] = [*history, {"role": "user", "content": prompt}] if history else prompt
        if row.get("completion") is None and row.get("chosen") is None:
            output = self._get_value(row, "output")
            output = self._get_value(row, "response") if output is None else output
            if isinstance(output, list) and len(output) == 2 and all(isinstance(text, str) for text in output):
                derived |= {"chosen": output[0], "rejected": output[1]}
            elif output is not None:
                derived["completion"] = str(output) if isinstance(output, int | float) else output
        return derived

    def _convert_conversation(self, row: Row) -> Row:
        """Derive `messages` from `conversation`, as LMSYS and WildChat name that column."""
        if any(row.get(name) is not None for name in ("prompt", "messages", "text")):
            return {}
        return {"messages": messages} if is_chat(messages := self._get_value(row, "conversation")) else {}

    def _convert_chat(self, row: Row) -> Row:
        """Derive `tools` from OpenAI's `functions`, and `prompt` from `messages` that lack their completion."""
        derived: Row = {}
        functions = self._get_value(row, "functions")
        if not row.get("tools") and isinstance(functions, list) and functions:
            derived["tools"] = [{"type": "function", "function": function} for function in functions]
        if row.get("prompt") is not None:
            return derived
        messages = parse_json_text(row.get("messages"))
        if not isinstance(messages, list) or not messages:
            return derived
        if not isinstance(messages[-1], Mapping):
            return derived
        if _get_role(messages[-1]) != "assistant":
            return derived | {"prompt": messages}
        chosen = row.get("chosen")
        first_chosen = chosen[0] if isinstance(chosen, list) and chosen else chosen
        if not isinstance(first_chosen, str) and _get_role(first_chosen) != "assistant":
            return derived  # There is no pair, or it holds complete chats.
        if _get_content(messages[-1]) != _get_content(first_chosen):
            raise InputError(
                "The conversation of a preference pair ends with an assistant message other than 'chosen', "
                "so it cannot be the prompt. Remove that message, or set columns.prompt=<column>."
            )
        return derived | {"prompt": messages[:-1]}


def _convert_verl(row: Row) -> Row:
    """Derive `answer` from verl's `reward_model.ground_truth`."""
    if row.get("answer") is not None:
        return {}
    # The flat name is what a CSV export of the nested column has.
    answer = row.get("reward_model.ground_truth", get_nested_value(row, ["reward_model", "ground_truth"]))
    return {} if answer is MISSING else {"answer": answer}


def _parse_history(value: object) -> list[dict[str, str]]:
    """Convert LLaMA-Factory's `history`, a list of [instruction, response] pairs, to messages."""
    if not (turns := parse_json_text(value)):
        return []
    if not isinstance(turns, list) or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise InputError(
            f"The column 'history' must be a list of [instruction, response] pairs, not {value!r:.100}. "
            "If it is not a part of the prompt, set columns.history=null."
        )
    return [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _get_role(message: object) -> str | None:
    return convert_message(message).get("role") if isinstance(message, Mapping) else None


def _get_content(message: object) -> object:
    return convert_message(message).get("content") if isinstance(message, Mapping) else message
