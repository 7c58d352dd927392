"""The explanation of a step in which most episodes are truncated."""

from collections import Counter

from tensordict import TensorDict

from rlmods.config.schema import Config
from rlmods.config.tasks import TaskSettings
from rlmods.core.batch import Episodes
from rlmods.envs.task_batches import group_rows_by_task


class TruncationMonitor:
    """Reports once for each task that most of its episodes were truncated, and the limit that they reached."""

    def __init__(self, config: Config) -> None:
        root = TaskSettings.from_run(config, {})
        self._unreported = {settings.name: settings for settings in root.list_tasks() or [root]}

    def check_step(self, metrics: dict[str, float], batch: TensorDict) -> list[str]:
        """Return the new notes for the step that has `metrics`, and whose episodes are in `batch`."""
        notes = []
        for name, settings in list(self._unreported.items()):
            fraction = metrics.get(f"tasks/{name}/truncated" if name else "truncated") or 0
            if fraction <= 0.5:
                continue
            rows = batch.filter_non_tensor_data()
            limit = _find_reached_limit(rows[group_rows_by_task(batch).get(name, [])] if name else rows, settings)
            del self._unreported[name]
            notes.append(
                f"{fraction:.0%} of the completions{f' of the task {name}' if name else ''} were truncated, so their "
                f"rewards may not reflect complete answers. Raise {limit}."
            )
        return notes


def _find_reached_limit(batch: TensorDict, settings: TaskSettings) -> str:
    """Return the option, with its value, that ended the most episodes. Dynamic sampling may have removed them all."""
    last_rows = batch[Episodes.from_batch(batch).last_row] if len(batch) else batch
    names = Counter(_identify_limit(row, settings.config) for row in last_rows[last_rows["truncated"]].unbind(0))
    name = names.most_common(1)[0][0] if names else "max_new_tokens"
    if name is None:
        return "max_new_tokens or max_tokens if the model's context allows it, or the limits of the environment"
    return f"{settings.qualify_name(name)} (now {getattr(settings.config, name):g})"


def _identify_limit(row: TensorDict, config: Config) -> str | None:
    turn_count = int(row.get("turns", 1))
    is_action = row["action_mask"]
    last_turn_length = int(row["sampled_tokens"]) if turn_count <= 1 else 0
    if turn_count > 1 and is_action.any():
        last_turn_length = int(is_action.unique_consecutive(return_counts=True)[1][-1 if is_action[-1] else -2])
    # The tokens that close the reasoning at `max_reasoning_tokens` count towards the limit, but are not sampled.
    if config.max_reasoning_tokens and turn_count <= 1 and is_action.any():
        last_turn_length = int(row["attention_mask"].sum() - is_action.int().argmax())
    if last_turn_length >= config.max_new_tokens:
        return "max_new_tokens"
    if config.max_tokens and row["attention_mask"].sum() >= config.max_tokens:
        return "max_tokens"
    if turn_count >= config.max_turns:
        return "max_turns"
    if config.max_seconds:
        return "max_seconds"
    return "max_tokens" if config.max_tokens else None
