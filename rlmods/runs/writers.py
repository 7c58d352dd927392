"""The file operations of a `Run`, which depend on the torchrun rank of the process."""

# ruff: noqa: B027  The empty methods of `RunWriter` are its implementation for ranks other than 0.

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tensordict import TensorDict

from rlmods.core.protocols import Stateful
from rlmods.core.records import save_batch
from rlmods.core.token_records import RECORD_KEYS
from rlmods.runs.checkpoints import (
    GlobalRandomState,
    RankRandomState,
    get_latest_step,
    load_checkpoint,
    save_checkpoint,
)
from rlmods.runs.directory_lock import DirectoryLock
from rlmods.runs.loggers import Logger
from rlmods.runs.metrics_file import MetricsWriter
from rlmods.runs.run_directory import MetricsRecord, list_rollout_files, write_config
from rlmods.runs.run_status import RunStatus, write_status
from rlmods.utils.atomic_files import write_atomically
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

_OUTPUT_NAMES = (
    "config.yaml",
    "metrics.jsonl",
    "rollouts",
    "checkpoints",
    "model",
    "adapter",
    "best",
    "metrics.csv",
    "tensorboard",
    "tokenizer.json",
    "kernels.json",
)
"""A directory with any of these entries contains a run."""


class RunWriter(ABC):
    """The file operations of a `Run`. Those that only rank 0 performs do nothing in this base class."""

    has_started = False
    """Whether `start` has been called on rank 0."""

    @abstractmethod
    def save_checkpoint(self, step: int, components: Mapping[str, Stateful], keep_count: int) -> Path | None:
        """Save this rank's state at `step`. Return the checkpoint's directory, if this rank wrote it."""

    @abstractmethod
    def load_checkpoint(self, checkpoint_dir: Path, components: Mapping[str, Stateful]) -> int:
        """Load `components` and this rank's random state. Return the checkpoint's step."""

    def open(self, resume: bool) -> None:
        """Lock the directory. Unless the run resumes, raise `InputError` if the directory contains another run."""

    def start(self) -> None:
        """Prepare for a write: lock the directory, write config.yaml and start the loggers, if not yet done."""

    def check_directory(self) -> None:
        """Raise `InputError` if the locked directory was removed, moved or replaced."""

    def append_record(self, record: MetricsRecord) -> None:
        """Append `record` to metrics.jsonl."""

    def rewrite_last_record(self) -> None:
        """Replace the last line of metrics.jsonl with the run's last record."""

    def notify_loggers(self, record: MetricsRecord) -> None:
        """Pass `record` to each logger."""

    def set_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Make the next `save_rollouts` write tokenizer.json."""

    def set_data_checksums(self, checksums: Mapping[str, str]) -> None:
        """Include `checksums` in the next writes of run_status.json."""

    def record_end(self, error: BaseException | None) -> None:
        """Write to run_status.json that the run has ended, with `error` if any, unless its end is recorded."""

    def save_rollouts(self, batch: TensorDict, step: int, prefix: str) -> None:
        """Write `batch` to rollouts/<prefix>-<step>.jsonl."""

    def save_kernels(self, kernels: Mapping[str, str]) -> None:
        """Write kernels.json."""

    def rollback_to_step(self, step: int) -> None:
        """Rewrite metrics.jsonl from the run's records, and delete the rollouts of the steps after `step`."""

    def archive_outputs(self) -> None:
        """Move the outputs of an earlier run to a new subdirectory. They have no checkpoint, but may be of use."""

    def close_loggers(self) -> None:
        """Close the loggers. The next write starts them again."""

    def close(self) -> None:
        """Close the loggers and unlock the directory."""


class OtherRankWriter(RunWriter):
    """The writer of a rank other than 0, which saves only its random state."""

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._random_state = RankRandomState(run_dir, rank)

    def save_checkpoint(self, step: int, components: Mapping[str, Stateful], keep_count: int) -> None:
        self._random_state.save(step)

    def load_checkpoint(self, checkpoint_dir: Path, components: Mapping[str, Stateful]) -> int:
        step = load_checkpoint(checkpoint_dir, components)
        self._random_state.load(step)
        return step


