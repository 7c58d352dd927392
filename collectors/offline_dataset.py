"""An offline dataset, validated against its format."""

import warnings
from array import array
from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain, islice
from os import PathLike

import numpy as np

from rlmods.chat.history import History
from rlmods.data.checksum import compute_checksum, verify_checksum
from rlmods.data.columns import Columns
from rlmods.data.labels import has_false_label
from rlmods.data.loading import materialize_rows, stream_rows
from rlmods.data.offline_formats import (
    DATASET_FORMATS,
    OfflineSample,
    convert_trlx_data,
    infer_format,
    is_pair,
    parse_samples,
)
from rlmods.data.row import Row, get_system_prompt
from rlmods.data.sources import DataSource, describe_source
from rlmods.data.unknown_tokens import UNKNOWN_TOKEN_POLICIES
from rlmods.data.unused_columns import UnusedColumnFinder, build_unused_column_error
from rlmods.utils.errors import InputError, check_choice, error_context

_VALIDATED_STREAM_ROWS = 1000
_CONFLICTING_COLUMNS = {"completion": ("messages", "text"), "text": ("messages", "completion", "prompt")}


class Examples:
    """An offline dataset whose rows are validated against a format. It does not depend on a model or a tokenizer.

    Args:
        data: A source as for `load_rows`. An iterable with no length, such as a `datasets.IterableDataset`, is
            streamed.
        form: "supervised", "preference", "unpaired", "rewarded" or "stepwise". By default it is inferred from the first
            row.
        columns: A mapping from standard column names to those of `data`.
        system_prompt: The system message for chats that have none.
        streaming: Whether to read a file or a hub dataset lazily too.
        unknown_tokens: What a collector does with a row whose text its tokenizer lacks: "error", "drop" or "keep".
        chat_template_kwargs: Variables for the chat template. A row's column of that name overrides them.

    Attributes:
        rows: The rows that the constructor validated: all of them, or the first 1,000 of a stream.

    Example:
        >>> from rlmods.collectors import Examples
        >>> rows = [{"question": "What is 2 + 2?", "chosen": "4", "rejected": "5"}]
        >>> examples = Examples(rows, columns={"prompt": "question"})
        >>> examples.form, examples.rows[0]["prompt"]
        ('preference', 'What is 2 + 2?')
    """

    def __init__(
        self,
        data: DataSource,
        form: str | None = None,
        *,
        columns: Columns | None = None,
        system_prompt: str | None = None,
        streaming: bool = False,
        unknown_tokens: str = "error",
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        check_choice("unknown_tokens", unknown_tokens, UNKNOWN_TOKEN_POLICIES)
        self.unknown_tokens = unknown_tokens
        self.system_prompt = system_prompt
        self.chat_template_kwargs = chat_template_kwargs
        self._columns = columns
        self._unused_column_finder = UnusedColumnFinder(columns)
        self._ignored_columns = _find_conflicting_columns(set(columns or {}))
        self._data = convert_trlx_data(data) if form in (None, "rewarded") else data
        self.source = describe_source(data)
        self.is_stream = streaming or not isinstance(data, str | PathLike | Sized)
        self._unread_rows = stream_rows(self._data, columns) if self.is_stream else None
        self.rows = (
            list(islice(self._unread_rows, _VALIDATED_STREAM_ROWS))
            if self._unread_rows
            else materialize_rows(self._data, columns)
        )
        self.form = form or infer_format(self.rows[0])
        check_choice("form", self.form, DATASET_FORMATS)
        self._has_pairs = self.form == "preference" or (self.form == "unpaired" and any(map(is_pair, self.rows)))
        self._requires_prompt = self._has_pairs and any(row.get("prompt") is not None for row in self.rows)
        self._rewards = array("d")
        self._validate_rows()
        self.checksum = compute_checksum(self.rows)

    def __iter__(self) -> Iterator[Row]:
        if not self.is_stream:
            return iter(self.rows)
        if unread_rows := self._unread_rows:
            self._unread_rows = None
            return chain(self.rows, unread_rows)
        if isinstance(self._data, Iterator):
            raise InputError("An iterator can be read only once. For more epochs, pass a datasets.IterableDataset.")
        return stream_rows(self._data, self._columns)

    @property
    def rows_description(self) -> str:
        """A phrase for `rows` in messages, such as "the first 1,000 rows"."""
        return f"the {'first ' * self.is_stream}{len(self.rows):,} rows"

    def parse_row(self, row_index: int, row: Row) -> list[OfflineSample]:
        """Return the samples of `row`: two for a preference pair, and otherwise one. `row_index` is for errors."""
        loaded_row = row
        if self._ignored_columns:
            row = {name: value for name, value in row.items() if name not in self._ignored_columns}
        if self._requires_prompt:  # Otherwise a pair without its prompt would be parsed as two complete texts.
            row = {"prompt": None} | row
        try:
            system_prompt = get_system_prompt(row, self.system_prompt)
            samples = [
                _apply_defaults(sample, system_prompt, self.chat_template_kwargs)
                for sample in parse_samples(row, self.form)
            ]
            content = samples[0].content
            if isinstance(content, History) or len(samples) == 2:
                unused_columns = self._unused_column_finder.find(row, lambda _: _get_text(content))
                if unused_columns:
                    raise build_unused_column_error(unused_columns[0], loaded_row, self._columns)
        except InputError:
            with self.row_error_context(row_index):  # Entered only on an error, since it costs as much as the checks.
                raise
        return samples

    def verify_checksum(self, saved_checksum: int) -> None:
        """Raise `InputError` unless a checkpoint with `saved_checksum` was saved with this data."""
        stream_row_count = _VALIDATED_STREAM_ROWS if self.is_stream else None
        verify_checksum(saved_checksum, self.checksum, self.source, self._columns, stream_row_count)

    def compute_reward_scale(self) -> tuple[float, float]:
        """Return the mean and the standard deviation of the rewards, or `(0, 1)` unless `form` is "rewarded"."""
        if self.form != "rewarded":
            return 0.0, 1.0
        if min(self._rewards) == max(self._rewards):
            advice = " Shuffle the stream." if self.is_stream else ""
            raise InputError(
                f"{self.source}: All of {self.rows_description} have the same reward, {self._rewards[0]:g}, "
                f"so there is no training signal.{advice}"
            )
        rewards = np.array(self._rewards)
        return float(rewards.mean()), float(rewards.std(ddof=1))

    def row_error_context(self, row_index: int) -> AbstractContextManager[None]:
        """Return a context manager that prefixes an `InputError` with the source and the row number."""
        return error_context(f"{self.source}, row {row_index + 1}")

    def _validate_rows(self) -> None:
        """Parse `rows` and record their rewards. Reject the options for chats if there is no chat."""
        has_chats = False
        undesirable_count = 0
        for row_index, row in enumerate(self.rows):
            undesirable_count += self.form == "supervised" and has_false_label(row)
            for sample in self.parse_row(row_index, row):
                has_chats |= isinstance(sample.content, History)
                if self.form in ("rewarded", "unpaired"):
                    self._rewards.append(sample.reward or 0.0)
        if self.form == "unpaired":
            self._check_labels()
        if undesirable_count:
            warnings.warn(
                f"{self.source}: The label is false in {undesirable_count} of {self.rows_description}, but supervised "
                "training ignores labels and imitates these rows too. Remove them, or use the recipe kto.",
                stacklevel=3,
            )
        chat_options = {"system_prompt": self.system_prompt, "chat_template_kwargs": self.chat_template_kwargs}
        for name, value in chat_options.items():
            if value and not has_chats:
                raise InputError(
                    f"{name} would have no effect, since {self.rows_description} are plain texts, not chats."
                )

    def _check_labels(self) -> None:
        labels = set(self._rewards)
        if labels >= {-1, 0} and not self._has_pairs:
            raise InputError(
                f"{self.source}: The labels include both -1 and 0, so 0 may mean neutral or undesirable. "
                "Remove the neutral rows, or use one value for all undesirable rows."
            )
        if len(labels) == 1:
            label = "desirable" if labels == {1} else "undesirable"
            warnings.warn(f"{self.source}: All of {self.rows_description} are labeled {label}.", stacklevel=4)


def _find_conflicting_columns(mapped_names: set[str]) -> set[str]:
    """Return the columns to ignore, because a column that the user mapped explicitly provides the same text."""
    return {column for name in mapped_names for column in _CONFLICTING_COLUMNS.get(name, ())} - mapped_names


def _apply_defaults(
    sample: OfflineSample, system_prompt: str | None, template_kwargs: Mapping[str, object] | None
) -> OfflineSample:
    chat = sample.content
    if not isinstance(chat, History):
        return sample
    updated_chat = chat.with_system_prompt(system_prompt).with_default_template_kwargs(template_kwargs)
    if updated_chat is chat:
        return sample
    return replace(sample, content=updated_chat, target_start=sample.target_start + len(updated_chat) - len(chat))


def _get_text(content: History | str) -> str:
    return content if isinstance(content, str) else content.transcript
