"""Reduces the metrics of a run to the points of its charts."""

import math
from collections.abc import Sequence
from itertools import batched
from statistics import fmean
from typing import TypedDict

from rlmods.runs.run_directory import MetricsRecord, get_numeric_metrics

MAX_POINTS = 500
_PHASES = ("sample", "score", "update", "sync", "eval")


class Curve(TypedDict):
    x: list[int]
    y: list[float]


class Timings(TypedDict):
    """The durations of the phases of a step. Each has a value at all `steps`, so that they can be stacked."""

    steps: list[int]
    seconds: dict[str, list[float]]
    mean_seconds: dict[str, float]


def build_curves(records: Sequence[MetricsRecord]) -> dict[str, Curve]:
    """Return at most `MAX_POINTS` points of each metric. Those of an `eval/` metric are values as they were logged."""
    points_by_metric: dict[str, list[tuple[int, float]]] = {}
    for record in records:
        for metric, value in get_numeric_metrics(record).items():
            points_by_metric.setdefault(metric, []).append((record["step"], value))
    curves = {}
    for metric, points in points_by_metric.items():
        points = select_evenly(points, MAX_POINTS) if metric.startswith("eval/") else _average_points(points)
        curves[metric] = Curve(x=[step for step, _ in points], y=[_round_value(value) for _, value in points])
    return curves


def build_timings(records: Sequence[MetricsRecord]) -> Timings:
    """Return the mean seconds per step of each phase. A step that lacks a phase counts as 0 seconds."""
    step_records = [record for record in records if record["step"] > 0]  # Step 0 is only an evaluation.
    buckets = _split_into_buckets(step_records)
    return Timings(
        steps=[bucket[-1]["step"] for bucket in buckets],
        seconds={
            phase: [_round_value(_sum_seconds(bucket, phase) / len(bucket)) for bucket in buckets] for phase in _PHASES
        },
        mean_seconds={phase: _sum_seconds(records, phase) / max(len(step_records), 1) for phase in _PHASES},
    )


def select_evenly[Item](items: list[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items, with the first and the last."""
    if len(items) <= max_count:
        return items
    return [items[round(index * (len(items) - 1) / (max_count - 1))] for index in range(max_count)]


def _sum_seconds(records: Sequence[MetricsRecord], phase: str) -> float:
    return sum(record.get(f"time/{phase}") or 0 for record in records)


def _average_points(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """Return the means of consecutive values, each at the last of their steps."""
    return [(bucket[-1][0], fmean([value for _, value in bucket])) for bucket in _split_into_buckets(points)]


def _split_into_buckets[Item](items: Sequence[Item]) -> list[tuple[Item, ...]]:
    return list(batched(items, math.ceil(len(items) / MAX_POINTS) or 1, strict=False))


def _round_value(value: float) -> float:
    return float(f"{value:.5g}")
