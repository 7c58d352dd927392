"""Metrics of sampled episodes."""

import math
from statistics import fmean

from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Episodes, compute_episode_returns, get_failed_episodes, group_rows_by_id
from rlmods.envs.task_batches import group_rows_by_task


def summarize(batch: TensorDict) -> dict[str, float]:
    """Return the metrics of a collected batch, most of which are means over its episodes.

    Missing rewards are excluded, and counted in `reward/missing`. A mean over no values is omitted.
    A task mix also has each task's metrics as `tasks/<name>/...`. Its `rewards/<name>` are only there, since two
    tasks may have different rewards of the same name.
    """
    metrics = _summarize_rows(batch)
    rows_by_task = group_rows_by_task(batch)
    if not rows_by_task:
        return metrics
    metrics = {name: value for name, value in metrics.items() if not name.startswith("rewards/")}
    tensors = batch.filter_non_tensor_data()
    for task_name, row_indices in sorted(rows_by_task.items()):
        rows = tensors[row_indices]
        task_metrics = {"prompts": float(len(rows["group_id"].unique()))} | _summarize_rows(rows)
        metrics |= {f"tasks/{task_name}/{name}": value for name, value in task_metrics.items()}
    return metrics


def _summarize_rows(batch: TensorDict) -> dict[str, float]:
    episodes = Episodes.from_batch(batch)
    returns = compute_episode_returns(batch)
    valid_returns = returns[~returns.isnan()]
    reward_components = batch.get("rewards", {})
    metrics = {
        "reward/mean": valid_returns.mean(),
        "reward/std": valid_returns.std() if len(valid_returns) > 1 else valid_returns.mean() * 0,
        "reward/missing": len(returns) - len(valid_returns),
        **{f"rewards/{name}": values[episodes.last_row].nanmean() for name, values in reward_components.items()},
        "truncated": batch["truncated"][episodes.last_row].double().mean(),
        "episodes/failed": get_failed_episodes(batch).sum(),
        "reply_length": episodes.sum(batch["action_mask"].sum(1)).double().mean(),
        "tokens_sampled": batch["action_mask"].sum(),
        # The mean negative log-prob of the sampled tokens estimates the entropy without a pass over the vocabulary.
        "entropy": batch["sample_log_probs"][batch["action_mask"]].mean().abs(),  # Negating would give -0.0 for 0.
    }
    metrics |= {name: values[episodes.last_row].double().nanmean() for name, values in batch.get("metrics", {}).items()}
    if "group_id" in batch:
        groups = group_rows_by_id(batch["group_id"][episodes.last_row])
        if len(groups) < len(returns):
            metrics["groups/no_signal"] = fmean(not has_distinct_values(returns[group]) for group in groups)
    if "turns" in batch and batch["turns"].max() > 1:
        metrics["turns"] = batch["turns"][episodes.last_row].double().mean()
    return {name: float(value) for name, value in metrics.items() if not math.isnan(value)}


def has_distinct_values(values: Tensor) -> bool:
    """Return whether `values` has at least two different values that are not NaN."""
    return len(values[~values.isnan()].unique()) > 1
