"""run_status.json, which records how a run ended and which data it read. This module does not import torch."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from rlmods.runs.directory_lock import is_directory_locked
from rlmods.utils.atomic_files import write_atomically
from rlmods.utils.errors import InputError
from rlmods.utils.system_exit import SigtermExit

_FILE_NAME = "run_status.json"


@dataclass
class RunStatus:
    """The contents of run_status.json."""

    state: Literal["running", "finished", "interrupted", "failed", "unfinished", "unknown"] = "running"
    """A run writes only the first four. It is "unfinished" if it has recorded no end and holds no lock."""
    error: str | None = None
    """The class name of the exception with which the run failed. Its message could contain a credential."""
    data_checksums: dict[str, str] = field(default_factory=dict)
    """By the name of the data, such as "data" or "tasks.math.data"."""

    def end(self, error: BaseException | None) -> RunStatus:
        """Return the status of this run after it ends with `error`, or without one."""
        if isinstance(error, KeyboardInterrupt | SigtermExit):
            return replace(self, state="interrupted")
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return replace(self, state="finished")
        return replace(self, state="failed", error=type(error).__name__)


def write_status(run_dir: Path, status: RunStatus) -> None:
    write_atomically(run_dir / _FILE_NAME, json.dumps(asdict(status), indent=2) + "\n")


def read_status(run_dir: Path) -> RunStatus:
    """Return the saved status, corrected by whether a process holds the directory's lock."""
    is_locked = is_directory_locked(run_dir)  # A run writes its final status before it releases the lock.
    status = _read_status_file(run_dir)
    if is_locked:
        return replace(status, state="running", error=None)
    return replace(status, state="unfinished") if status.state == "running" else status


def _read_status_file(run_dir: Path) -> RunStatus:
    path = run_dir / _FILE_NAME
    if not path.exists():  # Version 0.1.0 wrote no status.
        return RunStatus("finished" if (run_dir / "model").is_dir() else "unknown")
    try:
        saved = json.loads(path.read_bytes())
        return RunStatus(saved["state"], saved["error"], dict(saved["data_checksums"]))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is corrupt: {error!r}") from error
