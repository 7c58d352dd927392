"""The connection to an MLflow tracking store, and the conversion of records to MLflow's entities."""

import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from tempfile import gettempdir
from typing import TYPE_CHECKING

from filelock import FileLock

from rlmods.runs.run_directory import MetricsRecord, get_numeric_metrics
from rlmods.utils.errors import InputError, require_extra
from rlmods.utils.terminal import sanitize_text

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DEFAULT_EXPERIMENT = "rlmods"
_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # By default an unreachable server is reported after minutes.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # The URL may contain a password.
}
_MAX_NAME_LENGTH = 250
_MAX_VALUE_LENGTH = 6000


class MLflowRunClient:
    """Writes one run to the store that MLflow's settings name. The constructor checks the connection."""

    def __init__(self) -> None:
        for name, value in _ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        with require_extra("mlflow"):
            import mlflow
        uri = mlflow.get_tracking_uri()
        # Parallel trials of a sweep would corrupt a new database, by creating its tables at the same time.
        lock_name = f"rlmods-mlflow-{os.getuid()}.lock"
        try:
            with FileLock(Path(gettempdir(), lock_name)):
                self._client = mlflow.MlflowClient()
                self._experiment_id = _get_experiment_id(self._client)
        except Exception as error:  # Each database driver has its own exception classes.
            raise InputError(f"Cannot use the MLflow store {uri}: {error}") from None
        self._pending_records: list[tuple[MetricsRecord, int]] = []
        self._has_warned = False

    def open_run(
        self, run_id: str | None, name: str, config: Mapping[str, object], records: Sequence[MetricsRecord]
    ) -> str:
        """Continue the run `run_id` if the store has it, or else create one. Queue the `records` that it lacks."""
        from mlflow import MlflowException
        from mlflow.entities import Param, RunTag

        run = None
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        if run is None or run.info.lifecycle_stage != "active":
            run = self._client.create_run(self._experiment_id, run_name=name)
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        values = dict(_flatten_config(config))
        saved_values = run.data.params
        # A parameter is immutable, so a tag has the value with which the run was last resumed.
        tags = {to_mlflow_name(f"resumed.{key}"): key for key in saved_values.keys() & values.keys()}
        self._client.log_batch(
            self._run_id,
            params=[Param(key, value) for key, value in values.items() if key not in saved_values],
            tags=[
                RunTag(tag, values[key])
                for tag, key in tags.items()
                if run.data.tags.get(tag, saved_values[key]) != values[key]
            ],
        )
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="mlflow")
        self._request: Future[None] | None = None
        last_step = run.data.metrics.get("step", -1)
        for record in records:
            if record["step"] > last_step:
                self.queue_record(record)
        return self._run_id

    def queue_record(self, record: MetricsRecord) -> None:
        """Send `record` in a thread, so that a slow server does not delay training."""
        self._pending_records.append((dict(record), time.time_ns() // 1_000_000))
        if self._request is None or self._request.done():
            self._request = self._executor.submit(self._send_pending_records)

    def close_run(self, status: str) -> None:
        """Send the queued records, and set the run's `status`."""
        self._executor.shutdown()
        self._has_warned = False
        self._send_pending_records(status)
        self._pending_records.clear()

    def _send_pending_records(self, status: str | None = None) -> None:
        """After a failure the records stay queued, and the next call sends them."""
        from mlflow import MlflowException
        from mlflow.entities import Metric

        try:
            while records := self._pending_records[:]:
                metrics = [
                    Metric(to_mlflow_name(name), float(value), timestamp, record["step"])
                    for record, timestamp in records
                    for name, value in (get_numeric_metrics(record) | {"step": record["step"]}).items()
                ]
                self._client.log_batch(self._run_id, metrics=metrics)
                del self._pending_records[: len(records)]
            if status:
                self._client.set_terminated(self._run_id, status)
        except MlflowException as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"MLflow has not received the latest metrics, which metrics.jsonl has: {error}"
                warnings.warn(sanitize_text(message), stacklevel=1)


def to_mlflow_name(name: str) -> str:
    """Return `name` as a normalized relative path of the characters that MLflow allows: `pass@1` is `pass_at_1`."""
    segments = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:_MAX_NAME_LENGTH].split("/")
    path = "/".join(re.sub(r"^\.", "_", segment) for segment in segments if segment)
    return path or "_"


def _get_experiment_id(client: MlflowClient) -> str:
    from mlflow import MlflowException

    if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        experiment = client.get_experiment(experiment_id)
    else:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_EXPERIMENT)
        try:
            experiment = client.get_experiment_by_name(name) or client.get_experiment(client.create_experiment(name))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return _get_experiment_id(client)  # A run on another machine has just created it.
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment {experiment.name!r} is deleted. Set MLFLOW_EXPERIMENT_NAME.")
    return experiment.experiment_id


def _flatten_config(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten_config(value, f"{prefix}{name}.")
        else:
            yield to_mlflow_name(f"{prefix}{name}"), str(value)[:_MAX_VALUE_LENGTH]
