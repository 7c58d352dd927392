"""Writes metrics.jsonl, which has one JSON object for each step."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from rlmods.runs.run_directory import MetricsRecord
from rlmods.utils.atomic_files import write_atomically
from rlmods.utils.errors import InputError


class MetricsWriter:
    """Appends and replaces the records in the metrics.jsonl of `run_dir`."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "metrics.jsonl"
        self._last_line_offset = 0

    def append_record(self, record: MetricsRecord) -> None:
        with self._path.open("ab") as file:
            self._last_line_offset = file.tell()
            file.write(serialize_record(record).encode())

    def replace_last_record(self, record: MetricsRecord) -> None:
        """Overwrite the line that `append_record` wrote last. The write is in place, and not atomic."""
        with self._path.open("r+b") as file:
            file.seek(self._last_line_offset)
            file.write(serialize_record(record).encode())
            file.truncate()

    def replace_all_records(self, records: Iterable[MetricsRecord]) -> None:
        """Replace the file atomically."""
        write_atomically(self._path, "".join(map(serialize_record, records)))

    def flush_to_disk(self) -> None:
        with self._path.open("a") as file:
            os.fsync(file.fileno())


def build_record(step: int, metrics: Mapping[str, object]) -> MetricsRecord:
    """Return the record of `step`. Tensors and arrays become builtins, and scalars that are not finite become None."""
    record: MetricsRecord = {"step": step}
    for name, value in metrics.items():
        if name != "step":
            value = convert_to_builtin(value)
            record[name] = None if isinstance(value, float) and not math.isfinite(value) else value
    return record


def serialize_record(record: MetricsRecord) -> str:
    """Return `record` as a line of JSON. Raise `InputError` if a value is not serializable."""
    try:
        return json.dumps(record) + "\n"
    except (TypeError, ValueError) as error:
        raise InputError(f"The metrics of step {record['step']} cannot be written as JSON: {error}.") from error


def convert_to_builtin(value: object) -> object:
    """Convert a tensor, an array or a NumPy scalar to a Python number or list. Return other values unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value