class MainRankWriter(RunWriter):
    """The writer of rank 0, or of a process that runs without a launcher.

    Args:
        run_dir: The output directory.
        config: The contents of config.yaml, or None to write no such file.
        records: The list `Run.metrics`, which the run updates in place.
        loggers: The loggers that receive each record.
    """

    def __init__(
        self,
        run_dir: Path,
        config: Mapping[str, object] | None,
        records: Sequence[MetricsRecord],
        loggers: Sequence[Logger],
    ) -> None:
        self._run_dir = run_dir
        self._config = config
        self._records = records
        self._loggers = loggers
        self._lock = DirectoryLock(run_dir)
        self._metrics_writer = MetricsWriter(run_dir)
        self._started_loggers: ExitStack | None = None
        self._pending_tokenizer: Tokenizer | None = None
        self._has_resumed = False
        self._status = RunStatus()
        self._is_running = False

    def save_checkpoint(self, step: int, components: Mapping[str, Stateful], keep_count: int) -> Path:
        self.start()
        self._metrics_writer.flush_to_disk()
        components = {"random_state": GlobalRandomState(), **components}
        return save_checkpoint(self._run_dir, step, components, keep_count, self._config)

    def load_checkpoint(self, checkpoint_dir: Path, components: Mapping[str, Stateful]) -> int:
        return load_checkpoint(checkpoint_dir, {**components, "random_state": GlobalRandomState()})

    def open(self, resume: bool) -> None:
        self._lock.acquire()
        self.check_directory()
        if resume or self._has_resumed or self.has_started:
            return
        if outputs := self._list_outputs():
            self.close()
            raise InputError(
                f"{self._run_dir} already holds {outputs[0]}. Resume that run, or choose another output_dir."
            )

    def start(self) -> None:
        self.open(resume=False)
        if not self.has_started and self._config is not None:
            write_config(self._run_dir, self._config)
        self.has_started = True
        if not self._is_running:
            write_status(self._run_dir, self._status)
            self._is_running = True
        if self._started_loggers is None:
            self._started_loggers = ExitStack()
            for logger in self._loggers:
                logger.start(self._run_dir, self._config or {}, self._records)
                self._started_loggers.push(logger)

    def check_directory(self) -> None:
        if self._lock.is_stale():
            step = self._records[-1]["step"] if self._records else 0
            raise InputError(f"output_dir {self._run_dir} was removed or replaced during the run, at step {step}.")

    def append_record(self, record: MetricsRecord) -> None:
        self.start()
        self._metrics_writer.append_record(record)

    def rewrite_last_record(self) -> None:
        # A crash during an in-place write could lose the record. That matters only if a checkpoint has its step,
        # since resuming deletes the records of later steps.
        if self._records[-1]["step"] <= get_latest_step(self._run_dir):
            self._metrics_writer.replace_all_records(self._records)
        else:
            self._metrics_writer.replace_last_record(self._records[-1])

    def notify_loggers(self, record: MetricsRecord) -> None:
        for logger in self._loggers:
            logger.log(record)

    def set_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._pending_tokenizer = getattr(tokenizer, "backend_tokenizer", None)  # Only fast tokenizers have one.

    def set_data_checksums(self, checksums: Mapping[str, str]) -> None:
        self._status.data_checksums = dict(checksums)

    def record_end(self, error: BaseException | None) -> None:
        if self._is_running and not self._lock.is_stale():
            with suppress(OSError):  # On a full disk, this error would replace the one that ended the run.
                write_status(self._run_dir, self._status.end(error))
        self._is_running = False

    def save_rollouts(self, batch: TensorDict, step: int, prefix: str) -> None:
        self.start()
        if self._pending_tokenizer:
            write_atomically(self._run_dir / "tokenizer.json", self._pending_tokenizer.to_str())
            self._pending_tokenizer = None
        batch = batch.exclude(*RECORD_KEYS)  # They are many times the size of the other keys.
        save_batch(batch, self._run_dir / "rollouts" / f"{prefix}-{step:06d}.jsonl")

    def save_kernels(self, kernels: Mapping[str, str]) -> None:
        self.start()
        write_atomically(self._run_dir / "kernels.json", json.dumps(kernels, indent=2) + "\n")

    def rollback_to_step(self, step: int) -> None:
        self._metrics_writer.replace_all_records(self._records)
        for file in list_rollout_files(self._run_dir):
            if file.step > step:
                file.path.unlink()
        self._has_resumed = True

    def archive_outputs(self) -> None:
        archive_count = len(list(self._run_dir.glob("unsaved-*")))
        archive_dir = self._run_dir / f"unsaved-{archive_count + 1}"
        for name in self._list_outputs():
            archive_dir.mkdir(exist_ok=True)
            shutil.move(self._run_dir / name, archive_dir)
        self._has_resumed = True

    def close_loggers(self) -> None:
        started_loggers = self._started_loggers
        self._started_loggers = None
        if started_loggers:
            started_loggers.close()

    def close(self) -> None:
        try:
            self.record_end(None)
            self.close_loggers()
        finally:
            self._lock.release()

    def _list_outputs(self) -> list[str]:
        return [name for name in _OUTPUT_NAMES if (self._run_dir / name).exists()]
