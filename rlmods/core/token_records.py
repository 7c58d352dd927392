"""What a sampler reports for a token besides its log-prob, and how a batch row stores it.

A record is a Python object in its row, so it has no padding, stays in host memory, and is shared by copies of a batch.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Self

import numpy as np
from tensordict import TensorDict

CANDIDATES_KEY = "sample_candidates"
"""The int32 ids that top-k and top-p left at each action token."""
TOP_TOKENS_KEY = "sample_top_tokens"
"""The sampler's most probable tokens at each action token, as `TOP_TOKEN_DTYPE`, in descending order."""
EXPERTS_KEY = "sample_experts"
"""One [layers, experts per token] array for each token: the routing of the position that predicts it."""
RECORD_KEYS = (CANDIDATES_KEY, TOP_TOKENS_KEY, EXPERTS_KEY)
TOP_TOKEN_DTYPE = np.dtype([("token", "<i4"), ("log_prob", "<f4")])


@dataclass(frozen=True, eq=False)
class TokenRecord:
    """An immutable ragged array, with any number of entries for each of a sequence of tokens."""

    counts: np.ndarray
    """[tokens], int32: the number of entries of each token."""
    values: np.ndarray
    """[total entries, ...]: the entries of all tokens, in order."""

    @classmethod
    def from_padded(cls, values: np.ndarray, mask: np.ndarray) -> Self:
        """Keep the entries of `values`, [tokens, width], that `mask` selects."""
        return cls(mask.sum(1, dtype=np.int32), values[mask])

    @classmethod
    def decode(cls, encoded: Sequence[str]) -> Self:
        """Invert `encode`."""
        return cls(*(np.load(BytesIO(b64decode(text)), allow_pickle=False) for text in encoded))

    @property
    def token_count(self) -> int:
        return len(self.counts)

    def encode(self) -> list[str]:
        """Return `counts` and `values` in the .npy format, as base64."""
        files = BytesIO(), BytesIO()
        np.save(files[0], self.counts)
        np.save(files[1], self.values)
        return [b64encode(file.getvalue()).decode() for file in files]

    def slice_tokens(self, start: int, end: int) -> TokenRecord:
        """Return a copy of the entries of the tokens from `start` to `end`."""
        counts = self.counts[start:end]
        offset = self.counts[:start].sum()
        return TokenRecord(counts.copy(), self.values[offset : offset + counts.sum()].copy())

    def to_padded(self, positions: np.ndarray, width: int, fill_value: np.ndarray) -> np.ndarray:
        """Return the entries of the tokens at `positions`, [positions, width, ...]. Later tokens have no entries."""
        counts = np.pad(self.counts, (0, 1))
        positions = np.minimum(positions, self.token_count)
        offsets = (counts.cumsum() - counts)[positions]
        mask = np.arange(width) < counts[positions, None]
        padded = np.full((*mask.shape, *self.values.shape[1:]), fill_value, self.values.dtype)
        padded[mask] = self.values[(offsets[:, None] + np.arange(width))[mask]]
        return padded

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TokenRecord):
            return NotImplemented
        return np.array_equal(self.counts, other.counts) and np.array_equal(self.values, other.values)

    def __repr__(self) -> str:
        return f"TokenRecord({self.token_count} tokens, {len(self.values)} entries)"


def join_records(records_by_end: Iterable[tuple[int, TokenRecord]]) -> TokenRecord:
    """Join records that each end at the given length of a row. The tokens that none covers get no entries."""
    counts, values = [], []
    length = 0
    for end, record in records_by_end:
        counts += [np.zeros(end - record.token_count - length, np.int32), record.counts]
        values.append(record.values)
        length = end
    return TokenRecord(np.concatenate(counts), np.concatenate(values))


def get_row_records(row: TensorDict) -> dict[str, TokenRecord]:
    """Return the records of an unbatched row. Each starts at the row's first token."""
    return {key: row[key] for key in RECORD_KEYS if key in row}


def append_records(row: TensorDict, records: Mapping[str, TokenRecord]) -> None:
    """Extend the records of an unbatched row by `records`, which end at its last token."""
    for key, record in records.items():
        previous = [(row[key].token_count, row[key])] if key in row else []
        row.set_non_tensor(key, join_records([*previous, (len(row["tokens"]), record)]))


def pad_records(
    records: Sequence[TokenRecord | None],
    positions_by_row: Sequence[np.ndarray],
    fill_value: np.ndarray,
    min_width: int = 0,
) -> np.ndarray:
    """Return the scalar entries at the given positions of all rows, [total positions, largest entry count]."""
    width = max([min_width, *(int(record.counts.max(initial=0)) for record in records if record)])
    rows = [
        record.to_padded(positions, width, fill_value) if record else np.full((len(positions), width), fill_value)
        for record, positions in zip(records, positions_by_row, strict=True)
    ]
    return np.concatenate(rows)
