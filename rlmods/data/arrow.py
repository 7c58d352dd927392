"""Rows from Arrow data (`datasets`, pandas, Parquet), and the Parquet writer whose files read back exactly."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlmods.data.row import Row
from rlmods.utils.atomic_files import atomic_file
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from pandas import DataFrame

_JSON_COLUMNS = b"rlmods.json_columns"


def save_parquet(rows: Sequence[Row], path: Path) -> None:
    """Write `rows` to `path` atomically, so that `read_parquet` returns the same rows.

    A column that Arrow would alter, such as tool calls whose arguments differ in type, is stored as JSON text.
    """
    import pyarrow as pa
    from pyarrow import parquet

    arrays = {}
    json_columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        texts = [json.dumps(value, default=str) for value in values]
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            array = pa.array(values)
            # Parquet rejects some types that Arrow accepts.
            parquet.write_table(pa.table([array], ["column"]), pa.BufferOutputStream())
            if [json.dumps(_remove_nulls(value), default=str) for value in array.to_pylist()] == texts:
                arrays[name] = array
        if name not in arrays:
            arrays[name] = pa.array(texts)
            json_columns.append(name)
    with atomic_file(path) as temporary_path:
        parquet.write_table(pa.table(arrays, metadata={_JSON_COLUMNS: json.dumps(json_columns)}), temporary_path)


def read_parquet(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file, and parse the columns that `save_parquet` stored as JSON text."""
    from datasets import Dataset
    from pyarrow import ArrowException, Table, parquet

    try:
        with parquet.ParquetFile(path) as file:
            json_columns = json.loads((file.schema_arrow.metadata or {}).get(_JSON_COLUMNS, "[]"))
            for batch in file.iter_batches(4096):
                for row in read_dataset(Dataset(Table.from_batches([batch], file.schema_arrow), fingerprint="unused")):
                    yield row | {name: json.loads(row[name]) for name in json_columns if name in row}
    except ArrowException as error:
        raise InputError(f"The file is not valid Parquet: {error}") from error


def read_dataset(dataset: Dataset | IterableDataset) -> Iterator[Row]:
    """Yield the rows of `dataset`. Images are not decoded, since their files are far smaller than their pixels."""
    import datasets

    for name, feature in (dataset.features or {}).items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            undecoded = datasets.Image(decode=False)
            is_single_image = isinstance(feature, datasets.Image)
            dataset = dataset.cast_column(name, undecoded if is_single_image else datasets.List(undecoded))
    return map(_remove_nested_nulls, dataset)


def read_frame(frame: DataFrame) -> Iterator[Row]:
    """Yield the rows of a pandas frame, with None for each missing value."""
    return map(_remove_nested_nulls, frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _remove_nested_nulls(row: Row) -> Row:
    return {name: _remove_nulls(value) for name, value in row.items()}


def _remove_nulls(value: object) -> object:
    """Remove the null fields that Arrow adds to give all structs the same keys. A template would render them."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value
