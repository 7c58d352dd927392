"""The metrics that the console shows for a step, as lists of fields such as "loss 0.5"."""

import re
from collections.abc import Mapping

from rlmods.runs.run_directory import MetricsRecord

UNSCORED_PREFIX = "reward/unscored/"
"""The prefix of the metric that counts samples without a pass@k reward. The reward's name follows it."""
_UNSCORED_METRIC = re.compile(rf"(?:(?P<set>[\w-]+)/)?{UNSCORED_PREFIX}(?P<reward>.*)", re.DOTALL)
_TASK_METRIC = re.compile(r"tasks/(?P<task>[\w-]+)/(?P<name>.*)", re.DOTALL)
_SET_METRIC = re.compile(
    r"eval/(?!rewards/)(?P<set>[\w-]+)/"
    r"(?P<name>pass@\d+|reward/mean|reward/unscored/.*|loss|accuracy|kl|truncated|episodes/failed)",
    re.DOTALL,
)
_EVAL_METRIC_PREFIXES = ("pass@", "reward/mean", "loss", "accuracy", "kl")
_EPISODE_LABELS = {"reward/mean": "reward", "reply_length": "length", "episode_length": "length"}
_UPDATE_LABELS = {name: name for name in ("loss", "accuracy", "entropy", "kl", "turns", "epoch")}
_WARNING_METRICS = (
    "episodes/failed",
    "reward/missing",
    "prompts/overlong",
    "rows/dropped",
    "rows/truncated",
    "pairs/dropped",
)
"""Counts that are displayed only if they are not zero."""


def format_episode_fields(metrics: Mapping[str, float]) -> list[str]:
    """Return the mean reward, the mean length and the truncated fraction, if `metrics` has them."""
    return _format_values(metrics, _EPISODE_LABELS) + _format_truncation(metrics)


def format_reward_fields(metrics: Mapping[str, float]) -> list[str]:
    """Return each reward component, unweighted."""
    return _format_values(metrics, {name: name for name in metrics if name.startswith("rewards/")})


def format_update_fields(record: MetricsRecord) -> list[str]:
    """Return the main metrics of the update, and the counts of failures that are not zero."""
    return _format_values(record, _UPDATE_LABELS | {name: name for name in _WARNING_METRICS if record.get(name)})


def format_throughput_fields(record: MetricsRecord) -> list[str]:
    """Return the sampled tokens, or else the trained tokens or the frames, per second."""
    if (rate := record.get("perf/sampled_tokens_per_second")) is not None:
        return [f"tokens/s {rate:.0f}"]
    if not (seconds := record.get("time/step")):
        return []
    if record.get("frames"):  # It is the total of all steps, which have equal sizes.
        return [f"frames/s {record['frames'] / record['step'] / seconds:.0f}"]
    return [f"tokens/s {record['tokens'] / seconds:.0f}"] if record.get("tokens") else []


def format_task_lines(record: MetricsRecord) -> list[list[str]]:
    """Return the fields of each task of a mix."""
    return [
        [f"task {task_name}", *format_episode_fields(metrics), *format_reward_fields(metrics)]
        for task_name, metrics in _group_metrics(record, _TASK_METRIC, "task").items()
    ]


def format_evaluation_lines(record: MetricsRecord, names_pass_reward: bool) -> list[list[str]]:
    """Return the fields of the overall evaluation results, and those of each named set.

    The reward behind pass@k is named if `names_pass_reward` is set, or if a sample lacks it.
    """
    if not names_pass_reward:
        record = {name: value for name, value in record.items() if value or UNSCORED_PREFIX not in name}
    overall_metrics = {
        name.removeprefix("eval/"): value
        for name, value in record.items()
        if name.startswith("eval/") and not _SET_METRIC.fullmatch(name)
    }
    lines = [_format_evaluation(overall_metrics, "eval/")]
    for set_name, metrics in _group_metrics(record, _SET_METRIC, "set").items():
        lines.append([f"eval/{set_name}", *_format_evaluation(metrics, "")])
    return [fields for fields in lines if fields]


def describe_pass_reward(metrics: Mapping[str, object]) -> list[str]:
    """Return for each evaluation set a note that names the reward behind pass@k and counts its unscored samples."""
    return [
        f"({match['set'] + ' ' if match['set'] else ''}pass@k reward: {match['reward']}; "
        f"samples without it: {count:.0f})"
        for name, count in metrics.items()
        if (match := _UNSCORED_METRIC.fullmatch(name.removeprefix("eval/")))
    ]


def format_number(value: float) -> str:
    """Return three significant digits, or all integer digits if there are more."""
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"


def _group_metrics(record: MetricsRecord, pattern: re.Pattern[str], group: str) -> dict[str, dict[str, float]]:
    groups: dict[str, dict[str, float]] = {}
    for name, value in record.items():
        if match := pattern.fullmatch(name):
            groups.setdefault(match[group], {})[match["name"]] = value
    return groups


def _format_evaluation(metrics: Mapping[str, float], prefix: str) -> list[str]:
    names = [name for name in metrics if name.startswith(_EVAL_METRIC_PREFIXES)]
    names += ["episodes/failed"] if metrics.get("episodes/failed") else []
    truncation = _format_truncation(metrics, prefix) if metrics.get("truncated") else []
    values = _format_values(metrics, {name: prefix + name for name in names})
    return [*values, *truncation, *describe_pass_reward(metrics)]


def _format_truncation(metrics: Mapping[str, float], prefix: str = "") -> list[str]:
    return [] if metrics.get("truncated") is None else [f"{prefix}truncated {metrics['truncated']:.0%}"]


def _format_values(metrics: Mapping[str, object], labels: Mapping[str, str]) -> list[str]:
    """A callback can log any JSON value under any name, so values other than numbers are omitted."""
    values = {name: metrics.get(name) for name in labels}
    return [
        f"{labels[name]} {format_number(value)}" for name, value in values.items() if isinstance(value, int | float)
    ]
