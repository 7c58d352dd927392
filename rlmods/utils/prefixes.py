"""Common prefixes of token sequences."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor


def sort_by_prefix(rows: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Sort `rows` so that those with a common prefix are adjacent.

    Returns:
        The row indices in sorted order, and the `get_adjacent_prefix_lengths` of the rows in that order.
    """
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes())
    return order, get_adjacent_prefix_lengths([rows[index] for index in order])


def get_adjacent_prefix_lengths(rows: Sequence[np.ndarray]) -> list[int]:
    """Return the length of each row's common prefix with the previous row. It is 0 for the first row."""
    lengths = [0] if rows else []
    for previous_row, row in pairwise(rows):
        max_length = min(len(previous_row), len(row))
        mismatches = np.flatnonzero(previous_row[:max_length] != row[:max_length])
        lengths.append(int(mismatches[0]) if len(mismatches) else max_length)
    return lengths


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two strings or two lists."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def unpad_rows(tokens: Tensor, mask: Tensor) -> list[np.ndarray]:
    """Return, for each row of `tokens` [B, T], an array of the values where `mask` [B, T] is true."""
    return [row[row_mask] for row, row_mask in zip(tokens.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)]
