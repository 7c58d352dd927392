"""The `rlmods` command. Each subcommand has a module, and checks its arguments before it imports torch."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from rlmods.cli import evaluate, export, merge, plan, prepare, report, serve, serve_reward, sweep, train
from rlmods.cli.arguments import reject_flags
from rlmods.utils.errors import InputError
from rlmods.utils.terminal import print_exception, sanitize_text

_COMMAND_MODULES = (train, plan, evaluate, prepare, sweep, report, export, merge, serve, serve_reward)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with `arguments`, by default those of the process. An `InputError` exits with its message."""
    argv = sys.argv[1:] if arguments is None else arguments
    warnings.formatwarning = lambda message, *_, **__: sanitize_text(f"rlmods: warning: {message}\n")
    sys.excepthook = print_exception
    if not sys.stderr.isatty():  # A log file would have each update of these libraries' progress bars.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    try:
        namespace, remaining = _build_parser(argv).parse_known_args(argv)
        if any(argument.startswith("-") for argument in remaining):
            reject_flags([*namespace.arguments, *remaining])
        namespace.run([*namespace.arguments, *remaining])
    except InputError as error:
        sys.exit(f"rlmods: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rlmods", description="Post-train language models with reinforcement learning.")
    parser.add_argument("--version", action="version", version=version("rlmods"))
    subparsers = parser.add_subparsers(required=True, metavar="command")
    for module in _COMMAND_MODULES:
        module.add_parser(subparsers, argv)
    return parser
