"""Extraction of a mathematical expression from prose. The time is linear in the length of the text."""

import re

from rlmods.envs.rewards.answer_units import UNIT_WORD

# Delimited maths. A dollar sign before an amount, as in "$5 or $6", is not a delimiter.
MATH_SPAN = r"""\$\$[^$]++\$\$ | \\\((?:(?!\\[()]).)*+\\\) | \\\[(?:(?!\\[\[\]]).)*+\\\]
    | (?<![\d\\])\$(?![\d,.]++\ [A-Za-z]{2})(?:\\\$|[^$\n])++\$(?!\d)"""
# Tokens end at whitespace, at a label's colon, and at the characters of emoji and of scripts that have no spaces.
_TOKEN = re.compile(
    rf"""(?:{MATH_SPAN} | \\text\{{[^{{}}]*+\}} | (?!(?<=[a-z]):)[^\s\u2600-\U0010ffff])++ | \S | \n""",
    re.VERBOSE | re.DOTALL,
)
# GSM8K's calculator annotations, XML tags, Markdown and quotation marks.
_MARKUP = re.compile(r"""<<[^<>]*+>>|</?[a-z_]{2,}+>|(?<![\w)])\*\*|\*\*(?![\w(-])|[`"]""")
_WORD_OPERATORS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"plus or minus (?=\$?\d)", "\N{PLUS-MINUS SIGN}"),
        (r"(?:the )?square root of (\d++(?:\.\d++)?)", r"\\sqrt{\1}"),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) minus (?=\d)", " - "),
        (r"(?<=\d) times (?=\d)", " * "),
        (r"(?<=\d) divided by (?=\d)", " / "),
        (r"(?:[Nn]egative|[Mm]inus) (\$|\\\( ?)?(?=\d|\\d?frac|\\sqrt)", r"\1-"),
        (r"per cent\b", "percent"),
    ]
]
_TOKEN_TYPES = {
    "v": re.compile(r".*[\d\\π∞].*|\$.+\$", re.DOTALL),  # Value
    "o": re.compile(r"[-+*/=^<>\u00d7\u00f7\u00b7\u2212\u00b1\u2248\u2260\u2264\u2265]+"),  # Operator
    "x": re.compile(r"[-(]?(?:[A-Za-z]|pi)(?:[-+*/=^][A-Za-z])*\)?"),  # Variable
    "c": re.compile(r"and|or|maybe|perhaps|possibly"),  # Conjunction
    "n": re.compile(r"(?i:not|never|cannot|neither|nor|[a-z]+n['\u2019]t)"),  # Negation
    "b": re.compile(r"be|equals?|to|exactly"),  # May come between a negation and its value
    "m": re.compile(r"more|less|fewer|greater|higher|lower"),  # As in "5 or more"
    "p": re.compile(r"per"),
    "u": re.compile(rf"%|squared|cubed|factorial|(?:{UNIT_WORD.pattern})"),  # Unit or postfix operation
}
# A pattern over token types, in which "," and "." are punctuation and "w" is any other word.
_EXPRESSION = re.compile(
    r"(?P<negation>nb*+)?(?:(?:xo)*+v(?:v|x(?=o)|o[vx]|(?:p?u)*+(?:,c*+|c++)(?:xo)*+v)*+(?:p?u)*+(?:cm)?|(?:xo)++)"
)
_CONDITION = re.compile(r"\(|\b(?:when|if|for|at|with|given)\b")
# The left side of a calculation: numbers, their units and operators, and no variable or list separator.
_ARITHMETIC = re.compile(
    rf"""(?:\\(?:[dt]?frac|times|cdot|div|sqrt|binom|left|right|pi)(?![A-Za-z]) | \\text\{{[^{{}}]*+\}}
    | (?<=[\d\ ])x(?=\ ?\$?\d) | {UNIT_WORD.pattern} | \\(?![A-Za-z]) | ,(?=\d) | [^A-Za-z\\,;<>\u0370-\u03ff])++""",
    re.VERBOSE,
)


def extract_expression(text: str, *, prefer_first: bool = False) -> str | None:
    """Return the last expression in `text` that is not negated, or None. Of a calculation, return the result.

    With `prefer_first`, return the first expression, unless it starts a calculation such as "3 boxes * 4 = 12".
    """
    text = _MARKUP.sub("", text)
    for operator, replacement in _WORD_OPERATORS:
        text = operator.sub(replacement, text)
    token_types, spans = _tokenize(text)
    if re.fullmatch(r"[vox,]++\.?", token_types):
        return _extract_result(text)
    expressions = [
        (spans[match.start()][0], spans[match.end() - 1][1])
        for match in _EXPRESSION.finditer(token_types)
        if not match["negation"]
    ]
    if not expressions:
        return None
    start, end = expressions[-1]
    if prefer_first:
        remainder = text[expressions[0][1] : end]
        if "=" not in remainder or _CONDITION.search(remainder):
            start, end = expressions[0]
    return _extract_result(text[start:end])


def _tokenize(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Return one type character and one span for each token of `text`."""
    token_types = []
    spans = []
    for token in _TOKEN.finditer(text):
        word = token[0].rstrip(".,;:?!")
        token_types.append(next((name for name, pattern in _TOKEN_TYPES.items() if pattern.fullmatch(word)), "w"))
        spans.append((token.start(), token.start() + len(word)))
        if word != token[0]:
            token_types.append("," if token[0].endswith((",", ";")) else ".")
            spans.append(token.span())
    return "".join(token_types), spans


def _extract_result(expression: str) -> str:
    """Return the right side of a calculation, whose left side may be rounded or incomplete in prose."""
    left_side, _, right_side = expression.rpartition("=")
    if re.search(r"\d", left_side) and _ARITHMETIC.fullmatch(left_side):
        expression = re.sub(r"\\[)\]]", "", right_side).strip()
    return _strip_unmatched_bracket(expression)


def _strip_unmatched_bracket(text: str) -> str:
    """Remove a bracket that belongs to the surrounding prose, as in "(that makes 34)"."""
    open_count = sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
    if open_count == 0:
        return text
    return text.removeprefix("(") if open_count > 0 else re.sub(r"[)\]}]\.?$", "", text)
