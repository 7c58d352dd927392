"""Atomic writes of files and directories: a crash leaves either the old contents or the new ones."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replace the file `path` with `text`, encoded as UTF-8."""
    with atomic_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file path, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory. If the block succeeds, flush it to disk and rename it to `path`."""
    temporary_dir = path.with_name(f".{path.name}.partial")
    backup_dir = path.with_name(f".{path.name}.replaced")
    shutil.rmtree(temporary_dir, ignore_errors=True)
    temporary_dir.mkdir(parents=True)
    try:
        yield temporary_dir
        for entry in [*temporary_dir.rglob("*"), temporary_dir]:
            _fsync_path(entry)
        if path.exists():
            shutil.rmtree(backup_dir, ignore_errors=True)
            path.rename(backup_dir)
        temporary_dir.rename(path)
        _fsync_path(path.parent)
        shutil.rmtree(backup_dir, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_dir, ignore_errors=True)


def _fsync_path(path: Path) -> None:
    """Flush the contents of a file, or the entries of a directory, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
