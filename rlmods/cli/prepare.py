"""`rlmods prepare`."""

from collections.abc import Sequence

from rlmods.cli.arguments import Subparsers, add_command, parse_arguments
from rlmods.cli.help_text import format_options
from rlmods.config.schema import Config
from rlmods.recipes.options import build_config, list_command_options, parse_override
from rlmods.recipes.registry import RECIPE_SUMMARIES
from rlmods.utils.errors import check_choice
from rlmods.utils.terminal import print_sanitized


def add_parser(subparsers: Subparsers, argv: Sequence[str]) -> None:
    help_lines = format_options(Config(), list_command_options("prepare"))
    add_command(subparsers, "prepare", run_command, "DATA [OUTPUT.parquet] model=MODEL [name=value ...]", help_lines)


def run_command(arguments: list[str]) -> None:
    """Validate a data file, report its token lengths, and write it as Parquet."""
    values = parse_arguments(arguments, ["data", "output"], list_command_options("prepare"), required_count=1)
    data = values.pop("data")
    output = values.pop("output", None)
    options = dict(parse_override(f"{name}={value}") for name, value in values.items())
    if "recipe" in options:
        check_choice("The recipe", options["recipe"], RECIPE_SUMMARIES)
    config = build_config(options)

    from rlmods.training.data_preparation import prepare_data

    print_sanitized(*prepare_data(data, output, config, has_recipe="recipe" in options))
