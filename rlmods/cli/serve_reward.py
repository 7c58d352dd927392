"""`rlmods serve-reward`."""

from collections.abc import Sequence

from rlmods.cli.arguments import Subparsers, add_command, parse_arguments
from rlmods.cli.help_text import format_arguments
from rlmods.recipes.options import LANGUAGE_OPTIONS
from rlmods.utils.errors import InputError, check_choice

_OPTION_HELP = {
    "host": "The address to listen on. Default: 127.0.0.1. The server has no authentication.",
    "port": "The port. 0 selects a free one. Default: 8000.",
    "label": "The class whose probability is the reward. Default: the second of two.",
    "truncate": "true truncates a text that exceeds the context length. Otherwise its reward is null.",
    "device": LANGUAGE_OPTIONS["device"].spec.help,
}


def add_parser(subparsers: Subparsers, argv: Sequence[str]) -> None:
    add_command(subparsers, "serve-reward", run_command, "MODEL [name=value ...]", format_arguments(_OPTION_HELP))


def run_command(arguments: list[str]) -> None:
    """Serve a reward model or a classifier over HTTP, for reward=URL and RemoteReward."""
    values = parse_arguments(arguments, ["model"], list(_OPTION_HELP), required_count=1)
    port = values.pop("port", "8000")
    if not port.isdecimal():
        raise InputError(f"port must be a number, not {port!r}.")
    truncate = values.pop("truncate", "false").lower()
    check_choice("truncate", truncate, ["true", "false"])

    from rlmods.envs.rewards.reward_server import serve_reward

    serve_reward(port=int(port), truncate=truncate == "true", **values)
