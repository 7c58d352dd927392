"""The base class of components that own threads, processes or files."""

from typing import Self


class Closeable:
    """A context manager that calls `close` on exit."""

    def close(self) -> None:
        """Release the object's resources. Exiting a `with` block also calls this."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
