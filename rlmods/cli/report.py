"""`rlmods report`."""

from collections.abc import Sequence
from pathlib import Path

from rlmods.cli.arguments import Subparsers, add_command, parse_arguments
from rlmods.cli.help_text import format_arguments

_OPTION_HELP = {
    "output": "The HTML file to write. Default: report.html.",
    "steps": "FIRST:LAST, the steps whose rollouts to show. Default: all.",
    "size": "The approximate limit on rollout tokens, in millions. Above it, rollouts are subsampled. Default: 0.5.",
}


def add_parser(subparsers: Subparsers, argv: Sequence[str]) -> None:
    add_command(subparsers, "report", run_command, "RUN ... [name=value ...]", format_arguments(_OPTION_HELP))


def run_command(arguments: list[str]) -> None:
    """Write one HTML page with the curves, configs and rollouts of runs, or of a sweep's trials."""
    run_dirs = [argument for argument in arguments if "=" not in argument or Path(argument).is_dir()]
    other_arguments = [argument for argument in arguments if argument not in run_dirs]
    options = parse_arguments(other_arguments, [], list(_OPTION_HELP), required_count=0)

    from rlmods.reports.page import write_report

    print(f"The report is in {write_report(run_dirs, **options)}")
