"""Detection and reporting of the data rows whose reference answer cannot be graded."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, islice

from rlmods.data.loading import check_rows
from rlmods.data.row import Row
from rlmods.utils.errors import InputError

INVALID_REFERENCE_POLICIES = ("error", "drop")
MAX_QUOTED_CAUSES = 5
MAX_LISTED_RANGES = 500


class InvalidReferenceError(InputError):
    """No completion can be compared with a row's reference answer."""


def find_invalid_references(rows: Iterable[Row], source_name: str, check: Callable[[Row], object]) -> dict[int, str]:
    """Return the message of each `InvalidReferenceError` from `check`, by row index. Other errors propagate."""
    causes: dict[int, str] = {}
    row_index = 0

    def check_and_record(row: Row) -> None:
        nonlocal row_index
        try:
            check(row)
        except InvalidReferenceError as error:
            causes[row_index] = str(error)
        row_index += 1

    check_rows(rows, source_name, check_and_record)
    return causes


def report_invalid_references(causes: Mapping[int, str], row_count: int, source_name: str, policy: str) -> None:
    """Warn about the rows in `causes` if `policy` is "drop" and other rows remain. Otherwise raise `InputError`."""
    if not causes:
        return
    indices = sorted(causes)
    summary = f"{source_name}: The reference answer cannot be graded in {len(causes)} of {row_count} rows"
    if policy == "drop" and len(causes) < row_count:
        warnings.warn(f"{summary}, which invalid_references=drop skips: {_format_rows(indices)}.", stacklevel=4)
        return
    remedy = "Correct them, or set invalid_references=drop to skip them."
    if len(causes) == row_count:
        remedy = "Select the column of final answers with columns.answer=<name>."
    details = "".join(f"\n  row {index + 1}: {causes[index]}" for index in indices[:MAX_QUOTED_CAUSES])
    raise InputError(f"{summary}: {_format_rows(indices)}. {remedy}{details}")


def _format_rows(indices: list[int]) -> str:
    """Return the sorted `indices` as 1-based row numbers and ranges, such as "rows 2, 5-7"."""
    groups = groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    ranges = [[index + 1 for _, index in group] for _, group in islice(groups, MAX_LISTED_RANGES)]
    text = ", ".join(f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0]) for numbers in ranges)
    omitted_count = len(indices) - sum(map(len, ranges))
    return f"{'row' if len(indices) == 1 else 'rows'} {text}" + (f" and {omitted_count} more" if omitted_count else "")
