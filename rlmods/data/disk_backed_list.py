"""A read-only list that stores most of its rows in a temporary file."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice
from typing import Self, overload

ROWS_IN_MEMORY = 10_000
_ROWS_PER_PAGE = 64


class DiskBackedList[T](Sequence[T]):
    """Keeps the first `ROWS_IN_MEMORY` of `rows` in memory, and pickles the others to a file, in pages.

    The file is unlinked at creation, so no other program can open it by name and alter what is unpickled.
    """

    def __init__(self, rows: Iterable[T]) -> None:
        rows = iter(rows)
        self._memory_rows = list(islice(rows, ROWS_IN_MEMORY))
        self._length = len(self._memory_rows)
        self._page_offsets = [0]
        """The byte offset of each page, followed by the size of the file."""
        for page in batched(rows, _ROWS_PER_PAGE, strict=False):
            if not self._page_count:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            byte_count = self._file.write(pickle.dumps(page))
            self._page_offsets.append(self._page_offsets[-1] + byte_count)
            self._length += len(page)
        if self._page_count:
            self._file.flush()

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        row_indices = range(self._length)  # Indexing a range resolves negative indices and raises IndexError.
        if isinstance(index, slice):
            return [self[row_index] for row_index in row_indices[index]]
        row_index = row_indices[index]
        if row_index < len(self._memory_rows):
            return self._memory_rows[row_index]
        page_index, index_in_page = divmod(row_index - len(self._memory_rows), _ROWS_PER_PAGE)
        return self._read_page(page_index)[index_in_page]

    def __iter__(self) -> Iterator[T]:
        pages = map(self._read_page, range(self._page_count))
        return chain(self._memory_rows, chain.from_iterable(pages))

    def __reduce__(self) -> tuple[type[Self], tuple[list[T]]]:
        return type(self), (list(self),)

    @property
    def _page_count(self) -> int:
        return len(self._page_offsets) - 1

    def _read_page(self, page_index: int) -> Sequence[T]:
        start, end = self._page_offsets[page_index : page_index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))
