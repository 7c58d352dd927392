"""Conversion of the values that a user passes into the typed values that a config stores."""

import math
import os
from collections.abc import MutableSequence
from functools import cache
from typing import TYPE_CHECKING, Any

from rlmods.config.fields import Names, Option, OptionSpec, ValueKind
from rlmods.utils.credentials import HIDDEN, is_url, redact_option
from rlmods.utils.data_paths import is_path_list
from rlmods.utils.errors import InputError, check_at_least, check_choice

if TYPE_CHECKING:
    from pydantic import TypeAdapter

TEXT_TYPES = (str, str | None)
TEXT_LIST_TYPES = (list[str], list[str] | None)
_BOOLEAN_TYPES = (bool, bool | None)


def coerce_value(name: str, option: Option, value: object) -> object:
    """Return `value` as the config stores it. Raise `InputError` if it violates the option's type or bounds."""
    if option.spec.kind is ValueKind.TASKS:  # `OptionTable.flatten` has replaced every dict with its entries.
        raise InputError(f"{name} must be a dict, or be set as tasks.<name>.<option>=<value>, not {value!r:.100}.")
    if option.spec.kind in (ValueKind.COMPONENT, ValueKind.DATA):
        return _describe_components(name, option, value)
    value = _convert_type(name, option.annotation, to_builtin(value))
    _check_bounds(name, value, option.spec)
    return value


def coerce_mapping_entry(kind: ValueKind, value: object) -> object:
    """Return the value that the config stores for one key of a mapping option."""
    if kind is ValueKind.SECRET_MAPPING:
        return HIDDEN
    if kind is ValueKind.COLUMN_MAPPING and value is not None:
        return list(map(str, value)) if isinstance(value, MutableSequence | tuple) else str(value)
    return value


def to_builtin(value: object) -> object:
    """Convert tuples, OmegaConf lists, paths, arrays and NumPy scalars to lists, strings and numbers."""
    if isinstance(value, MutableSequence | tuple):
        return [to_builtin(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def describe_component(name: str, component: object) -> str | None:
    """Return the string that stands for `component` in the option `name`, without a URL's credentials."""
    if component is None:
        return None
    if isinstance(component, os.PathLike):
        return str(os.fspath(component))
    if not isinstance(component, str):
        return describe_object(component)
    if component.startswith("<") and component.endswith(">"):
        raise InputError(f"{name}={component} stands for a Python object, which a config cannot store. Pass it again.")
    return str(redact_option(component)) if is_url(component) else component


def describe_object(value: object) -> str:
    """Return the placeholder `<name>` for a function, a class or an instance."""
    return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"


def _describe_components(name: str, option: Option, value: object) -> object:
    # A data list that is not a list of paths contains rows.
    is_list_of_components = is_path_list(value) if option.spec.kind is ValueKind.DATA else option.annotation == Names
    if isinstance(value, list | tuple) and is_list_of_components:
        return [describe_component(name, component) for component in value]
    return describe_component(name, value)


def _convert_type(name: str, annotation: object, value: object) -> object:
    from pydantic import ValidationError  # `rlmods --help` does not need it.

    if annotation in TEXT_TYPES and isinstance(value, str | int | float):
        return value if isinstance(value, str) else str(value)
    if annotation in TEXT_LIST_TYPES and value is not None:
        if isinstance(value, set):  # As `target_modules` of peft's `LoraConfig`.
            return sorted(map(str, value))
        if not isinstance(value, str | list):
            raise InputError(f"{name} must be a string or a list of strings, not {value!r:.100}.")
        return [value] if isinstance(value, str) else list(map(str, value))
    if isinstance(value, bool) and annotation not in _BOOLEAN_TYPES:  # pydantic would convert it to 0 or 1.
        raise InputError(f"{name} cannot be {value!r}: it is not a boolean option.")
    try:
        return _get_type_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{name} cannot be {value!r}: {error.errors()[0]['msg']}.") from None


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter[object]:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


def _check_bounds(name: str, value: object, spec: OptionSpec) -> None:
    if spec.choices and value is not None:
        for item in value if isinstance(value, list) else [value]:
            check_choice(name, item, spec.choices)
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value}.")
    if spec.minimum is not None and isinstance(value, int | float):
        check_at_least(spec.minimum, **{name: value})
