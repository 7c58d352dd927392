"""Registration of subcommands, and parsing of their positional and `name=value` arguments."""

import argparse
import shutil
import textwrap
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from rlmods.recipes.options import OPTION_TABLE, parse_override, read_yaml
from rlmods.utils.errors import InputError, check_choice
from rlmods.utils.secret_names import is_secret_name

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]


def add_command(
    subparsers: Subparsers, name: str, run: Callable[[list[str]], None], usage: str, help_lines: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Add a subcommand that calls `run` with its arguments. The docstring of `run` is its description."""
    parser = subparsers.add_parser(
        name,
        help=run.__doc__,
        description=textwrap.fill(run.__doc__ or "", shutil.get_terminal_size().columns),
        usage=f"rlmods {name} {usage}",
        epilog="\n".join(help_lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("arguments", nargs="*", help=argparse.SUPPRESS)
    parser.set_defaults(run=run)
    return parser


def parse_options(arguments: list[str]) -> dict[str, Any]:
    """Parse an optional recipe, YAML files and `name=value` overrides into options with dotted names."""
    options: dict[str, object] = {}
    for index, (previous, argument) in enumerate(pairwise(["", *arguments])):
        _check_not_part_of_secret(previous, argument)
        if "=" in argument:
            name, _, text = argument.partition("=")
            options[name] = parse_override(argument)[1] if name in OPTION_TABLE else text
        elif is_yaml_file(argument):
            options |= _read_config_file(argument)
        elif index == 0:
            options["recipe"] = argument
        else:
            raise InputError(f"Expected name=value or a YAML file, not {argument!r}. Quote a value that has spaces.")
    OPTION_TABLE.check_names(options)
    return options


def reject_flags(arguments: Sequence[str]) -> NoReturn:
    """Raise `InputError` for the flags in `arguments`, with the equivalent of each one such as `--learning_rate`."""
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("-")]
    message = f"Options have the form name=value, with no dashes, unlike {flags[0]}."
    names = [flag.removeprefix("--").replace("-", "_") for flag in flags if flag.startswith("--")]
    options = dict.fromkeys(names, "true") | {"recipe": find_recipe_name(arguments)}
    raise InputError("\n- ".join([message, *OPTION_TABLE.describe_foreign_names(options)]))


def find_recipe_name(arguments: Sequence[str]) -> str | None:
    """Return the recipe that `parse_options` would, without checking the other arguments."""
    recipe_name = None
    for index, argument in enumerate(arguments):
        if argument.startswith("recipe="):
            recipe_name = argument.removeprefix("recipe=")
        elif is_yaml_file(argument):
            recipe_name = str(read_yaml(argument).get("recipe") or "") or recipe_name
        elif index == 0 and "=" not in argument and not argument.startswith("-"):
            recipe_name = argument
    return recipe_name


def parse_arguments(
    arguments: list[str], positional_names: list[str], option_names: list[str], required_count: int
) -> dict[str, str]:
    """Return the unparsed values by name.

    Args:
        arguments: Positional values, and `name=value` pairs.
        positional_names: The names that the positional values receive, in order. They may also be given by name.
        option_names: The other valid names. A dotted name is valid if its first component is.
        required_count: How many of the first `positional_names` need a value.
    """
    values = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    for name in values:
        check_choice("An option", name.partition(".")[0], [*positional_names, *option_names])
    positional_values = [argument for argument in arguments if "=" not in argument]
    unassigned_names = [name for name in positional_names if name not in values]
    values |= zip(unassigned_names, positional_values, strict=False)
    if len(positional_values) > len(unassigned_names) or not values.keys() >= set(positional_names[:required_count]):
        raise InputError(f"Expected {' and '.join(positional_names).upper()}, and then name=value. See --help.")
    return values


def is_yaml_file(argument: str) -> bool:
    return "=" not in argument and argument.lower().endswith((".yaml", ".yml"))


def _check_not_part_of_secret(previous: str, argument: str) -> None:
    """Reject an argument that may be the rest of an unquoted secret, before another error message quotes it."""
    previous_name, separator, _ = previous.partition("=")
    is_valid = argument.partition("=")[0] in OPTION_TABLE or is_yaml_file(argument)
    if separator and is_secret_name(previous_name) and not is_valid:
        raise InputError(f"The argument after {previous_name} is not an option. Quote a value that has spaces.")


def _read_config_file(filename: str) -> dict[str, object]:
    options = read_yaml(filename)
    path = Path(filename)
    if path.name == "config.yaml" and path.with_name("metrics.jsonl").exists():
        options["output_dir"] = str(path.parent)  # The run directory may have been moved or copied.
    return options
