"""Lookup of options by dotted name."""

import re
from collections.abc import Mapping
from dataclasses import replace

from rlmods.config.fields import Option, option
from rlmods.config.migration import describe_equivalent, expand_foreign_sections, is_verl_name, join_messages
from rlmods.config.task_names import (
    EVALUATION_SETS,
    TASKS,
    WEIGHT,
    check_task_name,
    is_evaluation_set_prefix,
    split_option_name,
)
from rlmods.utils.errors import InputError, suggest_closest_name

_WEIGHT_OPTION = Option(
    float, option(1.0, "The task's relative number of prompts.", minimum=0, commands=("eval",)).metadata["spec"]
)
_COLLECTION_NAME = re.compile(rf"(?P<collection>{TASKS}|{EVALUATION_SETS})(?P<member>\.[^.]*)?")
"""The name of all tasks or evaluation sets, or of one of them."""
_MAX_LISTED_UNKNOWN_NAMES = 20
_TASK_ONLY_OPTIONS = (EVALUATION_SETS, "env", "env_options")


class OptionTable:
    """A set of options, including the user-defined keys of mapping options such as `columns.<name>`.

    If it has the option `tasks`, it also contains `tasks.<name>.<option>` and `eval_data.<name>.<option>`.

    Args:
        options: The declared options by dotted name.
    """

    def __init__(self, options: Mapping[str, Option]) -> None:
        self.options = options
        self._mapping_names = [name for name, option in options.items() if option.spec.is_mapping]
        self._task_options: dict[str, Option] = {}
        self._set_options: dict[str, Option] = {}
        if TASKS in options:
            self._task_options = {WEIGHT: _WEIGHT_OPTION}
            self._task_options |= {name: option for name, option in options.items() if option.spec.per_task}
            self._set_options = {
                name: Option(option.annotation, replace(option.spec, mutable_on_resume=True))
                for name, option in options.items()
                if option.spec.per_task and "eval" in option.spec.commands and name not in _TASK_ONLY_OPTIONS
            }

    def __contains__(self, name: str) -> bool:
        return self.get_declared_name(name) in self._get_options(name)

    def __getitem__(self, name: str) -> Option:
        return self._get_options(name)[self.get_declared_name(name)]

    def get_declared_name(self, name: str) -> str:
        """Return `name` without the prefix of a task or a set, and without the key of a mapping option."""
        _, local_name = split_option_name(name)
        if match := _COLLECTION_NAME.fullmatch(local_name):
            return match["collection"]
        return next((mapping for mapping in self._mapping_names if local_name.startswith(f"{mapping}.")), local_name)

    def is_removal(self, name: str) -> bool:
        """Return whether None, as the value of `name`, only removes earlier tasks or a set in `flatten`."""
        match = _COLLECTION_NAME.fullmatch(split_option_name(name)[1])
        return bool(match and (match["member"] or match["collection"] == TASKS))

    def flatten(self, options: Mapping[str, object]) -> dict[str, object]:
        """Replace the dicts of sections, mapping options, tasks and sets with entries that have dotted names."""
        flat_options: dict[str, object] = {}
        for name, value in options.items():
            self._add_entries(flat_options, str(name), value)
        return flat_options

    def check_names(self, options: Mapping[str, object]) -> None:
        """Raise `InputError` for an invalid name. If any is an option of TRL or verl, the error lists all of them."""
        flat_options = self.flatten(options)
        equivalents = self.describe_foreign_names(flat_options)
        if equivalents:
            raise InputError(join_messages(equivalents))
        for name in flat_options:
            self.check_name(name)

    def describe_foreign_names(self, options: Mapping[str, object]) -> list[str]:
        """Return a message for each unknown name, or an empty list if none is an option of TRL or verl."""
        names = [key for name, value in options.items() for key in expand_foreign_sections(name, value, name in self)]
        if str(options.get("push_to_hub")).lower() in ("true", "false"):  # It would name a repository.
            names.append("push_to_hub")
        equivalents = {name: describe_equivalent(name, options.get("recipe")) for name in names}
        messages = [text for text in equivalents.values() if text]
        unknown_names = [name for name, text in equivalents.items() if not text]
        if not (messages or any(map(is_verl_name, unknown_names))):
            return []
        for name in unknown_names[:_MAX_LISTED_UNKNOWN_NAMES]:
            hint = " rlmods has no direct equivalent." if is_verl_name(name) else self._suggest_name(name)
            messages.append(f"There is no option {name!r}.{hint}")
        if len(unknown_names) > _MAX_LISTED_UNKNOWN_NAMES:
            messages.append(f"{len(unknown_names) - _MAX_LISTED_UNKNOWN_NAMES} more names have no known equivalent.")
        return messages

    def check_name(self, name: str) -> None:
        """Raise `InputError`, with the closest valid name, unless a single value can be assigned to `name`."""
        prefix, local_name = split_option_name(name)
        for task_name in prefix.split(".")[1::2]:
            check_task_name(task_name)
        if local_name in self._mapping_names:
            raise InputError(f"{name} is a mapping. Set each key as {name}.<name>=<value>, or pass a dict.")
        if name in self:
            return
        if members := self._list_members(name):
            raise InputError(f"{name} is a group of options: {', '.join(members)}.")
        if equivalent := describe_equivalent(local_name):
            raise InputError(f"In {prefix.rstrip('.')}, {equivalent}" if prefix else equivalent)
        if prefix:
            owner = "An evaluation set" if is_evaluation_set_prefix(prefix) else "A task"
            valid_names = dict.fromkeys(valid_name.partition(".")[0] for valid_name in self._get_options(name))
            hint = (
                " It applies to the whole run." if local_name in self else suggest_closest_name(local_name, valid_names)
            )
            raise InputError(f"There is no option {name!r}.{hint} {owner} takes: {', '.join(valid_names)}.")
        raise InputError(f"There is no option {name!r}.{self._suggest_name(name)} `rlmods train --help` lists them.")

    def _get_options(self, name: str) -> Mapping[str, Option]:
        """Return the options of the top level, of a task or of a set, according to the prefix of `name`."""
        prefix, _ = split_option_name(name)
        if not prefix:
            return self.options
        return self._set_options if is_evaluation_set_prefix(prefix) else self._task_options

    def _add_entries(self, flat_options: dict[str, object], name: str, value: object) -> None:
        """Add the entries for `value`. Like any later value, they replace the earlier ones that they conflict with."""
        prefix, local_name = split_option_name(name)
        match = _COLLECTION_NAME.fullmatch(local_name) if name in self else None
        if isinstance(value, Mapping) and (match or local_name in self._mapping_names or self._list_members(name)):
            if match and match["member"] and not value:
                value = {WEIGHT: 1.0} if match["collection"] == TASKS else {"data": None}
            for key, item in value.items():
                self._add_entries(flat_options, f"{name}.{key}", item)
        elif match and match["member"] and match["collection"] == EVALUATION_SETS and value is not None:
            self._add_entries(flat_options, f"{name}.data", value)
        else:
            obsolete_names = [key for key in flat_options if key.startswith(f"{name}.")] if match else []
            if prefix:
                obsolete_names += [key for key in flat_options if prefix.startswith(f"{key}.")]
            for key in obsolete_names:
                del flat_options[key]
            flat_options[name] = value

    def _list_members(self, section_name: str) -> list[str]:
        _, local_name = split_option_name(section_name)
        return [name for name in self._get_options(section_name) if name.startswith(f"{local_name}.")]

    def _suggest_name(self, name: str) -> str:
        suffix = "." + name.replace("learning_rate", "lr").split(".")[-1]
        matches = [valid_name for valid_name in self.options if valid_name.endswith(suffix)]
        hint = f" Did you mean {matches[0]!r}?" if matches else suggest_closest_name(name, self.options)
        if name.startswith("algorithm."):
            hint += f" A custom recipe takes algorithm.own.{name.partition('.')[2]}."
        return hint
