"""Loggers that copy a run's metrics to TensorBoard, Weights & Biases, MLflow or a CSV file."""

import csv
import json
import secrets
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from rlmods.runs.mlflow_client import MLflowRunClient
from rlmods.runs.run_directory import MetricsRecord, escape_csv_cell, get_numeric_metrics
from rlmods.utils.atomic_files import atomic_file, write_atomically
from rlmods.utils.closeable import Closeable
from rlmods.utils.errors import InputError, check_choice, require_extra

if TYPE_CHECKING:
    from rlmods.runs.samples import EpisodeSample


class Logger(Closeable):
    """The base class of loggers. A logger receives a copy of each record that a `Run` writes to metrics.jsonl.

    Example:
        >>> from rlmods import Logger, Run
        >>> class PrintLogger(Logger):
        ...     def log(self, line):
        ...         print(line)
        >>> with Run("logged-run", logger=PrintLogger()) as run:
        ...     run.log({"loss": 0.5})
        {'step': 1, 'loss': 0.5}
    """

    def start(self, run_dir: Path, config: Mapping[str, object], records: Sequence[MetricsRecord]) -> None:
        """Prepare for logging. A run calls this before the first `log`, and again after it resumes.

        Args:
            run_dir: The run's output directory.
            config: The run's config, with its credentials redacted.
            records: The records up to the step that the run has resumed from. The logger must discard later steps.
        """

    def log(self, line: MetricsRecord) -> None:
        """Log one record. If its "step" equals that of the previous record, it adds metrics to that step."""

    def log_samples(self, samples: Sequence[EpisodeSample], step: int, split: str) -> None:
        """Log at most 16 episodes of `step`. `split` is "train" or "eval"."""


class CSVLogger(Logger):
    """Writes the numeric metrics to metrics.csv. It rewrites the file when a column is added or a row changes."""

    def start(self, run_dir: Path, config: Mapping[str, object], records: Sequence[MetricsRecord]) -> None:
        self._path = run_dir / "metrics.csv"
        self._metrics_by_step = {record["step"]: get_numeric_metrics(record) for record in records}
        self._rewrite_file()

    def log(self, line: MetricsRecord) -> None:
        step = line["step"]
        is_new_step = step not in self._metrics_by_step
        metrics = self._metrics_by_step.setdefault(step, {})
        metrics.update(get_numeric_metrics(line))
        if is_new_step and metrics.keys() <= self._columns.keys():
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerow(self._build_row(step))
        else:
            self._rewrite_file()

    def _rewrite_file(self) -> None:
        self._columns = dict.fromkeys(name for metrics in self._metrics_by_step.values() for name in metrics)
        with atomic_file(self._path) as path, path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["step", *map(escape_csv_cell, self._columns)])
            writer.writerows(map(self._build_row, self._metrics_by_step))

    def _build_row(self, step: int) -> list[float | None]:
        return [step, *map(self._metrics_by_step[step].get, self._columns)]


