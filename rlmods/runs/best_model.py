"""The record of the best model of a run, by the metric that `keep_best` names."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from pathlib import Path

from rlmods.runs.run_directory import MetricsRecord, get_numeric_metrics
from rlmods.utils.atomic_files import atomic_directory
from rlmods.utils.errors import InputError, suggest_closest_name

_RESULT_FILE = "best.json"
_MISSPELLING_SIMILARITY = 0.85


def infer_metric_mode(name: str) -> str | None:
    """Return "min" if a lower value of the metric `name` is better, "max" if a higher one is, and None if unknown."""
    if re.search(r"loss($|/)|(^|/)kl$", name):
        return "min"
    return "max" if re.search(r"(reward/mean|accuracy|pass@\d+|rewards/[^/]+)$", name) else None


@dataclass(frozen=True)
class BestResult:
    """The contents of best/best.json."""

    metric: str
    mode: str
    step: int
    value: float


def _resolve_metric_mode(metric: str, mode: str | None) -> str:
    """Return `mode`, or else the mode that the name `metric` implies."""
    if resolved_mode := mode or infer_metric_mode(metric):
        return resolved_mode
    hint = suggest_closest_name(metric, ["eval/pass@1", "eval/reward/mean", "eval/loss", "eval/accuracy"])
    raise InputError(
        f"Cannot infer whether a higher value of keep_best={metric} is better.{hint} "
        "For another metric, set keep_best_mode=max or keep_best_mode=min."
    )


def check_best_metric(metric: str, mode: str | None, can_log_evaluation: bool) -> None:
    """Raise the errors of `keep_best=metric` that need no model. `BestModelKeeper.check_metric` raises the others."""
    _resolve_metric_mode(metric, mode)
    if metric.startswith("eval/") and not can_log_evaluation:
        raise InputError(f"keep_best={metric} needs an evaluation, but the run has none. Set eval_data.")


def read_best_result(best_dir: Path) -> BestResult | None:
    """Return the result of the model in `best_dir`, or None if there is none."""
    path = best_dir / _RESULT_FILE
    try:
        return BestResult(**json.loads(path.read_bytes())) if path.exists() else None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is corrupt: {error}") from error


class BestModelKeeper:
    """Replaces the model in `best_dir` whenever `metric` improves.

    The result is stored with the model, not in checkpoints, so a run that resumes from an earlier step keeps it.

    Args:
        best_dir: The directory of the best model.
        metric: The name of the metric.
        mode: "max" or "min". By default it is inferred from the name.
    """

    def __init__(self, best_dir: Path, metric: str, mode: str | None = None) -> None:
        self.best_dir = best_dir
        self.metric = metric
        self.mode = _resolve_metric_mode(metric, mode)
        saved = read_best_result(best_dir)
        self.result = saved if saved and (saved.metric, saved.mode) == (self.metric, self.mode) else None
        self._is_checked = False

    def save_if_improved(self, record: MetricsRecord, save_model: Callable[[Path], None]) -> None:
        """Call `save_model` if `record` has the best value so far. A tie keeps the earlier model."""
        value = get_numeric_metrics(record).get(self.metric)
        sign = 1 if self.mode == "max" else -1
        if value is None or (self.result and not sign * value > sign * self.result.value):
            return
        result = BestResult(self.metric, self.mode, record["step"], value)
        with atomic_directory(self.best_dir) as directory:
            save_model(directory)
            (directory / _RESULT_FILE).write_text(json.dumps(asdict(result), indent=2) + "\n", encoding="utf-8")
        self.result = result

    def check_metric(self, records: Sequence[MetricsRecord], has_callbacks: bool) -> None:
        """Raise `InputError` as soon as `records` show that the run does not log the metric."""
        if self.result or self._is_checked:
            return
        is_eval_metric = self.metric.startswith("eval/")
        names = {name for record in records for name in record} - {"step", "time/eval"}
        if not any(name.startswith("eval/") == is_eval_metric for name in names):  # No evaluation or no step has ended.
            return
        self._is_checked = True
        if self.metric in names:
            return
        # A callback may log its metric at a later step.
        if not has_callbacks or get_close_matches(self.metric, names, cutoff=_MISSPELLING_SIMILARITY):
            raise InputError(
                f"keep_best={self.metric} is not a metric of this run.{suggest_closest_name(self.metric, names)} "
                f"It logs {', '.join(sorted(names))}."
            )
