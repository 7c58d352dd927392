"""Formatting of the lists of recipes and options that `--help` shows."""

import shutil
import textwrap
from collections.abc import Collection, Mapping
from inspect import get_annotations, getdoc

from rlmods.config import data_options, hardware_options, schema
from rlmods.config.fields import Option, get_option_value, list_options
from rlmods.config.schema import Config, RunConfig
from rlmods.config.scopes import RunTraits
from rlmods.config.task_options import TaskOptions
from rlmods.recipes.base import RecipeConfig
from rlmods.recipes.gym import GYM_RECIPE, GymConfig
from rlmods.recipes.registry import RECIPE_SUMMARIES, RECIPES

_MAX_WIDTH = 120
_OPTION_COLUMN_WIDTH = 28
_RECIPE_COLUMN_WIDTH = 16
_GROUP_TITLES: dict[type | str, str] = {
    data_options.DataOptions: "model and data",
    GymConfig: "training",
    "env": "environment",
    data_options.RewardOptions: "rewards and tools",
    "reward_options": "reward models and servers",
    TaskOptions: "tasks, agents and failures",
    data_options.SamplingOptions: "sampling",
    schema.TrainingOptions: "training",
    "algorithm": "algorithm (docs/recipes.md has the defaults)",
    "lora": "LoRA",
    hardware_options.DeviceOptions: "device and memory",
    hardware_options.PlacementOptions: "scaling",
    "parallel": "scaling",
    data_options.EvaluationOptions: "evaluation and samples",
    schema.ComponentOptions: "custom components",
    schema.HubOptions: "Hugging Face Hub",
    RunConfig: "run, checkpoints and logging",
}
"""The title of a section's options, or of those that a class declares. By default its name, or its docstring."""
_GENERATION_GROUPS: tuple[type | str, ...] = (
    data_options.RewardOptions,
    "reward_options",
    data_options.SamplingOptions,
)
"""An offline recipe uses the options of these groups only to generate and score evaluation samples."""


def format_all_recipes() -> list[str]:
    """List the recipes, the shared options and the options of each recipe."""
    lines = ["recipes (or a custom one, as file.py:name):"]
    for name, summary in RECIPE_SUMMARIES.items():
        lines += _format_entry(name, summary, _RECIPE_COLUMN_WIDTH)
    hint = _wrap_text("`rlmods train RECIPE --help` lists only the options of that recipe, with its defaults.")
    return [*lines, "", *hint, "", *format_options(Config()), *_format_algorithm_options(), "", *hint]


def format_recipe(recipe_name: str) -> list[str]:
    """List the options that can have an effect in the built-in recipe `recipe_name`, with its defaults."""
    if recipe_name == GYM_RECIPE:
        return format_options(GymConfig())
    defaults = Config(algorithm=RECIPES[recipe_name]()).create_defaults()
    summary = _wrap_text(f"{recipe_name}: {RECIPE_SUMMARIES[recipe_name]}")
    return [*summary, "", *format_options(defaults, list_recipe_options(recipe_name))]


def list_recipe_options(recipe_name: str) -> list[str]:
    """Return the names of the options whose scopes can hold in the language model recipe `recipe_name`."""
    section = RECIPES[recipe_name]()
    defaults = Config(algorithm=section).create_defaults()
    traits = RunTraits(is_offline=bool(section.form), needs_reward=section.needs_reward, input_keys=section.input_keys)
    return [
        name
        for name, option in list_options(defaults).items()
        if name not in ("recipe", "algorithm.own", *section.unused_options)
        and all(scope.is_possible(defaults, traits) for scope in option.spec.scopes)
    ]


def format_options(defaults: RunConfig, names: Collection[str] | None = None) -> list[str]:
    """List the options of the config `defaults`, or only `names`, in groups. Those of `RunConfig` come last."""
    groups: dict[str, list[str]] = {}
    for name, option in list_options(defaults).items():
        if names is None or name in names:
            default = None if name == "recipe" else get_option_value(defaults, name)
            groups.setdefault(_get_group_title(defaults, name), []).extend(_format_option(name, option, default))
    if isinstance(defaults, Config) and isinstance(defaults.algorithm, RecipeConfig) and defaults.algorithm.form:
        for group in _GENERATION_GROUPS:
            if (title := _GROUP_TITLES[group]) in groups:
                groups[f"{title}, for eval_reward"] = groups.pop(title)
    titles = sorted(groups, key=lambda title: title == _GROUP_TITLES[RunConfig])
    return [line for title in titles for line in ("", f"{title}:", *groups[title])][1:]


def format_arguments(help_by_name: Mapping[str, str]) -> list[str]:
    """List the options of a command that has no config."""
    column_width = max(map(len, help_by_name)) + 4
    entries = [_format_entry(name, help_text, column_width) for name, help_text in help_by_name.items()]
    return ["options:", *(line for entry in entries for line in entry)]


def _get_group_title(config: RunConfig, name: str) -> str:
    section_name, separator, _ = name.partition(".")
    if separator:
        return _GROUP_TITLES.get(section_name, section_name)
    owner = next(cls for cls in reversed(type(config).__mro__) if name in get_annotations(cls))
    return _GROUP_TITLES.get(owner) or str(getdoc(owner)).removesuffix(".")


def _format_algorithm_options() -> list[str]:
    """List the `algorithm` options, grouped by the recipes that take them."""
    recipes_by_entry: dict[tuple[str, ...], list[str]] = {}
    for recipe_name, section_class in RECIPES.items():
        valid_names = list_recipe_options(recipe_name)
        for name, option in list_options(section_class(), "algorithm.").items():
            if name in valid_names:
                recipes_by_entry.setdefault(tuple(_format_option(name, option, None)), []).append(recipe_name)
    groups: dict[str, list[str]] = {}
    for entry, recipe_names in recipes_by_entry.items():
        groups.setdefault(", ".join(recipe_names), []).extend(entry)
    return [line for title, lines in groups.items() for line in ("", *_wrap_text(f"options of {title}:"), *lines)]


def _format_option(name: str, option: Option, default: object) -> list[str]:
    if isinstance(default, bool):
        name += f"={str(default).lower()}"
    elif default not in (None, {}, []):
        name += f"={str(default).replace(' ', '')}"
    choices = f" ({', '.join(option.spec.choices)})" if option.spec.choices else ""
    return _format_entry(name, option.spec.help + choices, _OPTION_COLUMN_WIDTH)


def _format_entry(name: str, text: str, column_width: int) -> list[str]:
    """Return `name`, and `text` wrapped beside it. A name that exceeds its column has a separate line."""
    lines = _wrap_text(text, indent=column_width)
    label = f"  {name} "
    return [label.rstrip(), *lines] if len(label) > column_width else [label + lines[0][len(label) :], *lines[1:]]


def _wrap_text(text: str, indent: int = 0) -> list[str]:
    width = max(min(shutil.get_terminal_size().columns, _MAX_WIDTH) - indent, 20)
    return [" " * indent + line for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)]
