"""The estimate of a run's remaining time."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from rlmods.runs.run_directory import MetricsRecord

_WINDOW_STEPS = 20


class TimeEstimator:
    """Estimates the remaining time from the wall-clock time of recent steps, including callbacks and checkpoints.

    Only the steps of this process count, since a resumed run may have other devices.

    Args:
        eval_every: The number of steps between evaluations, or None if only the last step is evaluated.
        records: The records that precede the first step. They give the duration of an evaluation.
    """

    def __init__(self, eval_every: int | None, records: Sequence[MetricsRecord]) -> None:
        self._eval_every = eval_every
        self._eval_seconds = next((record["time/eval"] for record in reversed(records) if "time/eval" in record), 0.0)
        self._step_seconds = deque[float](maxlen=_WINDOW_STEPS)
        self._step_count = 0
        self._last_time = time.monotonic()

    def add_step(self, record: MetricsRecord) -> None:
        """Record the step that has just ended."""
        self._step_count += 1
        seconds = time.monotonic() - self._last_time - record.get("time/eval", 0.0)
        if self._step_count == 1:  # A resumed run may have started this step in its earlier process.
            seconds = record.get("time/step", seconds)
        elif self._step_count == 2:  # The first step includes compilation and other warm-up.
            self._step_seconds.clear()
        self._step_seconds.append(seconds)
        self.add_evaluation(record)

    def add_evaluation(self, record: MetricsRecord) -> None:
        """Record the evaluation in `record`, if it has one, and exclude it from the next step's time."""
        self._eval_seconds = record.get("time/eval", self._eval_seconds)
        self._last_time = time.monotonic()

    def estimate_seconds(self, step: int, total_steps: int) -> float:
        """Return the time of the steps and the evaluations after `step`. It requires a call of `add_step`."""
        if step >= total_steps:
            return 0.0
        interval = self._eval_every or total_steps
        evaluation_count = (total_steps - 1) // interval - step // interval + 1
        return (total_steps - step) * fmean(self._step_seconds) + evaluation_count * self._eval_seconds


def format_duration(seconds: float) -> str:
    """Return `seconds` in its two largest units, such as "3m05s" or "2d04h"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02d}h"
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"
