"""The options of all recipes, and the construction of a config from the values that the user passed."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict
from pathlib import Path

from rlmods.config.coercion import describe_component
from rlmods.config.fields import Command, ValueKind, list_options
from rlmods.config.options import Options, assign_option, check_not_redacted, serialize_options, to_plain_options
from rlmods.config.parsing import load_yaml, parse_value
from rlmods.config.schema import Config, RunConfig
from rlmods.config.table import OptionTable
from rlmods.config.validation import create_unused_option_error
from rlmods.recipes.gym import GYM_RECIPE, GymConfig
from rlmods.recipes.registry import RECIPE_SUMMARIES, RECIPES, CustomRecipeConfig
from rlmods.utils.credentials import HIDDEN, register_secrets
from rlmods.utils.errors import InputError, check_choice

LANGUAGE_OPTIONS = list_options(Config(algorithm=CustomRecipeConfig()))
"""The options of all language model recipes, by dotted name."""
GYM_OPTIONS = list_options(GymConfig())
ALL_OPTIONS = GYM_OPTIONS | LANGUAGE_OPTIONS
OPTION_TABLE = OptionTable(ALL_OPTIONS)
_GYM_EQUIVALENTS = {"env": "env.name", "steps": "total_frames"}


def build_run_config(options: Options) -> Config | GymConfig:
    """Build the config of any recipe. Raise `InputError` for an invalid name, type or range."""
    if options.get("recipe") == GYM_RECIPE:
        return _fill_config(GymConfig(), options, GYM_RECIPE)
    return build_config(options)


def build_config(options: Options) -> Config:
    """Build the config of a language model recipe. Raise `InputError` for an invalid name, type or range."""
    recipe_name = _get_recipe_name(options)
    section = RECIPES.get(recipe_name, CustomRecipeConfig)()
    return _fill_config(Config(algorithm=section).create_defaults(), options, recipe_name)


def flatten_options(options: Options) -> dict[str, object]:
    """Replace the dicts of sections and mapping options with entries that have dotted names."""
    return OPTION_TABLE.flatten(options)


def list_command_options(command: Command) -> list[str]:
    """Return the dotted names of the options that `command` accepts."""
    return [name for name, option in LANGUAGE_OPTIONS.items() if command in option.spec.commands]


def parse_override(argument: str) -> tuple[str, object]:
    """Parse the command-line argument `name=value`."""
    name, _, text = argument.partition("=")
    OPTION_TABLE.check_name(name)
    return name, parse_value(name, OPTION_TABLE[name], text)


def read_yaml(path: str) -> dict[str, object]:
    """Read a config file, and return its options by dotted name."""
    options = load_yaml(Path(path), f"the config {path}") or {}
    if not isinstance(options, Mapping):
        raise InputError(f"{path} must contain a mapping of option names to values.")
    return flatten_options(options)


def diff_configs(config: RunConfig, saved_config: Options) -> dict[str, tuple[object, object]]:
    """Return the saved and the current value of each option that differs. An unsaved option had its default."""
    saved_values = flatten_options(asdict(type(config)()))
    for name, option in list_options(config).items():
        if option.spec.legacy_default is not MISSING:
            saved_values[name] = option.spec.legacy_default
    saved_values |= flatten_options(serialize_options(saved_config))
    current_values = flatten_options(serialize_options(asdict(config)))
    differences = {}
    for name in saved_values | current_values:
        saved, current = saved_values.get(name), current_values.get(name)
        # Redacted values are compared. Version 0.1.0 also hid whole values that are not credentials, which match any.
        is_hidden = saved == HIDDEN and current is not None
        if name in OPTION_TABLE and saved != current and not is_hidden:
            differences[name] = saved, current
    return differences


def _fill_config[ConfigType: RunConfig](config: ConfigType, options: Options, recipe_name: str) -> ConfigType:
    settings = _get_plain_settings(options)
    register_secrets(settings)
    OPTION_TABLE.check_names({**options, "recipe": recipe_name})
    table = OptionTable(list_options(config))
    for name, value in flatten_options(options).items():
        if name not in table:
            _check_foreign_option(name, value, recipe_name)
        elif name != "recipe":
            assign_option(config, table, name, value)
    config.recipe = recipe_name
    check_not_redacted(settings)
    if config.resume and config.output_dir is None:
        raise InputError("resume needs the output_dir of the run to continue.")
    return config


def _get_plain_settings(options: Options) -> dict[str, object]:
    """Return the options that may contain credentials. Data rows are omitted, since they may be large."""
    settings = {name: value for name, value in flatten_options(options).items() if not _is_in_memory_data(name, value)}
    return to_plain_options(settings)


def _is_in_memory_data(name: str, value: object) -> bool:
    return name in OPTION_TABLE and OPTION_TABLE[name].spec.kind is ValueKind.DATA and not isinstance(value, str)


def _get_recipe_name(options: Options) -> str:
    recipe = options.get("recipe")
    if recipe is None:
        indicators = {name for name, option in LANGUAGE_OPTIONS.items() if option.spec.implies_online}
        is_online = any(name.partition(".")[0] in indicators and value is not None for name, value in options.items())
        return "grpo" if is_online or options.get("data") is None else "ilql"
    if recipe == "ipo":  # The closest name, simpo, is another algorithm.
        raise InputError("IPO is the recipe dpo with algorithm.loss_type=ipo.")
    if isinstance(recipe, str) and ":" not in recipe:
        check_choice("The recipe", recipe, RECIPE_SUMMARIES)
    return str(describe_component("recipe", recipe))


def _check_foreign_option(name: str, value: object, recipe_name: str) -> None:
    """Reject an option of another recipe. Configs of version 0.1.0 list all `algorithm` options, unset ones as null."""
    if recipe_name == GYM_RECIPE or name not in LANGUAGE_OPTIONS:
        hint = f" Use {_GYM_EQUIVALENTS[name]}." if name in _GYM_EQUIVALENTS else ""
        raise InputError(
            f"{name} is not an option of {recipe_name}.{hint} `rlmods train {recipe_name} --help` lists its options."
        )
    if value is not None:
        hint = RECIPES[recipe_name].option_hints.get(name, "")
        raise create_unused_option_error(name, f"{recipe_name} does not use it" + (f". {hint}" if hint else ""))
