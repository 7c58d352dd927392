"""Reads rollout files as groups of rows."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlmods.utils.format_versions import READABLE_ROLLOUT_FORMATS

type RolloutRecord = dict[str, Any]
"""One line of a rollout file, which is one row of a batch. Its per-token values may be compressed."""
type Rows = list[RolloutRecord]

_ROW_OVERHEAD_TOKENS = 60
"""The size on the page of a row's values other than its tokens, as a number of tokens."""


def read_groups(path: Path) -> list[Rows]:
    """Return the rows of each group in the file `path`."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    if any(row["_format"] not in READABLE_ROLLOUT_FORMATS for row in rows):
        raise ValueError(f"{path} has an unsupported format.")
    return group_rows(rows, "group_id")


@contextmanager
def skip_if_corrupt(path: Path, notes: list[str]) -> Iterator[None]:
    """If the block cannot interpret the file `path`, end the block and append a warning to `notes`."""
    try:
        yield
    except ValueError, KeyError, TypeError:
        notes.append(f"{path.name} is corrupt or has a newer format, and is skipped.")


def group_rows(rows: Sequence[RolloutRecord], key: str) -> list[Rows]:
    """Group `rows` by their value of `key`. The default value is the row's index."""
    groups: dict[int, Rows] = {}
    for index, row in enumerate(rows):
        groups.setdefault(row.get(key, index), []).append(row)
    return list(groups.values())


def count_page_tokens(rows: Rows) -> int:
    """Return the approximate size of `rows` on the page, as a number of tokens."""
    return sum(len(row.get("tokens", ())) + _ROW_OVERHEAD_TOKENS for row in rows)


def count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)
