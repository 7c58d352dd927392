"""The interfaces through which a sampler fetches weight files from a learner's worker, bypassing the controller."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import torch


class RemoteFileLost(RuntimeError):
    """The content of a `RemoteFile` is unreachable, usually because the process that holds it has died."""


class RemoteFile(Protocol):
    """A picklable reference to a file's content. The content is freed with the last reference."""

    def fetch_content(self) -> bytes:
        """Copy the content to the calling process, or raise `RemoteFileLost`."""


@runtime_checkable
class RemoteFileSource(Protocol):
    """A learner whose weights are in other processes."""

    def iter_remote_files(self, weight_format: str, dtype: torch.dtype) -> Iterator[tuple[str, RemoteFile]]:
        """Like `iter_weight_files`, but leave each file's content on the worker that exported it."""
