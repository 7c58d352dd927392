"""Converts `SystemExit` from user code into an error. It would otherwise stop an event loop, a worker or the run."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlmods.utils.errors import InputError
from rlmods.utils.terminal import sanitize_exception

_DEFAULT_ADVICE = "To end a run early, call trainer.stop() in a callback."


class SigtermExit(SystemExit):
    """The exit after SIGTERM. Any other `SystemExit` in a run comes from user code, and is an error."""


def build_exit_error(
    error: SystemExit,
    source: object = "User code",
    advice: str = _DEFAULT_ADVICE,
    error_type: type[InputError] = InputError,
) -> InputError:
    """Return the error that replaces `error`, with `error` as its cause. `source` names the user code."""
    # The built-in `exit()` raises from a frozen module, and W&B replaces `sys.exit` with a wrapper named `exit`.
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<frozen") and frame.name != "exit"
    ]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    converted = error_type(f"{source} raised {error!r}{location}. {advice}")
    converted.__cause__ = sanitize_exception(error)
    return converted


@contextmanager
def convert_system_exit(
    source: object = "User code", advice: str = _DEFAULT_ADVICE, error_type: type[InputError] = InputError
) -> Iterator[None]:
    """Raise the error of `build_exit_error` in place of any `SystemExit` but `SigtermExit`."""
    try:
        yield
    except SigtermExit:
        raise
    except SystemExit as error:
        converted = build_exit_error(error, source, advice, error_type)
        raise converted from converted.__cause__
