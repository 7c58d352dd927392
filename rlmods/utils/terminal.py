"""Makes text from a model, a server or user code safe to print."""

import re
import sys
import traceback
from types import TracebackType

from rlmods.utils.credentials import redact_text

# C0 and C1 control characters except tab and newline, and the bidirectional overrides.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def sanitize_text(text: str) -> str:
    """Hide the credentials in `text`, and write its control characters as Python escape sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], redact_text(text).replace("\r\n", "\n"))


def print_sanitized(*lines: str, to_stderr: bool = False) -> None:
    print(sanitize_text("\n".join(lines)), file=sys.stderr if to_stderr else sys.stdout)


def print_exception(_type: type[BaseException], error: BaseException, _traceback: TracebackType | None) -> None:
    """Print a sanitized traceback. This is a `sys.excepthook`."""
    print_sanitized("".join(traceback.format_exception(error)).rstrip(), to_stderr=True)


def sanitize_exception(error: BaseException) -> BaseException:
    """Return `error` if its traceback is safe to print, or else an exception that holds the sanitized traceback."""
    text = "".join(traceback.format_exception(error)).rstrip()
    sanitized = sanitize_text(text)
    return error if sanitized == text else Exception(sanitized)
