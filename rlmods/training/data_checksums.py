"""The checksums by which a report compares the data of runs, since a config has only a path or a placeholder."""

from collections.abc import Sequence

from rlmods.collectors import Examples
from rlmods.config.task_names import is_evaluation_set_prefix
from rlmods.envs import ChatEnv, MixedEnv
from rlmods.training.evaluation_sets import EvaluationSet


def describe_data(source: ChatEnv | Examples, eval_sets: Sequence[EvaluationSet]) -> dict[str, str]:
    """Return the row count and the checksum of each training and evaluation dataset, by the name of its option."""
    sources: dict[str, ChatEnv | Examples] = {"data": source}
    if isinstance(source, MixedEnv):
        sources = {f"tasks.{name}.data": env for name, env in source.tasks.items()}
    sources |= {_get_option_name(entry): entry.source for entry in eval_sets}
    return {name: _describe_rows(entry) for name, entry in sources.items()}


def _get_option_name(evaluation_set: EvaluationSet) -> str:
    prefix = evaluation_set.settings.prefix
    return prefix + ("data" if is_evaluation_set_prefix(prefix) else "eval_data")


def _describe_rows(source: ChatEnv | Examples) -> str:
    if isinstance(source, Examples):
        return f"{source.rows_description.removeprefix('the ')}, CRC-32 {source.checksum:08x}"
    return f"{len(source):,} rows, CRC-32 {source.get_checksum():08x}"
