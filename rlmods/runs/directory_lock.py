"""An exclusive lock on the output directory of a run."""

import fcntl
import os
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from rlmods.utils.errors import InputError

_LOCK_NAME = ".lock"
_ACQUIRE_TIMEOUT_SECONDS = 0.2
"""`is_directory_locked` holds the lock for a moment, which must not make a run fail to start."""


def is_directory_locked(directory: Path) -> bool:
    """Return whether a run holds the lock of `directory`. Unlike `FileLock`, this needs no write access."""
    try:
        with (directory / _LOCK_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class DirectoryLock:
    """Locks `directory` against other runs, in this process or another, through the file `.lock` in it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock_path = directory / _LOCK_NAME
        self._file_lock = FileLock(self._lock_path, timeout=_ACQUIRE_TIMEOUT_SECONDS, thread_local=False)
        self._lock_stat: os.stat_result | None = None
        self._created_directory = False

    def acquire(self) -> None:
        """Create and lock the directory, unless this object has locked it. Raise `InputError` if that fails."""
        if self._file_lock.is_locked:
            return
        try:
            self._created_directory = not self._directory.exists()
            self._directory.mkdir(parents=True, exist_ok=True)
            self._file_lock.acquire()
            self._lock_stat = self._lock_path.stat()
        except Timeout as error:
            raise InputError(f"Another run is using {self._directory}.") from error
        except OSError as error:
            raise InputError(f"Cannot write to {self._directory}: {error}") from error

    def is_stale(self) -> bool:
        """Return whether the lock file has been removed or replaced since `acquire`."""
        if self._lock_stat is None:
            return False
        return not (self._lock_path.exists() and os.path.samestat(self._lock_stat, self._lock_path.stat()))

    def release(self) -> None:
        """Unlock the directory. Remove it if `acquire` created it and it contains only the lock file."""
        owns_directory = self._file_lock.is_locked and self._created_directory and self._lock_path.exists()
        if owns_directory and all(path == self._lock_path for path in self._directory.iterdir()):
            shutil.rmtree(self._directory, ignore_errors=True)
        self._file_lock.release(force=True)
        self._lock_stat = None
