"""Loads rows: reads a source, maps its columns and converts its format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain, repeat

from rlmods.chat.history import History
from rlmods.data.chats import normalize_chats
from rlmods.data.columns import ColumnMapper, Columns
from rlmods.data.disk_backed_list import ROWS_IN_MEMORY, DiskBackedList
from rlmods.data.formats import ConvertedRow, FormatConverter
from rlmods.data.row import Row, UnnamedRow
from rlmods.data.sources import DataSource, Partition, describe_source, is_stored, resolve_source
from rlmods.utils.errors import InputError, error_context


def load_rows(source: DataSource, columns: Columns | None = None) -> list[Row]:
    """Load the rows of a data source.

    Args:
        source: A file, a glob, a directory, a list of those, a hub name (`name[:subset][@split]`), a
            `datasets.Dataset`, a pandas frame or a list of rows.
        columns: Maps standard names to the data's: `{"prompt": "question", "answer": "solution.value"}`.

    Example:
        >>> from rlmods import load_rows
        >>> load_rows([{"question": "2 + 2?"}], columns={"prompt": "question"})
        [{'question': '2 + 2?', 'prompt': '2 + 2?'}]
    """
    return list(stream_rows(source, columns, streaming=False))


def materialize_rows(source: DataSource, columns: Columns | None = None) -> Sequence[Row]:
    """Load the same rows as `load_rows`. Of a stored source, only the first `ROWS_IN_MEMORY` stay in memory."""
    return (
        DiskBackedList(stream_rows(source, columns, streaming=False))
        if is_stored(source)
        else load_rows(source, columns)
    )


def stream_rows(source: DataSource, columns: Columns | None = None, streaming: bool = True) -> Iterator[Row]:
    """Yield the same rows as `load_rows`, reading them on demand."""
    # A mapped column may be absent from some rows, so many are read before it counts as missing.
    batch_size = ROWS_IN_MEMORY if columns or not streaming else 1
    with error_context(describe_source(source)):
        yield from convert_records(resolve_source(source, streaming), columns or {}, batch_size)


def convert_records(partitions: Iterable[Partition], columns: Columns, batch_size: int) -> Iterator[Row]:
    """Yield each record as a row with the standard columns. Column names are detected per `batch_size` records."""
    mapper = ColumnMapper(columns)
    row_count = 0
    records = chain.from_iterable(zip(partition.records, repeat(partition.image_directory)) for partition in partitions)
    for batch in batched(records, batch_size, strict=False):
        rows = [_copy_record(record, row_number) for row_number, (record, _) in enumerate(batch, row_count + 1)]
        if mapper.observe(rows):
            converter = FormatConverter(mapper.original_names, columns)
        for row, (_, image_directory) in zip(rows, batch, strict=True):
            row_count += 1
            try:
                mapper.apply(row)
                row = converter.convert(row)
                normalize_chats(row, image_directory)
            except InputError as error:
                raise InputError(f"Row {row_count}: {error}") from error
            yield row
    if not row_count:
        raise InputError("The data has no rows.")


def check_rows(rows: Iterable[Row], source_name: str, check: Callable[[Row], object]) -> None:
    """Call `check` on each row, and add the row's number to its `InputError`."""
    for row_number, row in enumerate(rows, 1):
        try:
            check(row)
        except InputError:
            with error_context(f"{source_name}, row {row_number}"):
                raise


def _copy_record(record: object, row_number: int) -> Row:
    if type(record) is dict:  # Much faster than `isinstance(record, Mapping)`.
        return record.copy()
    if isinstance(record, Mapping):
        return ConvertedRow(record, {}) if isinstance(record, ConvertedRow) else dict(record)
    if isinstance(record, str | list | History):
        return UnnamedRow(prompt=record)
    raise InputError(
        f"Row {row_number} must be an object with columns, a string or a list of messages, not {record!r:.100}."
    )
