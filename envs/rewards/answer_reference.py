"""Extraction and validation of the reference answers in a dataset."""

import re
from numbers import Number

from rlmods.chat.reasoning import strip_reasoning
from rlmods.envs.rewards.answer_extraction import extract_marked_answer
from rlmods.envs.rewards.answer_parsing import MAX_ANSWER_LENGTH, normalize_answer, parse_answer
from rlmods.envs.rewards.invalid_references import InvalidReferenceError

_PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{2,}(?:[,.:]? (?:a )?[A-Za-z]{2,}){2}")
_SHORT_PHRASE = re.compile(r"[A-Za-z'-]++(?: [A-Za-z'-]++){,4}")


def extract_reference(answer: object) -> str:
    """Return the final answer in `answer`: a number, a short phrase, maths, or a solution with a marked answer.

    Raise `InvalidReferenceError` if no completion can be compared with it. This runs on every row before training,
    so it only normalizes the answers that look like prose.
    """
    if isinstance(answer, list | tuple) and len(answer) == 1:  # As in OlympiadBench.
        (answer,) = answer
    if not isinstance(answer, str | Number) or answer != answer or not (text := str(answer).strip()):
        raise InvalidReferenceError(f"MathReward needs text or a number in the column 'answer', not {answer!r:.100}.")
    response = strip_reasoning(text).strip()
    marked_answer = extract_marked_answer(response)
    reference = response if marked_answer is None else marked_answer
    if marked_answer is None and "\\boxed{}" in reference:
        raise _build_error(text, "has no final answer: its \\boxed{} is empty")
    if len(reference) > MAX_ANSWER_LENGTH:
        raise _build_error(text, f"has more than {MAX_ANSWER_LENGTH} characters. Put its final answer in \\boxed{{}}")
    if reference.count("{") - reference.count("\\{") != reference.count("}") - reference.count("\\}"):
        raise _build_error(text, "has unbalanced braces")
    if not re.search(r"\d", reference) and not re.search(r"[^\s.,;?*-]", normalize_answer(reference)):
        raise _build_error(text, "has no final answer")
    if marked_answer is None and _is_prose(reference) and not _SHORT_PHRASE.fullmatch(normalize_answer(reference)):
        raise _build_error(
            text, "is prose. Give the final answer alone or in \\boxed{}, or write \\text{...} to compare it as text"
        )
    return reference


def _is_prose(reference: str) -> bool:
    """Return whether `reference` has three consecutive words that are not a unit, a label or in a text command."""
    if not _PROSE.search(reference) or "\\text" in reference or "\\mbox" in reference:
        return False
    return any(
        _PROSE.search(component.value) for interpretation in parse_answer(reference) for component in interpretation
    )


def _build_error(text: str, cause: str) -> InvalidReferenceError:
    return InvalidReferenceError(f"The reference answer {text!r:.200} in the column 'answer' {cause}.")
