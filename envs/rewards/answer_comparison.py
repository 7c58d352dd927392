"""Comparison of a final answer with a reference answer: words as text, and maths by equivalence."""

import re
from collections.abc import Callable
from itertools import product

from rlmods.envs.rewards.answer_parsing import MAX_ANSWER_LENGTH, AnswerComponent, Interpretation, parse_answer
from rlmods.envs.rewards.answer_units import are_units_incompatible

type EquivalenceCheck = Callable[[str, str], bool | None]

_CLOCK_TIME = re.compile(r"0?(\d{1,2}:[0-5]\d)")


def compare_answers(reference: str, answer: str, check_equivalence: EquivalenceCheck) -> bool | None:
    """Return whether `answer` and `reference` have equal interpretations.

    The result is None if none is equal and `check_equivalence` returned None for one.
    """
    if len(answer) > MAX_ANSWER_LENGTH:
        return False
    is_equal: bool | None = False
    for interpretations in product(parse_answer(reference), parse_answer(answer)):
        if result := _compare_interpretations(*interpretations, check_equivalence):
            return True
        if result is None:
            is_equal = None
    return is_equal


def _compare_interpretations(
    reference: Interpretation, candidate: Interpretation, check_equivalence: EquivalenceCheck
) -> bool | None:
    if _have_unit_conflict(reference, candidate):
        return False
    if _get_sorted_keys(reference) == _get_sorted_keys(candidate):
        return True
    times = [_CLOCK_TIME.fullmatch(", ".join(_get_sorted_keys(components))) for components in (reference, candidate)]
    if times[0] and times[1]:  # As ratios, 1:15 and 2:30 would be equal.
        return times[0][1] == times[1][1]
    reference_words = [component for component in reference if component.is_text]
    candidate_words = [component for component in candidate if component.is_text]
    if _get_sorted_keys(reference_words) == _get_sorted_keys(candidate_words):
        reference = tuple(component for component in reference if not component.is_text)
        candidate = tuple(component for component in candidate if not component.is_text)
        if _get_sorted_keys(reference) == _get_sorted_keys(candidate):
            return True
    elif (reference_words and candidate_words) or not all(map(_may_be_monomial, reference_words + candidate_words)):
        return False
    if not reference or not candidate:
        return False
    reference_latex = ", ".join(component.value for component in reference)
    candidate_latex = ", ".join(component.value for component in candidate)
    return check_equivalence(reference_latex, candidate_latex)


def _have_unit_conflict(reference: Interpretation, candidate: Interpretation) -> bool:
    """Return whether the units differ. Either side may omit a unit, or some words of it."""
    reference_unit = frozenset().union(*(component.unit for component in reference))
    candidate_unit = frozenset().union(*(component.unit for component in candidate))
    if are_units_incompatible(reference_unit, candidate_unit):
        return True
    if reference_unit != candidate_unit and (
        any(component.may_be_product for component in reference)
        # A completion's "500mg" is a quantity if the reference has no variables.
        or any(component.may_be_product and not re.fullmatch(r"[-\d.]+", component.value) for component in candidate)
    ):
        return True
    reference_pairs = {(component.key, component.unit) for component in reference}
    candidate_pairs = {(component.key, component.unit) for component in candidate}
    return any(
        key == other_key and are_units_incompatible(unit, other_unit)
        for (key, unit), (other_key, other_unit) in product(
            reference_pairs - candidate_pairs, candidate_pairs - reference_pairs
        )
    )


def _may_be_monomial(component: AnswerComponent) -> bool:
    """Return whether `component` may be a product of variables, so that `ab` can equal `a \\cdot b`."""
    return bool(re.fullmatch(r"[A-Za-z](?: ?[A-Za-z]){0,2}", component.value))


def _get_sorted_keys(components: Interpretation | list[AnswerComponent]) -> list[str]:
    return sorted(component.key for component in components)
