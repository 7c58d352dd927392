"""Enforcement of the maximum prompt length."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlmods.chat.history import History
from rlmods.data.loading import check_rows
from rlmods.data.row import Row
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OVERLONG_POLICIES = ("error", "drop", "truncate")
_TEMPLATE_COLUMNS = ("system", "tools", "chat_template_kwargs")
"""The columns that change the text that the chat template renders around a prompt."""


@dataclass(frozen=True)
class PromptLimiter:
    """Applies `policy`, one of `OVERLONG_POLICIES`, to the prompts of more than `limit` tokens. None is no limit."""

    tokenizer: PreTrainedTokenizerBase
    limit: int | None
    policy: str

    def tokenize(self, history: History) -> tuple[list[int], bool]:
        """Return the prompt's tokens, and whether it is overlong. The policy "truncate" edits `history` in place."""
        tokens = history.prompt_tokens(self.tokenizer)
        if self.limit is None or len(tokens) <= self.limit:
            return tokens, False
        if self.policy == "error":
            raise InputError(
                f"The prompt has {len(tokens)} tokens, over the limit of {self.limit} that max_prompt_tokens or the "
                "model's context length sets. Raise the limit, or set overlong=drop or overlong=truncate."
            )
        if self.policy == "truncate":
            tokens = history.truncate(self.tokenizer, self.limit)
        return tokens, True

    def check_rows(self, rows: Sequence[Row], source_name: str, build_history: Callable[[Row], History]) -> None:
        """Raise `InputError` or warn, according to the policy, if any of `rows` has an overlong prompt."""
        if (limit := self.limit) is None:
            return
        estimator = _LengthEstimator(self.tokenizer)
        max_text_bytes = limit - estimator.get_upper_bound(build_history({"prompt": ""}))
        overlong_count = 0

        def check_row(row: Row) -> None:
            nonlocal overlong_count
            is_text_only = isinstance(row["prompt"], str) and row.keys().isdisjoint(_TEMPLATE_COLUMNS)
            if is_text_only and len(row["prompt"].encode()) <= max_text_bytes:
                return
            history = build_history(row)
            if estimator.get_upper_bound(history) > limit:
                _, is_overlong = self.tokenize(history)
                overlong_count += is_overlong

        check_rows(rows, source_name, check_row)
        if overlong_count == len(rows) and self.policy == "drop":
            raise InputError(f"{source_name}: Every prompt is longer than the limit of {limit} tokens.")
        if overlong_count:
            action = "dropped" if self.policy == "drop" else "truncated"
            message = f"{overlong_count} of {len(rows)} prompts exceed {limit} tokens, and will be {action}."
            warnings.warn(message, stacklevel=4)


class _LengthEstimator:
    """Bounds a prompt's length by one token per UTF-8 byte, so that most rows of a dataset need no tokenization."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._template_lengths: dict[tuple[tuple[str, ...], str], int] = {}
        """The number of tokens that the chat template adds, by the messages' roles and the template's variables."""

    def get_upper_bound(self, history: History) -> int:
        has_extra_fields = any(len(message) > 2 for message in history)
        if history.tools or history.has_prefill or has_extra_fields:
            return len(history.prompt_tokens(self._tokenizer))
        roles = tuple(message["role"] for message in history)
        key = roles, str(history.chat_template_kwargs)
        if key not in self._template_lengths:
            placeholder = history.with_messages([{"role": role, "content": "x"} for role in roles])
            self._template_lengths[key] = len(placeholder.prompt_tokens(self._tokenizer))
        return self._template_lengths[key] + sum(len(message["content"].encode()) for message in history)
