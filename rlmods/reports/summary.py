"""Builds the JSON data that the page displays for one run."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TypedDict

from rlmods.reports.configs import FlatConfig, flatten_config
from rlmods.reports.curves import MAX_POINTS, Curve, Timings, build_curves, build_timings
from rlmods.reports.evaluations import Comparison
from rlmods.reports.findings import Finding, diagnose_metrics
from rlmods.reports.groups import GroupView
from rlmods.reports.rollouts import RolloutSample
from rlmods.runs.run_directory import read_config, read_metrics
from rlmods.runs.run_status import RunStatus, read_status
from rlmods.utils.credentials import find_secrets, redact_mapping, replace_secrets

_STATE_NOTES = {
    "running": "The run is in progress, and logged step {step} at {time}. Run rlmods report again for later steps.",
    "interrupted": "The run was interrupted after step {step}.",
    "failed": "The run failed with {error} after step {step}.",
    "unfinished": "The run logged step {step} at {time}, but no end. It was killed or not closed, or this is a copy.",
}


class RunSummary(TypedDict):
    """One element of the array `runs` in the page's scripts."""

    name: str
    state: str
    steps: int
    config: FlatConfig
    curves: dict[str, Curve]
    timings: Timings
    findings: list[Finding]
    notes: list[str]
    groups: Sequence[object]
    """Each has the keys of `GroupView`."""
    comparison: Comparison | None
    tasks: list[str]
    """The tasks and the evaluation sets that `groups` belong to."""
    sampled_row_count: int
    total_row_count: int


def summarize_run(run_dir: Path, name: str, steps: range, token_budget: float) -> RunSummary:
    """Summarize all metrics of a run, and about `token_budget` tokens of its rollouts from `steps`."""
    status = read_status(run_dir)  # It is read first, so that a run that ends meanwhile is not shown as complete.
    records = read_metrics(run_dir)
    last_step = records[-1]["step"]
    config = read_config(run_dir)
    sample = RolloutSample(run_dir, steps, token_budget)
    secrets = find_secrets(config)  # Version 0.1.0 and custom loops may have saved credentials.
    notes = _describe_status(status, run_dir, last_step) + sample.notes
    if not (run_dir / "metrics.jsonl").read_bytes().endswith(b"\n"):
        notes.append(f"The last line of metrics.jsonl is incomplete, so the curves end at step {last_step}.")
    if len(records) > MAX_POINTS:
        notes.append(f"Training curves of over {MAX_POINTS} points show the means of adjacent steps.")
    return RunSummary(
        name=name,
        state=status.state,
        steps=last_step,
        config=flatten_config(redact_mapping(config or {}), status.data_checksums),
        curves=build_curves(records),
        timings=build_timings(records),
        findings=diagnose_metrics(records),
        notes=notes,
        groups=[_redact_group(group, secrets) for group in sample.groups] if secrets else sample.groups,
        comparison=sample.comparison,
        tasks=sorted({group["task"] for group in sample.groups if group["task"]}),
        sampled_row_count=sample.sampled_row_count,
        total_row_count=sample.total_row_count,
    )


def _describe_status(status: RunStatus, run_dir: Path, last_step: int) -> list[str]:
    """Return a note on a run that has not finished, or no note."""
    if status.state not in _STATE_NOTES:
        return []
    modified = datetime.fromtimestamp((run_dir / "metrics.jsonl").stat().st_mtime).astimezone()
    return [_STATE_NOTES[status.state].format(step=last_step, time=f"{modified:%Y-%m-%d %H:%M %Z}", error=status.error)]


def _redact_group(group: GroupView, secrets: set[str]) -> object:
    """Redact `secrets` in a group of rollouts. An episode whose tokens spell one is shown without its tokens."""
    for episode in group["episodes"]:
        text = "".join(token[0] for token in episode["tokens"] or ())
        if any(secret in text for secret in secrets):
            episode["tokens"] = None
    return _redact_strings(group, secrets)


def _redact_strings(value: object, secrets: set[str]) -> object:
    if isinstance(value, dict):
        return {key: _redact_strings(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_strings(item, secrets) for item in value]
    return replace_secrets(value, secrets) if isinstance(value, str) else value
