"""Selects the same prompts from each evaluation of a run, and compares the first evaluation with the last."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import TypedDict

from rlmods.reports.groups import compute_return, get_prompt_key
from rlmods.reports.rollout_files import Rows, count_page_tokens, group_rows

type PromptKey = tuple[str | None, int]
"""The name of an evaluation set, and the index of a prompt."""
type Evaluation = Mapping[PromptKey, Rows]

_REWARD_TOLERANCE = 1e-6
"""The relative difference below which two mean rewards are equal. Rewards are saved as float32."""


class SetComparison(TypedDict):
    """Statistics over all prompts of an evaluation set that have a reward in both evaluations."""

    name: str | None
    before: float
    after: float
    improved_count: int
    regressed_count: int
    unchanged_count: int


class Comparison(TypedDict):
    """The JSON data of the section "Before and after"."""

    first_step: int
    last_step: int
    sets: list[SetComparison]


def index_by_prompt(groups: Iterable[Rows]) -> Evaluation:
    evaluation: dict[PromptKey, Rows] = {}
    for rows in groups:
        evaluation.setdefault(get_prompt_key(rows), []).extend(rows)
    return evaluation


def select_prompts(evaluations: Sequence[Evaluation], token_budget: float) -> list[PromptKey]:
    """Return prompts whose groups in all `evaluations` have about `token_budget` tokens, and at least one per set.

    The order is pseudorandom and independent of the rewards, so runs with the same data show the same prompts.
    """
    keys_by_set: dict[str | None, list[PromptKey]] = {}
    all_keys = dict.fromkeys(key for evaluation in evaluations for key in evaluation)
    for key in sorted(all_keys, key=lambda key: zlib.crc32(repr(key).encode())):
        keys_by_set.setdefault(key[0], []).append(key)
    selected: list[PromptKey] = []
    for key in (key for keys in zip_longest(*keys_by_set.values()) for key in keys if key):
        if token_budget <= 0 and len(selected) >= len(keys_by_set):
            break
        token_budget -= sum(count_page_tokens(evaluation.get(key, [])) for evaluation in evaluations)
        selected.append(key)
    return selected


def compare_evaluations(first: Evaluation, last: Evaluation) -> list[SetComparison]:
    """Compare the mean reward of each prompt in `first` with that in `last`."""
    pairs_by_set: dict[str | None, list[tuple[float, float]]] = {}
    for key, rows in first.items():
        before = _compute_mean_return(rows)
        after = _compute_mean_return(last.get(key, []))
        if before is not None and after is not None:
            pairs_by_set.setdefault(key[0], []).append((before, after))
    return [_compare_set(name, pairs) for name, pairs in pairs_by_set.items()]


def _compare_set(name: str | None, pairs: Sequence[tuple[float, float]]) -> SetComparison:
    changes = [after - before for before, after in pairs if abs(after - before) > _REWARD_TOLERANCE * abs(before)]
    return SetComparison(
        name=name,
        before=fmean(before for before, _ in pairs),
        after=fmean(after for _, after in pairs),
        improved_count=sum(change > 0 for change in changes),
        regressed_count=sum(change < 0 for change in changes),
        unchanged_count=len(pairs) - len(changes),
    )


def _compute_mean_return(rows: Rows) -> float | None:
    returns = [value for value in map(compute_return, group_rows(rows, "episode_id")) if value is not None]
    return fmean(returns) if returns else None
