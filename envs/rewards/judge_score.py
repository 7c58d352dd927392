"""Parsing of the score in a judge's response."""

import re

_SCORE = re.compile(
    r"""(?<![a-z])score[\s*_"]*+(?:(?P<label>[:=])|is\b:?)[\s*_"\[]*+
    (?:(?P<value>-?\d++(?:\.\d++|,\d{1,2}+(?!\d))?+)[*_\]]*+
    (?P<is_ambiguous>e[-+]?\d|%|(?:\ ?[-\N{EN DASH}]\ ?|\ (?:to|or)\ )\d++(?!\ [a-z]))?
    (?:\s*+(?:/|out\ of)\s*+(?P<maximum>\d++(?:\.\d++)?))?)?""",
    re.IGNORECASE | re.VERBOSE,
)
# The patterns below match the text that precedes the word "score".
_PREFIX_LENGTH = 80
_SENTENCE_START = re.compile(r"""(?:(?:\n|[.!?]["*)]*\ )[-#*_ ]*(?:(?:my|overall|total)\ )?|[{,]\s*")\Z""", re.I)
_FINAL_QUALIFIER = re.compile(r"\b(?:final|revised|corrected|updated)[ _]\Z", re.IGNORECASE)
_OTHER_SCORE = re.compile(
    r"""(?:\b(?:perfect|full|top|max(?:imum)?|min(?:imum)?|highest|lowest|best|worst|possible|passing|ideal|typical
    |claimed|requested|example)[ _]
    | \b(?:if|unless|would|claims?|claimed|demands?)\b[^.!?\n,;]*
    | \b(?:if|otherwise)\b[^.!?\n]*,\ (?:then\ )?(?:the|its|my)\ (?:final\ )?
    | \n>[^\n]* | (?<![{,\s])\ ["'`\N{LEFT DOUBLE QUOTATION MARK}](?:final\ )?)\**\Z""",
    re.IGNORECASE | re.VERBOSE,
)


def parse_score(response: str, low: float, high: float) -> float | None:
    """Return the judge's score scaled to [0, 1], or None if `response` has no single score from `low` to `high`."""
    score = _find_score("\n" + response)
    if score is None or score["value"] is None or score["is_ambiguous"]:
        return None
    value = float(score["value"].replace(",", "."))
    is_on_scale = low <= value <= high and float(score["maximum"] or high) == high
    return (value - low) / (high - low) if is_on_scale else None


def _find_score(text: str) -> re.Match[str] | None:
    """Return the last "Score: N" sentence or final score. Without one, return the last other mention of a score.

    Quoted and hypothetical scores, and those that describe the scale, are ignored.
    """
    last_mention = None
    for score in reversed(list(_SCORE.finditer(text))):
        prefix = text[max(0, score.start() - _PREFIX_LENGTH) : score.start()]
        if score["label"] and _SENTENCE_START.search(prefix):
            return score
        if score["value"] and not _OTHER_SCORE.search(prefix):
            if _FINAL_QUALIFIER.search(prefix):
                return score
            last_mention = last_mention or score
    return last_mention
