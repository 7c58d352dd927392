"""Column mapping: the `columns` option, dotted paths, and standard names in any letter case."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from rlmods.chat.messages import RawMessage
from rlmods.data.joining import join_values
from rlmods.data.row import Row
from rlmods.utils.errors import InputError, suggest_closest_name

TRAINING_COLUMNS = ("text", "messages", "completion", "chosen", "rejected", "reward", "completions", "labels")
STANDARD_COLUMNS = ("prompt", "answer", "tools", "system", "chat_template_kwargs", *TRAINING_COLUMNS, "image", "images")
PROMPT_LIKE_COLUMNS = (
    "instruction",
    "input",
    "context",
    "passage",
    "body",
    "question",
    "choices",
    "options",
    "starter_code",
    "history",
    "system_prompt",
)
"""Names under which published datasets hold a part of the prompt."""
MISSING = object()

type Columns = Mapping[str, str | Sequence[str] | None]
"""For each target name: a source column, several to join, or None to exclude a prompt-like column from the prompt."""
type _Candidates = list[tuple[str, list[str]]]
"""The locations that a source name may refer to, as (column, nested keys), in order of precedence."""


def normalize_name(name: object) -> str:
    return str(name).strip().lower()


def list_sources(source: str | Sequence[str] | None) -> Sequence[str]:
    """Return a value of `Columns` as a list of source names."""
    return [source] if isinstance(source, str) else source or []


def get_mapped_columns(columns: Columns | None) -> set[str]:
    """Return the normalized names of the data's columns that `columns` maps or excludes."""
    return {
        normalize_name(name) for target, source in (columns or {}).items() for name in list_sources(source) or [target]
    }


def parse_json_text(value: object) -> object:
    """Parse a string that is valid JSON, which is how a CSV cell holds a list or an object. Return others unchanged."""
    if isinstance(value, str):
        with suppress(json.JSONDecodeError, RecursionError):
            return json.loads(value)
    return value


def get_nested_value(value: object, keys: Iterable[str]) -> object:
    """Follow dict keys and list indices, also into JSON text. Return `MISSING` if one does not exist."""
    for key in keys:
        value = parse_json_text(value)
        if isinstance(value, Mapping) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        else:
            return MISSING
    return value


class ColumnMapper:
    """Adds the target columns of a `Columns` mapping to rows. Pass each row to `observe` before `apply`."""

    def __init__(self, columns: Columns) -> None:
        for target, source in columns.items():
            if source is None and normalize_name(target) not in PROMPT_LIKE_COLUMNS:
                raise InputError(
                    f"columns.{target}=null would have no effect. It applies to {', '.join(PROMPT_LIKE_COLUMNS)}."
                )
            if not isinstance(source, str | list | tuple | None) or (source is not None and not source):
                raise InputError(f"columns.{target} must be a column name or a list of them, not {source!r:.100}.")
        self._columns = {target: list_sources(source) for target, source in columns.items() if source is not None}
        self._names: dict[str, None] = {}
        self.original_names: dict[str, list[str]] = {}
        """The observed column names, by normalized name. Files of one dataset may differ in letter case."""
        self._paths: dict[str, list[_Candidates]] = {}
        """For each target, the candidates of each of its sources."""

    def observe(self, rows: Collection[Row]) -> bool:
        """Record the columns of `rows`, and return whether any is new. Raise if a mapped one has not occurred."""
        is_first = not self._names
        name_count = len(self._names)
        self._names |= dict.fromkeys(chain.from_iterable(rows))
        if not is_first and len(self._names) == name_count:
            return False
        self.original_names = {}
        for name in self._names:
            self.original_names.setdefault(normalize_name(name), []).append(name)
        self._paths = {}
        for target in dict.fromkeys([*STANDARD_COLUMNS, *self._columns]):
            paths = [self._find_paths(source) for source in self._columns.get(target, [target])]
            if target == "messages" and target not in self._columns:
                paths[0] += self._find_paths("conversations")  # ShareGPT's name.
            is_identity = paths in ([[]], [[(target, [])]])  # The column is absent, or already has the target name.
            if target in self._columns or not is_identity:
                self._paths[target] = paths
        if is_first:
            for target, sources in self._columns.items():
                for source, candidates in zip(sources, self._paths[target], strict=True):
                    self._check_source(source, candidates, rows)
        return True

    def apply(self, row: Row) -> None:
        """Write the target columns to `row`, in place. A missing source value gives None."""
        if not self._paths:
            return
        source_row = row.copy()  # Targets may swap names.
        for target, paths in self._paths.items():
            value = _get_source_value(source_row, paths[0]) if len(paths) == 1 else _join_sources(source_row, paths)
            row[target] = None if value is MISSING else value

    def _find_paths(self, source: str) -> _Candidates:
        """Return the locations that the dotted name `source` may refer to.

        A column whose name contains dots takes precedence over a nested value, and the exact letter case over another.
        """
        keys = source.split(".")
        candidates = []
        for length in range(len(keys), 0, -1):
            prefix = ".".join(keys[:length])
            names = self.original_names.get(normalize_name(prefix), [])[::-1]
            candidates += [(name, keys[length:]) for name in sorted(names, key=lambda name: name != prefix)]
        return candidates

    def _check_source(self, source: str, candidates: _Candidates, rows: Collection[Row]) -> None:
        """Raise `InputError` unless one of `rows` has a value for `source`."""
        if any(_get_source_value(row, candidates) is not MISSING for row in rows):
            return
        names = list(self._names)
        for column, _ in candidates:
            nested: Mapping[str, object] = next(
                (row[column] for row in rows if isinstance(row.get(column), Mapping)), {}
            )
            names += [f"{column}.{key}" for key in nested]
        raise InputError(
            f"The data has no column {source!r}, only {names}.{suggest_closest_name(source, map(str, names))}"
        )


def _join_sources(row: Row, paths: list[_Candidates]) -> str | list[RawMessage]:
    return join_values([value for candidates in paths if (value := _get_source_value(row, candidates)) is not MISSING])


def _get_source_value(row: Row, candidates: _Candidates) -> object:
    for column, keys in candidates:
        if column in row:
            return get_nested_value(row[column], keys) if keys else row[column]
    return MISSING
