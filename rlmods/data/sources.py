"""Resolves a data source (files, globs, directories, the hub or memory) to partitions of records."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rlmods.data.arrow import read_dataset, read_frame
from rlmods.data.directories import is_saved_dataset, list_split_files, load_saved_dataset
from rlmods.data.readers import read_file
from rlmods.utils.data_paths import (
    COMPRESSION_SUFFIXES,
    FORMAT_SUFFIXES,
    PathName,
    expand_glob,
    has_data_suffix,
    is_glob,
    is_path_list,
)
from rlmods.utils.errors import InputError, error_context

type DataSource = PathName | Iterable[object]
"""A path, a glob, a hub name, a list of paths, a `datasets` dataset, a pandas frame, or an iterable of records."""


@dataclass(frozen=True)
class Partition:
    """The records of one file or one dataset. Relative image paths are resolved against `image_directory`."""

    records: Iterable[object]
    image_directory: Path | None = None
    path: Path | None = None


@dataclass(frozen=True)
class DatasetSpec:
    """The fields of `name[:subset][@split]`, where `name` is a hub name or a directory."""

    name: str
    subset: str = ""
    split: str = ""

    @classmethod
    def parse(cls, text: str) -> DatasetSpec:
        if os.path.isdir(text):  # noqa: PTH112
            return cls(text)
        parent, separator, base_name = text.rpartition("/")
        qualified_name, _, split = base_name.partition("@")
        name, _, subset = qualified_name.partition(":")
        return cls(parent + separator + name, subset, split)

    @property
    def is_directory(self) -> bool:
        return Path(self.name).is_dir()


def describe_source(source: object) -> str:
    """Return the name of `source` for error messages."""
    if is_path_list(source):
        return ", ".join(map(str, source[:3])) + (f" and {len(source) - 3:,} more" if len(source) > 3 else "")
    return str(source) if isinstance(source, str | os.PathLike) else "The data"


def is_stored(source: object) -> bool:
    """Return whether the rows of `source` are on disk or on the hub, and not in memory."""
    return isinstance(source, str | os.PathLike) or hasattr(source, "features") or is_path_list(source)


def resolve_source(source: DataSource, streaming: bool) -> list[Partition]:
    """Return the partitions of `source`. All files are located now, so a missing one raises before any is read."""
    if isinstance(source, str | os.PathLike):
        return _resolve_name(source, streaming)
    if is_path_list(source):
        return _resolve_path_list(source, streaming)
    if isinstance(source, Mapping):
        raise InputError(f"Pass a list of rows or one split, not a mapping with the keys {list(source)}.")
    if hasattr(source, "to_dict") and hasattr(source, "iloc"):
        return [Partition(read_frame(source))]
    return [Partition(read_dataset(source) if hasattr(source, "features") else source)]


def load_with_datasets(spec: DatasetSpec, streaming: bool) -> Partition:
    """Load a hub dataset, or a directory that only `datasets.load_dataset` can read."""
    from datasets import config, load_dataset

    config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It sends the dataset's name to S3, even that of a private Hub.
    dataset = load_dataset(spec.name, spec.subset or None, split=spec.split or "train", streaming=streaming)
    return Partition(read_dataset(dataset), Path(spec.name).parent)


def _resolve_path_list(names: Iterable[PathName], streaming: bool) -> list[Partition]:
    partitions: list[Partition] = []
    paths: set[Path] = set()
    for name in names:
        with error_context(str(name)):
            partitions += _resolve_name(name, streaming, is_in_list=True)
    for path in (partition.path.resolve() for partition in partitions if partition.path):
        if path in paths:
            raise InputError(f"The list includes {path} twice.")
        paths.add(path)
    return partitions


def _resolve_name(name: PathName, streaming: bool, is_in_list: bool = False) -> list[Partition]:
    """Resolve a file, a glob, a directory or a hub name. An item of a list cannot be a hub name."""
    text = os.path.expanduser(name)  # noqa: PTH111
    if (path := Path(text)).is_file():
        if not has_data_suffix(path):
            raise InputError(
                f"The file's name must end in one of {', '.join(FORMAT_SUFFIXES)}. "
                f"That of a text file may be followed by {', '.join(COMPRESSION_SUFFIXES)}."
            )
        return [_open_file(path, is_named_in_errors=is_in_list)]
    spec = DatasetSpec.parse(text)
    if not spec.is_directory:
        if is_glob(text):
            if not (paths := expand_glob(text)):
                raise InputError("No data file matches this pattern.")
            return list(map(_open_file, paths))
        if has_data_suffix(path) or is_in_list:
            raise InputError("There is no such file.")
    try:
        return _resolve_directory(spec, streaming) if spec.is_directory else [load_with_datasets(spec, streaming)]
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"The source is not a data file, and did not load as name[:subset][@split]: {error}"
        ) from error


def _resolve_directory(spec: DatasetSpec, streaming: bool) -> list[Partition]:
    directory = Path(spec.name)
    if is_saved_dataset(directory):
        if spec.subset:
            raise InputError(f"A directory from save_to_disk has no subset {spec.subset!r}. Write a split as @<split>.")
        return [Partition(read_dataset(load_saved_dataset(directory, spec.split)), directory.parent)]
    paths = list_split_files(directory, spec.subset, spec.split)
    return list(map(_open_file, paths)) or [load_with_datasets(spec, streaming)]


def _open_file(path: Path, is_named_in_errors: bool = True) -> Partition:
    """Return a partition that reads `path` lazily. If `is_named_in_errors`, its errors start with the path."""

    def read_named_file() -> Iterator[object]:
        with error_context(str(path)):
            yield from read_file(path)

    return Partition(read_named_file() if is_named_in_errors else read_file(path), path.parent, path)
