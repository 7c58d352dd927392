"""The checksum by which a checkpoint identifies its data."""

import json
import zlib
from collections.abc import Iterable
from itertools import islice

from rlmods.chat.history import History
from rlmods.chat.images import Image
from rlmods.data.columns import Columns
from rlmods.data.disk_backed_list import ROWS_IN_MEMORY
from rlmods.data.formats import ConvertedRow
from rlmods.data.loading import convert_records
from rlmods.data.row import Row
from rlmods.data.sources import DatasetSpec, load_with_datasets
from rlmods.utils.errors import InputError


def compute_checksum(rows: Iterable[Row]) -> int:
    """Return the CRC-32 of the JSON text of `rows`, without the columns that a format conversion derived."""
    encode = json.JSONEncoder(default=_get_identity, skipkeys=True).encode
    checksum = 0
    for row in rows:
        source_row = row.get_source_row() if isinstance(row, ConvertedRow) else row
        checksum = zlib.crc32(encode(source_row).encode(), checksum)
    return checksum


def verify_checksum(
    saved: int, current: int, source_name: str, columns: Columns | None, stream_row_count: int | None = None
) -> None:
    """Raise `InputError` unless the checksum `saved` in a checkpoint matches the `current` one of the data.

    The checksum of a stream covers its first `stream_row_count` rows.
    """
    if saved != current and saved != _compute_legacy_checksum(source_name, columns, stream_row_count):
        raise InputError(f"{source_name} is not the data that this run was saved with.")


def _compute_legacy_checksum(source_name: str, columns: Columns | None, stream_row_count: int | None) -> int | None:
    """Return the checksum that version 0.1.0 computed for a directory, or None for another source.

    That version read directories with `datasets`, which infers cell types and fills in missing columns.
    """
    from datasets.exceptions import DatasetsError

    spec = DatasetSpec.parse(source_name)
    if not spec.is_directory:
        return None
    is_stream = stream_row_count is not None
    try:
        rows = convert_records([load_with_datasets(spec, is_stream)], columns or {}, ROWS_IN_MEMORY)
        return compute_checksum(islice(rows, stream_row_count))
    except OSError, ValueError, DatasetsError:  # That version could not read the directory, so it saved no checksum.
        return None


def _get_identity(value: object) -> object:
    """Return the JSON value for an object. An unknown one gives its type, since its repr may hold an address."""
    if isinstance(value, Image):
        return value.digest
    return value.messages if isinstance(value, History) else type(value).__name__
