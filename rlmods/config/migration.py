"""The rlmods equivalents of the option names of TRL and verl. A test compares docs/migrating.md with them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from rlmods.config.parsing import load_yaml

_LIBRARIES = ("TRL", "verl")
_VERL_ROLE_PREFIX = "actor_rollout_ref."
_VERL_SECTION = re.compile(r"(?:actor_rollout_ref|ray_kwargs|trainer)\.")


@dataclass(frozen=True)
class MigrationEntry:
    """An entry of migration.yaml. Its texts are Markdown, with names and values in backticks.

    Attributes:
        library: "TRL" or "verl".
        names: The library's option names, without the prefix `actor_rollout_ref.`.
        use: What replaces them in rlmods. It is empty if nothing does.
        note: How the meaning or the default differs.
        recipes: If not empty, the entry applies only to these recipes, and precedes the general one.
    """

    library: str
    names: tuple[str, ...]
    use: str = ""
    note: str = ""
    recipes: tuple[str, ...] = ()


@cache
def load_migration_entries() -> list[MigrationEntry]:
    """Read migration.yaml. Only an error message needs it, so a valid run does not."""
    text = files(__package__).joinpath("migration.yaml").read_text(encoding="utf-8")
    entries_by_library = load_yaml(text, "migration.yaml")
    return [
        MigrationEntry(
            library=library,
            names=tuple(entry["names"].split()),
            use=entry.get("use", ""),
            note=entry.get("note", ""),
            recipes=tuple(entry.get("recipes", "").split()),
        )
        for library in _LIBRARIES
        for entry in entries_by_library[library]
    ]


def describe_equivalent(name: str, recipe: object = None) -> str | None:
    """Return the sentences that give the equivalent of the option `name` in `recipe`, or None if it is not known."""
    name = name.lstrip("+")  # Hydra's prefix for a key that the config file lacks.
    if entry := _find_entry(name, recipe):
        advice = f": use {entry.use}." if entry.use else ", and rlmods has no such option."
        return f"{name} is a {entry.library} option{advice} {entry.note}".replace("`", "").rstrip()
    return None


def is_verl_name(name: str) -> bool:
    """Return whether `name` is in a section that only verl's config has."""
    return bool(_VERL_SECTION.match(name.lstrip("+")))


def join_messages(messages: Sequence[str]) -> str:
    """Return the only message, or else a list with one message per line."""
    if len(messages) == 1:
        return messages[0]
    return "\n- ".join(["These options must be changed (see docs/migrating.md):", *messages])


def expand_foreign_sections(name: str, value: object, is_option: bool) -> Iterator[str]:
    """Yield the dotted names in `value` if it is a section of another library's config, or else an unknown `name`.

    Args:
        name: The name under which `value` was passed.
        value: Any value.
        is_option: Whether rlmods has the option `name`. verl has sections named like `data`, which in rlmods can be
            a dict of columns.
    """
    if not isinstance(value, Mapping):
        yield from () if is_option else [name]
        return
    leaves = dict(_list_leaves(name, value))
    if is_option:
        leaves = {key: item for key, item in leaves.items() if isinstance(item, str | int | float)}
    if any(_find_entry(key, None) for key in leaves):
        yield from (key for key, _ in _list_leaves(name, value))
    elif not is_option:
        yield name


def _list_leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _list_leaves(f"{name}.{key}", item)
    else:
        yield name, value


def _find_entry(name: str, recipe: object) -> MigrationEntry | None:
    """Return the first entry for `name`, or for a mapping option that contains it, such as `generation_kwargs`."""
    local_name = name.removeprefix(_VERL_ROLE_PREFIX)
    for entry in load_migration_entries():
        if entry.recipes and recipe not in entry.recipes:
            continue
        if any(local_name == entry_name or local_name.startswith(f"{entry_name}.") for entry_name in entry.names):
            return entry
    return None
