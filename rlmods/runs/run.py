"""`Run` logs the metrics and rollouts of a training loop, and saves and loads its checkpoints."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tensordict import TensorDict

from rlmods.config.data_options import DEFAULT_LOG_SAMPLES_EVERY
from rlmods.core.protocols import Stateful
from rlmods.distributed.process_group import get_launcher_rank
from rlmods.runs.checkpoints import get_latest_step, list_checkpoints, read_manifest
from rlmods.runs.loggers import LoggerSpec, build_loggers
from rlmods.runs.metrics_file import build_record, serialize_record
from rlmods.runs.run_directory import MetricsRecord, read_config, read_metrics
from rlmods.runs.samples import EpisodeSample, select_samples
from rlmods.runs.writers import MainRankWriter, OtherRankWriter, RunWriter
from rlmods.utils.closeable import Closeable
from rlmods.utils.credentials import redact_mapping
from rlmods.utils.errors import InputError, check_at_least

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Run(Closeable):
    """Logs and checkpoints a training loop.

    It writes to a directory that already contains a run only after `resume`. Under torchrun, every rank makes the same
    calls. Rank 0 writes all files except the other ranks' random states.

    Args:
        output_dir: The directory to write to. It is created and locked by `open` or the first write.
        config: Saved as config.yaml, with its credentials redacted.
        keep_checkpoints: How many of the latest checkpoints to keep.
        logger: "tensorboard", "wandb", "mlflow", "csv", a `Logger`, or a list of those.
        log_samples_every: The number of steps between the samples that the loggers receive. 0 disables them.

    Attributes:
        folder: The path of `output_dir`.
        step: The last step logged.
        metrics: The records of metrics.jsonl, one for each step logged.

    Example:
        >>> import torch
        >>> from rlmods import Run
        >>> model = torch.nn.Linear(1, 1)
        >>> with Run("example-run") as run:
        ...     run.log({"loss": 0.5})
        ...     print(run.save(model=model))
        ...     run.log({"loss": 0.25})
        example-run/checkpoints/step-000001
        >>> with Run("example-run") as run:
        ...     print(run.resume(model=model), run.metrics)
        1 [{'step': 1, 'loss': 0.5}]
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        config: Mapping[str, object] | None = None,
        keep_checkpoints: int = 2,
        logger: LoggerSpec = None,
        log_samples_every: int = DEFAULT_LOG_SAMPLES_EVERY,
    ) -> None:
        check_at_least(0, log_samples_every=log_samples_every)
        check_at_least(1, keep_checkpoints=keep_checkpoints)
        self.folder = Path(output_dir).expanduser()
        self.keep_checkpoints = keep_checkpoints
        self.config = None if config is None else redact_mapping(config)
        self.log_samples_every = log_samples_every
        self.step = 0
        self.metrics: list[MetricsRecord] = []
        self._logged_record: MetricsRecord | None = None
        """Within `extend_last_step`, the last record as the file and the loggers have it."""
        self._has_logged_samples = False
        self._latest_samples: dict[str, list[EpisodeSample]] = {}
        loggers = build_loggers(logger)
        self._sample_loggers = [] if get_launcher_rank() else loggers
        self._writer: RunWriter
        if rank := get_launcher_rank():
            self._writer = OtherRankWriter(self.folder, rank)
        else:
            self._writer = MainRankWriter(self.folder, self.config, self.metrics, loggers)

    def open(self, resume: bool = False) -> Self:
        """Lock the output directory now instead of at the first write, so that a conflict is detected early.

        Args:
            resume: Whether the directory may already contain a run.
        """
        self._writer.open(resume)
        return self

    def log(self, metrics: Mapping[str, object], rollouts: TensorDict | None = None, step: int | None = None) -> None:
        """Append a record to metrics.jsonl, and pass it to the loggers.

        Args:
            metrics: JSON values, tensors or arrays by name. A scalar that is not finite is written as null.
            rollouts: A batch to save as rollouts/step-<step>.jsonl, and to pass to `log_samples`.
            step: The step of the record. By default, the last step plus 1.
        """
        if self._logged_record is not None:
            if rollouts is not None or step not in (None, self.step):
                raise InputError(
                    f"In a callback, run.log adds metrics to step {self.step}. It takes no rollouts and no other step."
                )
            self.update_last_record(metrics)
            return
        step = self.step + 1 if step is None else step
        if rollouts is not None:
            self.save_rollouts(rollouts, step)
        record = build_record(step, metrics)
        self._writer.append_record(record)
        self.step = step
        self.metrics.append(record)
        self._writer.notify_loggers(record)
        if rollouts is not None:
            self.log_samples(rollouts, step)

    def log_samples(self, batch: TensorDict, step: int, split: str = "train") -> None:
        """Pass a few episodes of `batch` to the loggers, if they are due.

        Args:
            batch: A collected batch.
            step: The step that sampled it.
            split: "train", which is due at the first call and every `log_samples_every` steps, or "eval".
        """
        if not self.log_samples_every:
            return
        if split == "train":
            if self._has_logged_samples and step % self.log_samples_every:
                return
            self._has_logged_samples = True
        if samples := select_samples(batch):
            self._latest_samples[split] = samples
            self._writer.start()
            for logger in self._sample_loggers:
                logger.log_samples(samples, step, split)

    def pop_samples(self, split: str) -> list[EpisodeSample]:
        """Return the episodes that `log_samples` last selected for `split`, or an empty list if called again."""
        return self._latest_samples.pop(split, [])

    def update_last_record(self, metrics: Mapping[str, object]) -> None:
        """Add `metrics` to the record of the last step logged."""
        self._writer.start()
        update = build_record(self.step, self._pop_record_changes() | dict(metrics))
        serialize_record(update)  # A value that is not JSON must raise before it enters the record.
        self.metrics[-1] |= update
        if self._logged_record is not None:
            self._logged_record |= update
        self._writer.rewrite_last_record()
        self._writer.notify_loggers(update)

    @contextmanager
    def extend_last_step(self) -> Iterator[MetricsRecord]:
        """Yield the last record, and log what the block sets in it. Within the block, `log` adds to that record."""
        self._logged_record = dict(self.metrics[-1])
        try:
            yield self.metrics[-1]
        finally:
            changes = self._pop_record_changes()
            self._logged_record = None
            if changes:
                self.update_last_record(changes)

    def check_directory(self) -> None:
        """Raise `InputError` if the directory that this run has locked was removed, moved or replaced."""
        self._writer.check_directory()

    def save_rollouts(self, batch: TensorDict, step: int, prefix: str = "step") -> None:
        """Write `batch` to rollouts/<prefix>-<step>.jsonl. `prefix` is "step" for training or "eval" for evaluation."""
        self._writer.save_rollouts(batch, step, prefix)

    def save_kernels(self, kernels: Mapping[str, str]) -> None:
        """Write kernels.json, which maps the name of each kernel to the implementation that the run uses."""
        self._writer.save_kernels(kernels)

    def set_data_checksums(self, checksums: Mapping[str, str]) -> None:
        """Set a text that identifies each dataset, by name, for reports to compare. Call it before the first write."""
        self._writer.set_data_checksums(checksums)

    def save_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Write `tokenizer` together with the next rollouts, so that a report can display their tokens."""
        self._writer.set_tokenizer(tokenizer)

    def save(self, **components: Stateful) -> Path | None:
        """Save a checkpoint of `components` and the global random state, for the last step logged.

        Returns:
            The checkpoint's directory on rank 0, and None on other ranks.
        """
        return self._writer.save_checkpoint(self.step, components, self.keep_checkpoints)

    def resume(self, **components: Stateful) -> int:
        """Load the latest checkpoint into `components`, and delete the metrics and rollouts of later steps.

        If there is no checkpoint, the outputs of an earlier run are moved to the subdirectory `unsaved-<n>`.

        Returns:
            The checkpoint's step, or 0 if there is no checkpoint.
        """
        self.open(resume=True)
        self._writer.close_loggers()
        if checkpoints := list_checkpoints(self.folder):
            self._rollback_to_step(self._writer.load_checkpoint(checkpoints[-1], components))
        elif self._writer.has_started:  # The outputs are from this object, whose components have lost their state.
            self._rollback_to_step(0)
        elif (self.folder / "model").exists():
            raise InputError(f"{self.folder} contains a finished model but no checkpoint, so it cannot be resumed.")
        else:
            self._writer.archive_outputs()
        return self.step

    def read_checkpoint_config(self) -> dict[str, Any] | None:
        """Return the config that the latest checkpoint was saved with, or None if there is no checkpoint."""
        return read_config(self.folder) if self.get_checkpoint_step() else None

    def get_checkpoint_step(self) -> int:
        """Return the step of the latest checkpoint, or 0 if there is none."""
        return get_latest_step(self.folder)

    def list_checkpoint_components(self) -> list[str]:
        """Return the names of the components in the latest checkpoint."""
        checkpoints = list_checkpoints(self.folder)
        return read_manifest(checkpoints[-1])["parts"] if checkpoints else []

    def close(self) -> None:
        """Close the loggers and unlock the directory. Remove it if this run created it and wrote nothing."""
        self._writer.close()

    def __exit__(self, *exc_info: object) -> None:
        _, error, _ = exc_info
        self._writer.record_end(error if isinstance(error, BaseException) else None)
        self.close()

    def _pop_record_changes(self) -> MetricsRecord:
        """Return what has been set in the record of `extend_last_step`, and reset that record to what was logged."""
        logged = self._logged_record
        if logged is None:
            return {}
        record = self.metrics[-1]
        changes = {name: value for name, value in record.items() if name not in logged or logged[name] is not value}
        record.clear()
        record.update(logged)
        return changes

    def _rollback_to_step(self, step: int) -> None:
        # The assignment is in place, since the writer shares this list.
        self.metrics[:] = [record for record in read_metrics(self.folder) if record["step"] <= step]
        self.step = step
        self._writer.rollback_to_step(step)
