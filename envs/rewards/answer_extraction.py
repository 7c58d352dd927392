"""Extraction of one final answer from a completion. The time is linear in the length of the text."""

import re

from rlmods.envs.rewards.answer_lines import extract_answer_line, extract_statement, remove_hypothetical_answers
from rlmods.envs.rewards.answer_prose import extract_expression

_REASONING_TAG = re.compile(r"<(?P<closing>/)?(?:think|thinking|reasoning)>")
_BOX_START = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{(?!\s*+\})|\s++(?P<unbraced>[^\s${]++))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BOX_PADDING = r"(?:[\s$}]|\\[()\[\], ]|\\q?quad|\\text\{)*+"
_BOX_SEPARATOR = re.compile(rf"(?:{_BOX_PADDING}(?:,|and|or))++{_BOX_PADDING}(?:[a-z](?:_\d)? ?= ?)?")
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE)


def _remove_later_reasoning(response: str) -> str:
    """Remove each further block of reasoning, closed or not, and the text before a closing that has no opening."""
    kept_segments: list[str] = []
    index = 0
    is_open = False
    for tag in _REASONING_TAG.finditer(response):
        if tag["closing"] and not is_open:
            kept_segments.clear()
        elif not is_open:
            kept_segments.append(response[index : tag.start()])
        index = tag.end()
        is_open = not tag["closing"]
    return "\n".join([*kept_segments, "" if is_open else response[index:]])


def extract_final_answer(response: str) -> str:
    """Return the marked answer of a final response. Without a marker, return the last expression."""
    response = _remove_later_reasoning(response).strip()
    marked_answer = extract_marked_answer(response)
    if marked_answer is not None:
        return marked_answer
    return extract_expression(remove_hypothetical_answers(response)) or response


def extract_marked_answer(text: str) -> str | None:
    """Return the content of the last box, answer tag or answer line, or None if `text` has none."""
    answer_end, answer = _find_last_boxes(text)
    tags = list(_ANSWER_TAG.finditer(text))
    if tags and tags[-1].end() > answer_end:
        content = tags[-1][1].strip()
        answer_end = tags[-1].end()
        answer = extract_marked_answer(content) or extract_statement(content)
    line_answer = extract_answer_line(text[answer_end:], follows_answer=answer is not None)
    return answer if line_answer is None else line_answer


def _find_last_boxes(text: str) -> tuple[int, str | None]:
    """Return the end index and content of the last box. Boxes joined by a comma, "and" or "or" form one answer."""
    contents: list[str] = []
    end = 0
    while box := _BOX_START.search(text, end):
        if not _BOX_SEPARATOR.fullmatch(text, end, box.start()):
            contents.clear()
        if box["unbraced"]:
            content = box["unbraced"]
            end = box.end()
        elif (closing_index := _find_closing_brace(text, box.end())) is not None:
            content = text[box.end() : closing_index]
            end = closing_index + 1
        else:
            return len(text), ""
        contents.append(content.strip())
    return end, ", ".join(dict.fromkeys(contents)) if contents else None


def _find_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
