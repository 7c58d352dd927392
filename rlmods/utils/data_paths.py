"""Names of data files. Option parsing uses this module, so it imports only the standard library."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeGuard

FORMAT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_DATA_SUFFIXES = FORMAT_SUFFIXES + tuple(
    suffix + compression for suffix in FORMAT_SUFFIXES if suffix != ".parquet" for compression in COMPRESSION_SUFFIXES
)
_MAX_EXAMINED_ITEMS = 100

type PathName = str | os.PathLike[str]


def has_data_suffix(name: PathName) -> bool:
    return os.fspath(name).lower().endswith(_DATA_SUFFIXES)


def strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def is_glob(name: str) -> bool:
    """Return whether `name` is a glob. A `[` counts only with a data suffix, since `train[:10]` slices a hub split."""
    return "*" in name or "?" in name or ("[" in name and has_data_suffix(name))


def expand_glob(pattern: str) -> list[Path]:
    # Unlike `Path.glob`, `glob.glob` accepts absolute patterns and skips hidden files.
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    return sort_paths(path for path in matches if has_data_suffix(path) and path.is_file())


def sort_paths(paths: Iterable[Path]) -> list[Path]:
    """Sort by name with numbers compared by value, so that `part-2` precedes `part-10`."""

    def get_sort_key(path: Path) -> tuple[list[int | str], Path]:
        return [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", str(path))], path

    return sorted(paths, key=get_sort_key)


def is_path_list(source: object) -> TypeGuard[list[PathName] | tuple[PathName, ...]]:
    """Return whether `source` lists paths, as opposed to rows or prompt strings."""
    if not isinstance(source, list | tuple) or not source:
        return False
    # Only the first items are examined on the file system, since a list may hold millions of prompts.
    first_items = source[:_MAX_EXAMINED_ITEMS]
    return (
        all(map(_is_str_or_path, first_items))
        and (any(map(_is_existing_file_name, first_items)) or all(map(_is_path_name, first_items)))
        and all(map(_is_str_or_path, source))
    )


def _is_str_or_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_existing_file_name(name: PathName) -> bool:
    return not isinstance(name, str) or (has_data_suffix(name) and _expand_home(name).exists())


def _is_path_name(name: str) -> bool:
    if has_data_suffix(name):
        return len(name.split()) == 1 or bool(expand_glob(str(_expand_home(name))))
    name = name.removesuffix("/*")
    directory = _expand_home(name)
    return bool(name.strip("./")) and directory.is_dir() and any(map(has_data_suffix, directory.rglob("*")))


def _expand_home(name: str) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a prompt such as `~5 apples`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
