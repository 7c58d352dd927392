"""`rlmods train`."""

from collections.abc import Sequence

from rlmods.cli.arguments import Subparsers, add_command, find_recipe_name, parse_options
from rlmods.cli.help_text import format_all_recipes, format_recipe
from rlmods.recipes.registry import RECIPE_SUMMARIES
from rlmods.utils.errors import check_choice

_HELP_FLAGS = {"-h", "--help"}


def add_parser(subparsers: Subparsers, argv: Sequence[str]) -> None:
    help_lines = _format_help(argv[1:]) if argv and argv[0] == "train" and _HELP_FLAGS & set(argv) else []
    parser = add_command(
        subparsers, "train", run_training, "[-m] [RECIPE] [FILE.yaml ...] [name=value ...]", help_lines
    )
    parser.add_argument(
        "-m",
        "--multirun",
        dest="run",
        action="store_const",
        const=run_grid,
        default=run_training,
        help=run_grid.__doc__,
    )


def _format_help(arguments: Sequence[str]) -> list[str]:
    recipe_name = find_recipe_name([argument for argument in arguments if not argument.startswith("-")])
    if recipe_name is None or ":" in recipe_name or recipe_name.startswith("<"):  # A custom recipe may take any option.
        return format_all_recipes()
    check_choice("The recipe", recipe_name, RECIPE_SUMMARIES)
    return format_recipe(recipe_name)


def run_training(arguments: list[str]) -> None:
    """Train a model. Later files and values override earlier ones."""
    options = parse_options(arguments)

    from rlmods.training.entry import train

    print(f"The trained model is in {train(**options).run.folder / 'model'}")


def run_grid(arguments: list[str]) -> None:
    """Train once for each combination of values in Hydra's sweep syntax: optimizer.lr=1e-6,1e-5 seed="range(3)"."""
    from rlmods.sweeps.multirun import run_multirun, split_sweep_overrides

    fixed_arguments, grid = split_sweep_overrides(arguments)
    run_multirun(parse_options(fixed_arguments), grid).report_results()
