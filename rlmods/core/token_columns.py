"""The compact JSON encoding of one row's per-token values in saved rollouts. This module does not import torch."""

from base64 import b64decode, b64encode
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np

_MIN_MEAN_RUN_LENGTH = 8


class CompressedValues(TypedDict, total=False):
    """Either `runs`, or `start` and `float32`."""

    runs: list[tuple[float, int]]
    """Run-length encoding: each value with its repeat count."""
    start: int
    """The number of leading zeros."""
    float32: str
    """The remaining values, as little-endian bytes in base64."""


def encode_token_values(values: np.ndarray) -> list[float] | CompressedValues:
    """Encode a vector losslessly: run-length if it has long runs, else base64 if it is float32, else as a list."""
    if values.ndim != 1 or len(values) < _MIN_MEAN_RUN_LENGTH:
        return values.tolist()
    change_indices = np.flatnonzero(values[1:] != values[:-1])
    if len(change_indices) < len(values) // _MIN_MEAN_RUN_LENGTH:
        boundaries = [0, *(change_indices + 1).tolist(), len(values)]
        return {"runs": [(values.item(start), end - start) for start, end in pairwise(boundaries)]}
    if values.dtype != np.float32:
        return values.tolist()
    start = int((values != 0).argmax())
    return {"start": start, "float32": b64encode(values[start:].astype("<f4").tobytes()).decode()}


def decode_token_values(encoded: list[float] | CompressedValues) -> list[float]:
    """Invert `encode_token_values`. Rollout format 1 has only lists."""
    if isinstance(encoded, list):
        return encoded
    if "runs" in encoded:
        return [value for value, count in encoded["runs"] for _ in range(count)]
    return [0.0] * encoded["start"] + np.frombuffer(b64decode(encoded["float32"]), "<f4").tolist()


def decode_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a saved row with each per-token key as a list."""
    names = [path[0] for path, _, *shape in record["_schema"] if len(path) == 1 and shape]
    return record | {name: decode_token_values(record[name]) for name in names}
