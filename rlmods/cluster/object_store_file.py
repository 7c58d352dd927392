"""A weight file in Ray's object store."""

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError

from rlmods.weight_sync.remote_files import RemoteFileLost


class ObjectStoreFile:
    """A `RemoteFile` in the object store of the node that created it. Ray copies it directly to each node that fetches.

    Args:
        content: The file's content. The calling process owns the object, which is lost if that process dies.
        timeout: The seconds after which `fetch_content` fails.
    """

    def __init__(self, content: bytes, timeout: float) -> None:
        self._reference = ray.put(content)
        self._timeout = timeout

    def fetch_content(self) -> bytes:
        try:
            return ray.get(self._reference, timeout=self._timeout)
        except (ObjectLostError, GetTimeoutError) as error:
            raise RemoteFileLost(f"Cannot fetch weights from the learner's worker: {type(error).__name__}.") from None
