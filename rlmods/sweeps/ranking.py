"""The results of a sweep: a ranked table of its trials, and the config of the best trial."""

import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import yaml
from rich.console import Console
from rich.table import Table

from rlmods.config.options import serialize_options
from rlmods.runs.run_directory import MetricsRecord, escape_csv_cell, generate_output_dir, read_config, read_metrics
from rlmods.sweeps.metric import SweepMetric, get_metric_history
from rlmods.utils.atomic_files import write_atomically
from rlmods.utils.errors import InputError, suggest_closest_name
from rlmods.utils.terminal import print_sanitized, sanitize_text


@dataclass
class TrialResult:
    """How a trial ended. Credentials in `values` and `error` are redacted.

    Attributes:
        run_dir: The trial's output directory.
        values: The trial's values of the swept options.
        error: The error message, if the trial failed.
        was_stopped: Whether early stopping or an interrupt ended the trial.
    """

    run_dir: Path
    values: dict[str, object]
    error: str | None = None
    was_stopped: bool = False

    def __post_init__(self) -> None:
        self.values = serialize_options(self.values)
        self.error = self.error and sanitize_text(self.error)


@dataclass
class _ScoredTrial:
    """A trial with the last value of the sweep's metric. `error` also reports a missing or non-finite value."""

    result: TrialResult
    step: int
    value: float
    error: str | None

    @property
    def state(self) -> str:
        if self.error:
            return f"failed: {self.error}"
        return "stopped early" if self.result.was_stopped else "finished"


@dataclass
class Ranking:
    """Collects the results of a sweep's trials, and ranks them.

    Attributes:
        sweep_dir: The directory that contains the trials' directories.
        metric: The metric that ranks the trials.
        options: The options that all trials share.
        results: One entry for each trial that has started.
        was_interrupted: Whether Ctrl-C ended the sweep.
    """

    sweep_dir: Path
    metric: SweepMetric
    options: dict[str, object]
    results: list[TrialResult] = field(default_factory=list)
    was_interrupted: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, object], metric: SweepMetric) -> Self:
        """Return an empty ranking. Raise `InputError` if the option `output_dir` names an existing sweep."""
        sweep_dir = Path(str(options.get("output_dir") or generate_output_dir("sweeps"))).expanduser().resolve()
        if sweep_dir.is_file() or any(sweep_dir.glob("trial-*")):
            raise InputError(f"{sweep_dir} already contains a sweep. Choose another output_dir.")
        return cls(sweep_dir, metric, dict(options))

    def report_results(self) -> None:
        """Print the ranked table, and write ranking.csv and best.yaml.

        Raises:
            KeyboardInterrupt: If the sweep was interrupted. best.yaml is not written then.
            InputError: If no trial has a value of the metric.
        """
        if not self.results:
            raise KeyboardInterrupt if self.was_interrupted else InputError("No trial ran.")
        metric_name, trials = self._rank_trials()
        rows = [_build_row(rank, trial, metric_name) for rank, trial in enumerate(trials, start=1)]
        _write_csv(self.sweep_dir / "ranking.csv", rows)
        _print_table(rows)
        if self.was_interrupted:
            print("The sweep was interrupted, so the ranking is incomplete.")
            raise KeyboardInterrupt
        best = trials[0]
        if best.error:
            raise InputError(f"No trial has a result. {best.result.run_dir.with_suffix('.log')}: {best.state}")
        self._save_best_config(best.result)

    def _rank_trials(self) -> tuple[str, list[_ScoredTrial]]:
        """Return the metric's name, and the trials from best to worst.

        Finished trials precede stopped ones, since a value at an earlier step is not comparable.
        """
        trial_records = [read_metrics(result.run_dir) for result in self.results]
        metric_name = self.metric.select_name(chain.from_iterable(trial_records))
        trials = [
            _score_trial(result, records, metric_name)
            for result, records in zip(self.results, trial_records, strict=True)
        ]
        sign = self.metric.get_sign(metric_name)
        trials.sort(key=lambda trial: (bool(trial.error), trial.result.was_stopped, -sign * trial.value))
        return metric_name, trials

    def _save_best_config(self, best: TrialResult) -> None:
        config = serialize_options(read_config(best.run_dir) or self.options | best.values)
        config.pop("output_dir", None)
        path = self.sweep_dir / "best.yaml"
        write_atomically(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        overrides = " ".join(f"{name}={value}" for name, value in best.values.items())
        print_sanitized(f"The best trial is {best.run_dir}, with {overrides}")
        print(f"Its config is in {path}")


def _score_trial(result: TrialResult, records: Sequence[MetricsRecord], metric_name: str) -> _ScoredTrial:
    history = get_metric_history(records, metric_name)
    step, value = history[-1] if history else (0, math.nan)
    if result.error or not math.isnan(value):
        return _ScoredTrial(result, step, value, result.error)
    if history:
        return _ScoredTrial(result, step, value, f"The last value of {metric_name} is not finite.")
    hint = suggest_closest_name(metric_name, {name for record in records for name in record})
    error = f"The trial logged no {metric_name!r}.{hint or ' Set `metric` in the sweep file to another metric.'}"
    return _ScoredTrial(result, step, value, error)


def _build_row(rank: int, trial: _ScoredTrial, metric_name: str) -> dict[str, object]:
    return {
        "rank": rank,
        "trial": trial.result.run_dir.name,
        metric_name: trial.value,
        "step": trial.step,
        **trial.result.values,
        "state": trial.state,
    }


def _write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_cell, rows[0]))
        writer.writerows(map(escape_csv_cell, row.values()) for row in rows)


def _print_table(rows: Sequence[Mapping[str, object]]) -> None:
    table = Table(*rows[0], box=None)
    for row in rows:
        table.add_row(
            *(f"{cell:.4g}" if isinstance(cell, float) else sanitize_text(str(cell)) for cell in row.values())
        )
    Console(markup=False, highlight=False, emoji=False, width=200).print(table)