class TensorBoardLogger(Logger):
    """Writes the numeric metrics as event files in the subdirectory `tensorboard`."""

    def __init__(self) -> None:
        with require_extra("tensorboard"):
            import_module("tensorboard")

    def start(self, run_dir: Path, config: Mapping[str, object], records: Sequence[MetricsRecord]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(run_dir / "tensorboard", ignore_errors=True)
        self._writer = SummaryWriter(run_dir / "tensorboard", purge_step=0, flush_secs=10)
        for record in records:
            self.log(record)

    def log(self, line: MetricsRecord) -> None:
        for name, value in get_numeric_metrics(line).items():
            self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        self._writer.close()


class WandbLogger(Logger):
    """Logs to Weights & Biases.

    W&B cannot delete steps. So a resumed run continues its W&B run only if that was closed at the checkpoint's record,
    which wandb.json stores. Otherwise all records are copied to a new W&B run.
    """

    def __init__(self) -> None:
        with require_extra("wandb"):
            self._wandb = import_module("wandb")
        if self._wandb.setup().settings.mode not in ("offline", "disabled"):
            try:
                self._wandb.login()  # A failure must come before the model is loaded.
            except self._wandb.errors.Error as error:
                raise InputError(f"Cannot log in to W&B: {error}") from error

    def start(self, run_dir: Path, config: Mapping[str, object], records: Sequence[MetricsRecord]) -> None:
        self._state_path = run_dir / "wandb.json"
        self._last_record = records[-1] if records else None
        saved_state = json.loads(self._state_path.read_text(encoding="utf-8")) if self._state_path.exists() else {}
        can_resume = bool(records) and saved_state.get("last") == self._last_record
        self._state_path.unlink(missing_ok=True)
        self._run = self._wandb.init(
            id=saved_state["id"] if can_resume else secrets.token_hex(6),
            name=run_dir.resolve().name,
            dir=run_dir.resolve(),
            resume="allow",
            reinit="create_new",
            # The metadata includes the command line, which may contain a credential.
            settings=self._wandb.Settings(console="off", x_disable_meta=True),
        )
        self._run.config.update(dict(config), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")
        if not can_resume:
            for record in records:
                self._run.log(record)

    def log(self, line: MetricsRecord) -> None:
        self._run.log(line)
        if self._last_record and self._last_record["step"] == line["step"]:
            self._last_record = self._last_record | line
        else:
            self._last_record = dict(line)

    def log_samples(self, samples: Sequence[EpisodeSample], step: int, split: str) -> None:
        reward_names = list(dict.fromkeys(name for sample in samples for name in sample.rewards))
        columns = ["prompt", "completion", "reward", "length", "truncated"]
        if any(sample.task for sample in samples):
            columns.insert(0, "task")
        table = self._wandb.Table(columns=["step", *columns, *(f"rewards/{name}" for name in reward_names)])
        for sample in samples:
            table.add_data(step, *(getattr(sample, name) for name in columns), *map(sample.rewards.get, reward_names))
        self._run.log({"step": step, f"samples/{split}": table})

    def close(self) -> None:
        self._run.finish()
        if self._state_path.with_name("metrics.jsonl").exists():  # Otherwise the run's directory has been removed.
            write_atomically(self._state_path, json.dumps({"id": self._run.id, "last": self._last_record}))


class MLflowLogger(Logger):
    """Logs the config and the numeric metrics to MLflow. A resumed run continues the MLflow run in mlflow.json."""

    def __init__(self) -> None:
        self._client = MLflowRunClient()

    def start(self, run_dir: Path, config: Mapping[str, object], records: Sequence[MetricsRecord]) -> None:
        state_path = run_dir / "mlflow.json"
        saved_id = json.loads(state_path.read_text(encoding="utf-8"))["id"] if records and state_path.exists() else None
        run_id = self._client.open_run(saved_id, run_dir.resolve().name, config, records)
        write_atomically(state_path, json.dumps({"id": run_id}))
        self._outer_exception = sys.exception()  # The run may have been started by an exception handler.

    def log(self, line: MetricsRecord) -> None:
        self._client.queue_record(line)

    def close(self) -> None:
        error = sys.exception()
        if error is None or error is self._outer_exception:
            self._client.close_run("FINISHED")
        else:
            self._client.close_run("FAILED" if isinstance(error, Exception) else "KILLED")


LOGGERS: dict[str, type[Logger]] = {
    "tensorboard": TensorBoardLogger,
    "wandb": WandbLogger,
    "mlflow": MLflowLogger,
    "csv": CSVLogger,
}

type LoggerSpec = str | Logger | Sequence[str | Logger] | None


def split_loggers(spec: LoggerSpec) -> tuple[list[str], list[Logger]]:
    """Return the distinct logger names in `spec`, and its distinct `Logger` objects."""
    if spec is None:
        return [], []
    items = [spec] if isinstance(spec, str) or not isinstance(spec, Sequence) else list(spec)
    for item in items:
        if not isinstance(item, str | Logger):
            raise InputError(f"logger takes {', '.join(LOGGERS)} or an rlmods.Logger instance, not {item!r:.100}.")
    names = dict.fromkeys(item for item in items if isinstance(item, str))
    loggers_by_id = {id(item): item for item in items if isinstance(item, Logger)}
    return list(names), list(loggers_by_id.values())


def build_loggers(spec: LoggerSpec) -> list[Logger]:
    """Return a new logger for each name in `spec`, followed by its `Logger` objects."""
    names, loggers = split_loggers(spec)
    for name in names:
        check_choice("logger", name, LOGGERS)
    return [*(LOGGERS[name]() for name in names), *loggers]
