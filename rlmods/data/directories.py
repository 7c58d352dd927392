"""Selects the data of one split in a local directory, by the conventions of `datasets`."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rlmods.data.shards import find_unrelated_stems, get_declared_shard_count
from rlmods.utils.data_paths import has_data_suffix, sort_paths, strip_compression_suffix
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset

_SUFFIXES_READ_BY_DATASETS = (".arrow", ".txt")


def is_saved_dataset(directory: Path) -> bool:
    """Return whether `save_to_disk` wrote `directory`."""
    has_dataset = (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()
    return has_dataset or (directory / "dataset_dict.json").is_file()


def load_saved_dataset(directory: Path, split: str) -> Dataset:
    from datasets import load_from_disk

    saved = load_from_disk(str(directory))
    if not isinstance(saved, Mapping):
        return _select_split({str(saved.split or "train"): saved}, split, is_only_split=True)
    return _select_split(saved, split, is_only_split=len(saved) == 1)


def list_split_files(directory: Path, subset: str, split: str) -> list[Path]:
    """Return the split's files, or none if only `datasets` can read the directory, as for images or Arrow files.

    Only `datasets` interprets slices and unions of splits, such as `train[:10]` and `train+test`. The names of the
    files that it will read are still checked.
    """
    is_expression = "[" in split or "+" in split
    for name in re.sub(r"\[.*?\](\(\w+\))?", "", split).split("+"):
        files = _list_files(directory, subset, name.strip(), has_data_suffix)
        if not files and not any(directory.rglob("metadata.*")):
            _list_files(directory, subset, name.strip(), lambda path: path.endswith(_SUFFIXES_READ_BY_DATASETS))
    return [] if is_expression else files


def _list_files(directory: Path, subset: str, split: str, is_data_file: Callable[[str], bool]) -> list[Path]:
    """Return the files of `split` that satisfy `is_data_file`, by the dataset card or else by their names."""
    from datasets import load_dataset_builder
    from datasets.data_files import get_data_patterns

    directory = directory.resolve()
    all_files = _resolve_patterns(directory, ["**"], is_data_file)
    if all(path.stem == "metadata" for path in all_files):
        return []
    if subset not in ("", "default") or _declares_configs(directory):
        declared = load_dataset_builder(str(directory), subset or None).config.data_files
        files = [Path(name) for name in _select_split(declared, split, is_only_split=len(declared) == 1)]
        return files if all(map(has_data_suffix, files)) else []
    patterns = {
        str(name): split_patterns for name, split_patterns in get_data_patterns(glob.escape(str(directory))).items()
    }
    splits = {name: _resolve_patterns(directory, globs, is_data_file) for name, globs in patterns.items()}
    is_only_split = list(splits.values()) == [all_files]
    files = _select_split(splits, split, is_only_split, _format_names(all_files, directory))
    _check_shards(files, directory)
    return files


def _declares_configs(directory: Path) -> bool:
    """Return whether the dataset card in `directory` has a `configs` section."""
    card_path = directory / "README.md"
    return card_path.is_file() and b"\nconfigs:" in card_path.read_bytes()


def _resolve_patterns(directory: Path, patterns: Iterable[str], is_data_file: Callable[[str], bool]) -> list[Path]:
    """Return the data files that match `patterns`, except hidden files and metadata such as `dataset_info.json`."""
    from datasets.data_files import resolve_pattern

    names: set[str] = set()
    for pattern in patterns:
        with suppress(FileNotFoundError):
            names.update(resolve_pattern(pattern, glob.escape(str(directory))))
    return sort_paths(Path(name) for name in names if is_data_file(name))


def _select_split[T](splits: Mapping[str, T], split: str, is_only_split: bool, file_names: str = "") -> T:
    """Without a requested `split`, select the split that holds all of the data, or else `train`."""
    name = split or (next(iter(splits)) if is_only_split else "train")
    if name not in splits:
        raise InputError(
            f"The directory has no split {name!r}, only {list(map(str, splits))}. Select one with <directory>@<split>"
            + (f", or list the files to read among {file_names}." if file_names else ".")
        )
    return splits[name]


def _check_shards(files: list[Path], directory: Path) -> None:
    """Raise unless `files` are distinct shards of one dataset, so that held-out data is never merged in."""
    stems = [strip_compression_suffix(path.relative_to(directory)).with_suffix("").as_posix() for path in files]
    stem_counts = Counter(stems)
    if duplicates := [path for path, stem in zip(files, stems, strict=True) if stem_counts[stem] > 1]:
        raise InputError(
            f"{_format_names(duplicates, directory)} may be the same rows in different formats. Name the files to read."
        )
    if unrelated := find_unrelated_stems(stems):
        paths = dict(zip(stems, files, strict=True))
        raise InputError(
            f"{_format_names([paths[stem] for stem in unrelated], directory)} are not named as shards of one data "
            "set, so they are not merged. Name one file or subdirectory, or merge several with a list or a glob such "
            "as <directory>/*."
        )
    if stems and (shard_count := get_declared_shard_count(stems[0])) not in (None, len(files)):
        raise InputError(
            f"The names {_format_names(files, directory)} declare {shard_count} shards, but there are {len(files)}. "
            "To read these files anyway, name them with a list or a glob."
        )


def _format_names(files: list[Path], directory: Path) -> str:
    names = ", ".join(path.relative_to(directory).as_posix() for path in files[:10])
    return names + (f" and {len(files) - 10:,} more" if len(files) > 10 else "")
