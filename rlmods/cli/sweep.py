"""`rlmods sweep`."""

from collections.abc import Sequence

from rlmods.cli.arguments import Subparsers, add_command
from rlmods.utils.errors import InputError, require_extra


def add_parser(subparsers: Subparsers, argv: Sequence[str]) -> None:
    help_lines = ["The values override the `options` section of the file."]
    add_command(subparsers, "sweep", run_command, "FILE.yaml [name=value ...]", help_lines)


def run_command(arguments: list[str]) -> None:
    """Search for the best options with Ray Tune."""
    if not arguments or "=" in arguments[0]:
        raise InputError("Expected the YAML file of a sweep. docs/sweeps.md describes its format.")
    from rlmods.sweeps.search import SweepConfig

    sweep_config = SweepConfig.from_yaml(arguments[0], arguments[1:])
    with require_extra("sweep"):
        from rlmods.sweeps.tuning import run_sweep

    run_sweep(sweep_config).report_results()
