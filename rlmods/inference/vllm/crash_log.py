"""Reporting the cause of an engine's crash from its processes to the parent process."""

import logging
import os
import signal
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

_PATH_VARIABLE = "RLMODS_VLLM_CRASH_LOG"
_EXIT_TIMEOUT_SECONDS = 2


class CrashLog:
    """A file to which processes that start with the variables in `environment` append their fatal exceptions."""

    def __init__(self) -> None:
        self._directory = TemporaryDirectory(prefix="rlmods-vllm-")
        self._path = Path(self._directory.name, "crash.log")
        self._path.touch()
        self.environment = {_PATH_VARIABLE: str(self._path)}

    def find_cause(self, processes: Iterable[BaseProcess] = ()) -> str | None:
        """Return the first fatal exception, or else how one of `processes` exited."""
        if exceptions := self._path.read_text("utf-8", errors="replace").splitlines():
            return exceptions[0]
        for process in processes:
            process.join(_EXIT_TIMEOUT_SECONDS)
            if exit_code := process.exitcode:
                return _describe_exit(process.name, exit_code)
        return None


class _ExceptionHandler(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        # vLLM also logs the failure of a remote method call, which the engine survives.
        if record.exc_info and not record.getMessage().startswith("Invocation of"):
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info and record.exc_info[1]
        return f"{type(error).__name__}: {' '.join(str(error).split())}"


def install_crash_handler() -> None:
    """In an engine's process, record the exceptions that vLLM logs. In any other process, do nothing."""
    if path := os.environ.get(_PATH_VARIABLE):
        handler = _ExceptionHandler(path, encoding="utf-8")
        handler.setLevel(logging.ERROR)
        logging.getLogger("vllm").addHandler(handler)


def _describe_exit(name: str, exit_code: int) -> str:
    if exit_code > 0:
        return f"The process {name} exited with status {exit_code}."
    hint = " The kernel sends that signal when host memory runs out." if exit_code == -signal.SIGKILL else ""
    return f"The process {name} was terminated by {signal.Signals(-exit_code).name}.{hint}"
