"""Decides from their names whether files are the shards of one dataset."""

import re
from collections.abc import Sequence

_SHARD_INDEX = re.compile(
    r"""(?P<keyword>(?<![a-z])(?:part|partition|shard|chunk|batch|rank)[-_.=]?)\d+
    | (?P<separated_keyword>(?<![a-z])(?:part|shard|chunk)[-_.])[a-z]{1,2}(?![a-z\d])
    | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}  # A UUID, as Spark writes.
    | [0-9a-f]{16,}  # A hash, as `push_to_hub` wrote.
    | (?<!\d)\d+(?=[-_]of[-_]\d)
    | (?<!\d)(?<!of[-_])0\d{2,}
    | (?<![^/])[a-z]$""",
    re.VERBOSE,
)
_SHARD_COUNT = re.compile(r"\d[-_]of[-_](\d+)")
_GENERIC_PREFIX = re.compile(r"(?:^|/|(?<![a-z])(?:train|test|validation|valid|val|dev|data|file)[-_. ]?)$")
_TRAILING_NUMBER = re.compile(r"(.*?)(\d*)", re.DOTALL)


def find_unrelated_stems(stems: Sequence[str]) -> list[str]:
    """Return one stem of each group of shards, or nothing if there is only one group.

    A number in the name does not imply a shard: `aime2024` and `aime2025` are different datasets.
    """
    groups = {_SHARD_INDEX.sub(r"\g<keyword>\g<separated_keyword>#", stem.lower()): stem for stem in stems}
    return [] if len(groups) <= 1 or _is_numbered_sequence(stems) else list(groups.values())


def get_declared_shard_count(stem: str) -> int | None:
    """Return the 3 of `train-00000-of-00003`."""
    return int(match[1]) if (match := _SHARD_COUNT.search(stem.lower().rpartition("/")[2])) else None


def _is_numbered_sequence(stems: Sequence[str]) -> bool:
    """Return whether `stems` are one prefix and a counter. `level_1` and `v0` are names, so they do not start one."""
    parts = [match.groups() for stem in stems if (match := _TRAILING_NUMBER.fullmatch(stem.lower()))]
    prefixes, numbers = zip(*parts, strict=True)
    if len(set(prefixes)) > 1 or not all(numbers):
        return False
    indices = sorted(map(int, numbers))
    if indices != list(range(indices[0], indices[0] + len(indices))):
        return False
    if _GENERIC_PREFIX.search(prefixes[0]):
        return indices[0] <= 1
    return not prefixes[0][-1].isalpha() and any(number.startswith("0") and int(number) <= 1 for number in numbers)
