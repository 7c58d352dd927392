"""Validation of the prompts in data rows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from rlmods.chat.history import History
from rlmods.data.columns import Columns
from rlmods.data.loading import check_rows
from rlmods.data.row import Row, get_chat_template_kwargs, get_system_prompt, get_tools
from rlmods.data.unknown_tokens import get_unknown_text_finder, warn_unknown_tokens
from rlmods.data.unused_columns import UnusedColumnFinder
from rlmods.utils.errors import InputError, error_context

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FULL_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chosen", "rejected")
"""The columns that usually hold the reference completion as well as the prompt."""


def row_error_context(source_name: str, row_index: int) -> AbstractContextManager[None]:
    """Prefix the message of an `InputError` with the data source and the 1-based row number."""
    return error_context(f"{source_name}, row {row_index + 1}")


def validate_prompt_rows(
    rows: Iterable[Row], source_name: str, columns: Columns | None, build_history: Callable[[Row], History]
) -> dict[str, int]:
    """Raise `InputError` for the first row with an invalid prompt.

    Returns:
        The prompt-like columns whose text is not in the prompt, each with the index of the first such row.
    """

    def get_prompt_text(row: Row) -> str:
        return build_history(row).transcript

    finder = UnusedColumnFinder(columns)
    is_full_chat = (columns or {}).get("prompt") in _FULL_CHAT_COLUMNS
    unused_columns = {}
    for row_index, row in enumerate(rows):
        try:
            _check_prompt(row, is_full_chat)
            for name in finder.find(row, get_prompt_text):
                unused_columns[name] = row_index
                finder.exclude(name)
        except InputError:
            with row_error_context(source_name, row_index):  # Entering it for every row would be slower.
                raise
    return unused_columns


def check_prompt_tokens(
    rows: Sequence[Row],
    source_name: str,
    list_contents: Callable[[Row], list[History | str]],
    tokenizer: PreTrainedTokenizerBase,
    policy: str,
) -> None:
    """Raise `InputError` or warn, according to `policy`, if `tokenizer` cannot encode the contents of a row."""
    finder = get_unknown_text_finder(tokenizer)
    if not finder.is_lossy:
        return
    unknown_count = 0

    def check_row(row: Row) -> None:
        nonlocal unknown_count
        unknown_count += finder.check(list_contents(row), policy)

    check_rows(rows, source_name, check_row)
    if unknown_count == len(rows) and policy == "drop":
        raise InputError(f"{source_name}: Every prompt has text that the tokenizer lacks.")
    if unknown_count:
        warn_unknown_tokens(f"{source_name}: {unknown_count} of {len(rows)} prompts", policy)


def _check_prompt(row: Row, is_full_chat: bool) -> None:
    if "prompt" not in row:
        raise InputError(f"The row has no 'prompt' column, only {list(row)}. Map a column with columns.prompt=<name>.")
    prompt = row["prompt"]
    if not isinstance(prompt, str):
        _check_message_prompt(prompt, is_full_chat)
    elif not prompt.strip() and len(row) > 1:
        raise InputError("The prompt is empty.")
    # Each of these getters raises if its column is malformed.
    if "tools" in row:
        get_tools(row)
    if "chat_template_kwargs" in row:
        get_chat_template_kwargs(row)
    if "system" in row:
        get_system_prompt(row, None)


def _check_message_prompt(prompt: object, is_full_chat: bool) -> None:
    """Require a list of messages. A final assistant message is valid only if it can be a prefill."""
    if not isinstance(prompt, list | tuple | History) or not prompt:
        raise InputError(f"The prompt must be text or a list of messages, not {prompt!r:.100}.")
    last_message = History(prompt)[-1]
    if last_message["role"] == "assistant" and (is_full_chat or len(prompt) == 1 or last_message.get("tool_calls")):
        raise InputError(
            "The prompt ends with a complete assistant message, so there is nothing to reply to. For a prefill, "
            "which the model continues, the column must be named 'prompt' and have a user message first."
        )
