"""Readers of single data files. Every local source goes through `read_file`."""

import ast
import bz2
import csv
import gzip
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TextIO

from rlmods.data.arrow import read_parquet
from rlmods.data.row import Row
from rlmods.utils.data_paths import strip_compression_suffix
from rlmods.utils.errors import InputError

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 100
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:.*\]\s*""", re.DOTALL)
_MESSAGE = re.compile(r"""\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt|function_call)["'].*\}\s*""", re.DOTALL)
_DECODER = json.JSONDecoder()


def read_file(path: Path) -> Iterator[object]:
    """Yield the records of a file whose name satisfies `has_data_suffix`."""
    try:
        yield from _READERS[strip_compression_suffix(path).suffix.lower()](path)
    except UnicodeDecodeError as error:
        raise InputError(f"The file is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"The file cannot be read: {error}") from error


@contextmanager
def _open_zstd(path: Path, mode: Literal["rt"], encoding: str, newline: str | None) -> Iterator[TextIO]:
    from compression import zstd  # Python can be built without this module.

    try:
        with zstd.open(path, mode, encoding=encoding, newline=newline) as file:
            yield file
    except zstd.ZstdError as error:
        raise OSError(error) from error


_OPENERS: dict[str, Callable[..., AbstractContextManager[TextIO]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def _open_text(path: Path, newline: str | None = None) -> AbstractContextManager[TextIO]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", newline=newline)


def _read_lines(file: TextIO) -> Iterator[str]:
    for line_number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"Line {line_number} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
        yield line


def _read_jsonl(path: Path) -> Iterator[object]:
    with _open_text(path) as file:
        for line_number, line in enumerate(_read_lines(file), 1):
            if line := line.rstrip():
                yield _parse_json(line, line_number)


def _read_json(path: Path) -> Iterable[object]:
    with _open_text(path) as file:
        start = file.read(4096)
        if not start.lstrip().startswith("["):
            return _read_jsonl(path)  # `datasets` saves JSON Lines with this suffix.
        records = _parse_json(start + file.read(), first_line_number=1)
        assert isinstance(records, list)
        return records


def _parse_json(text: str, first_line_number: int) -> object:
    """Parse `text`, which starts at `first_line_number` of its file."""
    try:
        # This equals `json.loads`, whose wrappers take longer than parsing a short line does.
        parsed, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
        if text[end:].strip():
            raise json.JSONDecodeError("Extra data", text, end)
        may_be_nested = "[" in text or text.rfind("{") > 0
        if may_be_nested and text.count("[") + text.count("{") > MAX_NESTING:
            _check_nesting(parsed)
        return parsed
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {first_line_number + error.lineno - 1}, column {error.colno} is not valid JSON: {error.msg}. "
            "Write one object per line, or one list of objects in a .json file."
        ) from error
    except RecursionError as error:
        raise InputError(
            f"The JSON from line {first_line_number} is nested too deeply: over {MAX_NESTING} levels."
        ) from error


def _check_nesting(value: object, remaining_depth: int = MAX_NESTING) -> None:
    """Raise `RecursionError` if `value` is nested too deeply. Copying or saving it would fail during the run."""
    if isinstance(value, dict | list):
        if not remaining_depth:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, remaining_depth - 1)


def _read_table(path: Path, delimiters: str) -> Iterator[Row]:
    """Yield the rows of a CSV or TSV file. `delimiters` are the candidates, in order of preference.

    Cells are not converted to numbers, so that `007` and `NA` are preserved.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with _open_text(path, newline="") as file:
        header_line = next((line for line in _read_lines(file) if line.strip()), "")
        file.seek(0)
        delimiter = max(delimiters, key=header_line.count)
        # A space that starts a cell is a part of it, unless the header has such spaces too.
        skips_spaces = f"{delimiter} " in header_line
        reader = csv.reader(_read_lines(file), delimiter=delimiter, skipinitialspace=skips_spaces, strict=True)
        records = (cells for cells in reader if any(map(str.strip, cells)))
        try:
            header = [name.strip() for name in next(records, [])]
            if header == ["sep=", ""]:  # Excel's declaration of the delimiter.
                header = [name.strip() for name in next(records, [])]
            # A spreadsheet pads a title with empty cells. A pandas index has no name either, but comes first.
            is_title = bool(header) and bool(header[0]) and not any(header[1:])
            if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                raise InputError(f"The header names the column {repeated[0]!r} twice.")
            for cells in records:
                line_number = reader.line_num
                if delimiter == "\t":
                    _check_unambiguous_quotes(cells, len(header), line_number)
                if len(cells) != len(header):
                    raise InputError(
                        f"Line {line_number} has {len(cells)} cells, but the header {header!r:.200} has "
                        f"{len(header)}. The header must come first, and text with a {delimiter!r} needs quotes."
                    )
                if is_title and any(map(str.strip, cells[1:])):
                    raise InputError(
                        f"Line {line_number} has several cells, but the header names only {header[0]!r:.100}. "
                        "Remove any title above the header, and name every column."
                    )
                yield {name: _parse_cell(cell, line_number) for name, cell in zip(header, cells, strict=True) if name}
        except csv.Error as error:
            raise InputError(f"Line {reader.line_num} is not valid CSV: {error}. Check its quotes.") from error


def _check_unambiguous_quotes(cells: list[str], column_count: int, last_line_number: int) -> None:
    """Raise `InputError` if the lines of a multi-line TSV record are also valid as separate rows.

    Many TSV writers do not quote, so a `"` may be literal text.
    """
    record = "\t".join(cells)
    if "\n" not in record:
        return
    lines = record.split("\n")
    # Blank lines are skipped, but the first and the last line hold a quote even if they have no other text.
    nonblank_lines = [lines[0], *(line for line in lines[1:-1] if line.rstrip("\r")), lines[-1]]
    if all(line.count("\t") == column_count - 1 for line in nonblank_lines):
        raise InputError(
            f"Lines {last_line_number - len(lines) + 1} to {last_line_number} are ambiguous: they are one row if the "
            'quote (") that starts a cell encloses line breaks, and separate rows if it is text. If it is text, write '
            'the cell in quotes with its own quotes doubled ("""a"). Otherwise save the data as CSV or JSONL.'
        )


def _parse_cell(text: str, line_number: int) -> object:
    """Parse a cell that holds messages, as JSON or as the Python repr that pandas writes. Return others as text."""
    if not text.startswith(("[", "{")) or not (_MESSAGES.fullmatch(text) or _MESSAGE.fullmatch(text)):
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    raise InputError(f"Line {line_number} has a cell that starts like a list of messages, but is not valid JSON.")


_READERS: dict[str, Callable[[Path], Iterable[object]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": partial(_read_table, delimiters=",;\t"),
    ".tsv": partial(_read_table, delimiters="\t,;"),
    ".parquet": read_parquet,
}
