"""Extraction of the answer from lines such as "The answer is 5". The time is linear in the length of the text."""

import re

from rlmods.envs.rewards.answer_prose import MATH_SPAN, extract_expression

_MARKER = re.compile(
    r"""(?i:\banswer[*"]*+(?:(?P<verb>\ is\b(?!\ n(?:ot|ever)\b))\**+\ ?:?|\ ?[:=])
        | ^[\#*\ ]*+(?:final\ )?answer\**+$)[\s*]*+(?=\S)
    | ^A:\ (?=.*+\s*+\Z)
    # GSM8K's marker. "#### 1. Add them" and "#### Step 1" are Markdown headings.
    | (?<!\#)\#{4}[ \t]*+(?!\d++[.):][ \t]++[\w*])(?=[-+$(.]*+[\d\\]|[^\s\#]++\s*+\Z)""",
    re.VERBOSE | re.MULTILINE,
)
# A sentence about an answer that the completion mentions but does not assert.
_HYPOTHETICAL_ANSWER = re.compile(
    r"""\b(?:(?:if|whether|unless|suppos(?:e|ing)|assum(?:e|ing)|(?:might|may|could|not|n't)\ (?:think|say|guess|mean))
        (?:\ that)?\ (?:the|our|my)(?:\ final|\ correct)?
        | wrong|incorrect|tempting|naive|mistaken|previous|earlier)
    \ answer(?:\ (?:is|was|were|would\ be)\b|:)(?:(?![.!?](?:\s|\Z)|,\ but\b|;)[^\n])*+""",
    re.VERBOSE | re.IGNORECASE,
)
_PREFIX_LENGTH = 80
# The text before a marker that asserts an answer, and so may replace an earlier box.
_ASSERTION_PREFIX = re.compile(
    r"""(?:(?:\n|[.!?$\]}]\ |["{])(?:(?:no|wait|actually|oops|sorry|correction)[,:]?\ )*+
        | \b(?:so|thus|therefore|hence|but),?\ )
    [\#*\ ]*+(?:(?:the|my|our)\ )?(?:(?:final|correct|corrected|right|actual)\ )?\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_CLAUSE = re.compile(
    rf"""(?:(?![.!?](?:\s|\Z)|,?\ \(?(?:because|since|which|where|as|so|but)\b)
    (?:{MATH_SPAN} | [ap]\.m\. | (?<![^\s(])[A-J]\.\ (?=\d) | [^\n]))*+""",
    re.VERBOSE | re.DOTALL,
)
_MATH_START = re.compile(r"(?:negative |minus )?[-+(\[.]*+[\d$\\]|[a-z] ?=")
_CHOICE_START = re.compile(r"\(?[A-J][).:]")
_REMARK = re.compile(r"(?:correct|right|wrong|incorrect|consistent|reasonable|valid|unique)\b")
_LIST_ITEM = re.compile(r"(?:(?<=\n)|(?<=\n\*\*))(?:\d{1,2}[.)]|-) ++\S|(?i:step) \d")
_METHOD_START = re.compile(r"(?:found|obtained|calculated|computed|determined|derived|as follows)\b")
_INTRODUCTION = re.compile(r"(?i:let|first|to|we|i|here|sure|okay|ok|alright|certainly|of course)\b(?=.)|.*:\**$")
_CONCLUSION = re.compile(r"=|\b(?:So|[Tt]herefore|[Tt]hus|[Hh]ence|Finally|In total)\b")
_EXPLANATION_START = re.compile(
    r"(?:\n|[.!] )[#*( ]*+(?:Explanation|Note|Check|Verif|Reason|Justification|Why|(?:Th(?:is|at) is b|B)ecause)"
)
_INEXACT_START = re.compile(
    r"(?:at (?:least|most)|(?:no )?(?:more|less|greater|fewer|larger|smaller) than|over|under|above|below|up to"
    r"|between|twice|half|(?:different|anything) \w++) "
)
_BOLD_VALUE = re.compile(r"\*\*([-$\\]*+\d[^*]*+)\*\*")


def remove_hypothetical_answers(text: str) -> str:
    """Remove remarks such as "a common wrong answer is 7" and "if the answer is 6, ..."."""
    return _HYPOTHETICAL_ANSWER.sub("", text)


def extract_answer_line(text: str, *, follows_answer: bool) -> str | None:
    """Return the answer of the last answer line in `text`, or None.

    If `text` follows a box or tag (`follows_answer`), only a line that asserts a mathematical answer counts.
    """
    text = remove_hypothetical_answers(text)
    for marker in reversed(list(_MARKER.finditer(text))):
        if not follows_answer:
            if not _REMARK.match(text, marker.end()):
                return _extract_after_marker(text, marker)
        elif _is_correction(text, marker):
            return extract_statement(_get_clause(text, marker.end()))
    return None


def extract_statement(text: str) -> str:
    """Return the answer in a statement such as "5 apples in 3 days", "Tom has 5 apples" or "June 20"."""
    text = re.sub(r"^(?i:option|choice) (?=\(?[A-J]\b)", "", text)
    if _CHOICE_START.match(text) or _INEXACT_START.match(text) or re.fullmatch(r"[A-Z][a-z]++ \d++", text):
        return text
    if boolean_answer := re.match(r"(?i:(yes|no|true|false))\**+,(?! (?i:yes|no|true|false)\b)", text):
        return boolean_answer[1]
    prefer_first = bool(_MATH_START.match(text)) and "\n" not in text
    if not prefer_first and len(bold_values := _BOLD_VALUE.findall(text)) == 1 and " or " not in text:
        preceding_text = text[: text.index(f"**{bold_values[0]}**")]
        if extract_expression(f"{preceding_text}{bold_values[0]}") == extract_expression(bold_values[0]):
            text = bold_values[0]
    return extract_expression(text, prefer_first=prefer_first) or text


def _is_correction(text: str, marker: re.Match[str]) -> bool:
    """Return whether `marker` asserts a mathematical answer, which replaces an earlier box or tag."""
    if not _MATH_START.match(text, marker.end()) or _LIST_ITEM.match(text, marker.end()):
        return False
    return not marker[0].lower().startswith("answer") or bool(_ASSERTION_PREFIX.search(_get_prefix(text, marker)))


def _extract_after_marker(text: str, marker: re.Match[str]) -> str:
    """Return the answer in the clause after `marker`, or the last one of the worked solution that it introduces."""
    clause = _get_clause(text, marker.end())
    section = _EXPLANATION_START.split(text[marker.end() :], maxsplit=1)[0]
    if _LIST_ITEM.match(text, marker.end()):
        section = re.sub(r"(?m)^\**+(?:\d{1,2}[.)]|-) ", "", section)
    elif not _introduces_solution(text, marker, clause, section[len(clause) :]):
        return extract_statement(clause)
    return extract_expression(section) or section


def _introduces_solution(text: str, marker: re.Match[str], clause: str, remainder: str) -> bool:
    """Return whether `clause`, which follows `marker`, is the first step of a solution that `remainder` continues."""
    if not re.search(r"[\d\\]", remainder) or _CHOICE_START.match(clause):
        return False
    if _METHOD_START.match(clause):
        return True
    if not re.search(r"[\d\\]", clause):
        return bool(_INTRODUCTION.match(clause)) or (not marker["verb"] and len(clause.split()) > 5)
    if marker["verb"] or "final" in (_get_prefix(text, marker)[-6:] + marker[0]).lower():
        return False
    word_count = len(re.findall(r"(?<![\\A-Za-z])[A-Za-z]{2,}", clause))
    if _MATH_START.match(clause):
        is_calculation = bool(re.match(r"[^=]*\d[^=]*=", clause)) and not re.match(r"\W*+[a-z]", clause)
        return (is_calculation or word_count > 3) and bool(_CONCLUSION.search(remainder))
    has_preceding_work = bool(re.search(r"\d", text[: marker.start()]))
    return word_count > 1 and (not has_preceding_work or bool(_CONCLUSION.search(remainder)))


def _get_clause(text: str, start: int) -> str:
    clause = _CLAUSE.match(text, start)
    return clause[0] if clause else ""


def _get_prefix(text: str, marker: re.Match[str]) -> str:
    """Return the end of the text before `marker`. The start of `text` counts as the start of a line."""
    start = marker.start() - _PREFIX_LENGTH
    return text[start : marker.start()] if start > 0 else "\n" + text[: marker.start()]
