"""Normalization of an answer's notation, and its split into components. It uses no LaTeX parser, for speed."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from rlmods.envs.rewards.answer_units import LETTER_UNIT, SCALE_EXPONENTS, may_be_product, split_unit

MAX_ANSWER_LENGTH = 1000
"""In characters. It bounds the time of the patterns in this module."""

_UNICODE_TO_LATEX = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{FRACTION SLASH}": "/",
        "\N{UNION}": r"\cup ",
        "·": r"\cdot ",
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "√": "sqrt",
        "°": r"^\circ ",
    }
)
_FUNCTION = r"(?:arc)?(?:sin|cos|tan|cot)h?|sqrt|exp|log|ln|pi"
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Delimiters, currency signs, Markdown and spacing
    (r"(?<!\\)\\[()\[\]]|\\?[$€£¥]|`|^\*+|\*+(?=\.?$)", ""),
    (r"(?<=\d)(?:, ?\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
    (r"\{,\}", ","),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed|rm)(?![A-Za-z])|(?<!\\)\\!|\{ ?\}(?=\^)", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm) ?\{", r"\\text{"),
    (r"\\(?:text)?color\{[a-z]+\}", ""),
    (r"\\(?:mathbf|boldsymbol|bm)\{([-\d.]+|\(?[A-Z]\)?)\}", r"\1"),
    (r" +", " "),
    (r"^ ?(?:(?:\\approx|=|about|approximately) ?)?|\.? ?$", ""),
    (r"^\{((?:[^{},]|\{[^{}]*\})*)\}$", r"\1"),
    (r"^\\text\{ ?((?:[^{}]|\{[^{}]*\})*?)\.? ?\}$", r"\1"),
    # Labels, such as "The total is" and "Area ="
    (r"^(?:\\text\{ ?)?(?:[A-Za-z]+ )+(?:is|are|equals):?(?: ?\} ?| )(?=[-\d\\(]|[a-z] ?=)", ""),
    (r"^(?:\\text\{ ?)?[A-Za-z][a-z]{3}[a-z ]*(?:\} ?[=:]|[=:] ?\}?) ?(?=[-\d\\(])(?!.*[=:])", ""),
    # Plain-text operators and functions
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\\[a-z]++|\d) ?(\\[a-z]++(?!\{)|\d)", r"\\frac{\1}{\2}"),
    (r"\*\*", "^"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\^ ?\{\\circ\}|\\degree", r"^\\circ"),
    (r"(?<=sin|cos|tan|cot|sec|csc) ?(\()?([\d.]+)\^\\circ ?(?(1)\))", r"(\\frac{\2\\pi}{180})"),
    (r"\^ ?(-\d+|\d{2,})", r"^{\1}"),
    (r"(?<![\\A-Za-z])sqrt ?(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+))", r"\\sqrt{\1\2}"),
    (rf"(?<![\\A-Za-z{{])({_FUNCTION})(?![A-Za-z])", r"\\\1"),
    (r"(?<![\\A-Za-z])(?i:inf(?:inity)?)\b", r"\\infty"),
    (r" ?(?:\\text\{ ?\\?%\}|\\?%|per cent\b)", " percent"),
    (r"(?<![A-Za-z])([APap])\.[Mm]\b\.?", r"\1m"),
    # Numbers
    (r"^(\d+)(?:st|nd|rd|th|\^\{?\\text\{(?:st|nd|rd|th)\}\}?)(?= |$)", r"\1"),
    (r"(?<![\d.])(?<!\d )\d{1,3}(?: \d{3})+(?!\d)", lambda number: number[0].replace(" ", "")),
    (r"(?<![\d.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<=\d)\.(?![\d.])", ""),
    (r"(?<![\d.^/])(\d+(?:\.\d+)?) ?(?:\\times|\\cdot|[*x]) ?10\^(?:\{ ?([-+]?\d+) ?\}|(\d))", r"\1e\2\3"),
    (r"(?<=\d)E(?=[-+]?\d)", "e"),
    (r"(?<![\d_^{])(\d+) ?\((?=[\d.]+\))", r"\1\\cdot("),  # math-verify would read 2(3) as a mixed number.
    # Separators of components
    (r"(?:, ?)?(?:\\text\{ ?(?:and|or) ?\}|(?<= )(?:and|or)(?: maybe| perhaps| possibly)?(?= ))", ", "),
]
_COMPILED_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
_CHOICE_LABEL = re.compile(r"(?:\\text\{ ?)?(?:\(([A-J])\)|([A-J])[).:](?=[ }]|$)) ?\}? ?(?![-+*/^=,]|.*\b[A-J]\))")
_GROUPED_NUMBER = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|\d+,(?!\d{3}$)\d+)")
_BRACKET_OR_SEPARATOR = re.compile(r"\\(?:begin|end|[lr]angle)|[(\[{}\]),;]")
_WORD = re.compile(r"(?<![^ ,])(?:[A-Z][a-z]{2,}|[a-z]{4,})(?![^ ,.])")
_LETTERS = re.compile(r"[^\W\d_](?:[^\W\d_]|[ '.]|(?<=\w\w)-(?=\w\w))*")
_TEXT_COMMAND = re.compile(r"(?<!_\{)(?<!_)\\text\{([^{}]*)\}")


@dataclass(frozen=True)
class AnswerComponent:
    """One comma-separated item of an answer. If `is_text`, `value` is compared as text and not as maths."""

    value: str
    unit: frozenset[str] = frozenset()
    is_text: bool = False
    may_be_product: bool = False
    """Whether `unit` may be a product of variables, which the other answer cannot omit."""

    @property
    def key(self) -> str:
        """`value` without the differences that never matter: equal keys imply equal components."""
        key = re.sub(r"(?<=[_^])\{(\w)\}| ", r"\1", self.value)
        return re.sub(r"\.(?!\d)", "", key).casefold() if self.is_text else key


type Interpretation = tuple[AnswerComponent, ...]
"""One way to parse an ambiguous answer."""


def normalize_answer(answer: str) -> str:
    """Return `answer` as undelimited LaTeX, with one notation for spacing, text, numbers and separators."""
    answer = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", answer)
    answer = re.sub("(?=[¼-¾⅐-⅞])", " ", answer)
    answer = " ".join(unicodedata.normalize("NFKC", answer).translate(_UNICODE_TO_LATEX).split())
    for pattern, replacement in _COMPILED_REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip()


def parse_answer(answer: str) -> list[Interpretation]:
    """Return the possible interpretations of `answer`. For example, `3,5` is a list or a decimal."""
    latex = normalize_answer(answer)
    if label := _CHOICE_LABEL.match(latex):
        variants = [label[1] or label[2], latex[label.end() :]]
    elif _DECIMAL_COMMA.fullmatch(latex):
        variants = [latex.replace(",", "."), latex]
    elif LETTER_UNIT.fullmatch(latex):
        variants = [latex, latex.replace(" ", "")]
    elif re.search(r"[(\[]|\\\{", latex):  # The comma in (1,200) separates coordinates.
        variants = [latex]
    else:
        ungrouped = _GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), latex)
        variants = [ungrouped] if re.search(r",0\d", latex) else [ungrouped, latex]
    interpretations = [tuple(map(_parse_component, _split_components(variant))) for variant in variants if variant]
    if any(component.may_be_product for interpretation in interpretations for component in interpretation):
        interpretations.append(tuple(map(AnswerComponent, _split_components(latex))))
    return list(
        dict.fromkeys(
            interpretations + [tuple(map(_convert_percentage, interpretation)) for interpretation in interpretations]
        )
    )


def _split_components(latex: str) -> list[str]:
    """Split `latex` at the commas and semicolons that are outside all brackets."""
    components = []
    depth = 0
    start = 0
    for token in _BRACKET_OR_SEPARATOR.finditer(latex):
        if token[0] not in ",;":
            depth += 1 if token[0] in ("(", "[", "{", r"\begin", r"\langle") else -1
        elif depth == 0:
            components.append(latex[start : token.start()])
            start = token.end()
    return [component.strip() for component in [*components, latex[start:]] if component.strip()]


def _parse_component(latex: str) -> AnswerComponent:
    value, unit = split_unit(latex)
    has_text_word = any(re.search(r"[^\W\d]{2}", text) for text in _TEXT_COMMAND.findall(value))
    unwrapped = " ".join(_TEXT_COMMAND.sub(r" \1 ", value).split())
    is_time = ":" in unwrapped and bool(unit & {"am", "pm"})
    # math-verify would read the digits of "1 2" as one value.
    has_adjacent_numbers = re.fullmatch(r"[-\d.]+(?: [\d.]+)+", unwrapped)
    if has_text_word or is_time or has_adjacent_numbers or _LETTERS.fullmatch(unwrapped) or _WORD.search(unwrapped):
        return AnswerComponent(re.sub(r"(?<=\d) (?=\d)", "~", unwrapped), unit, is_text=True)
    scales = unit & SCALE_EXPONENTS.keys()
    scaled_value = _scale_value(unwrapped, sum(SCALE_EXPONENTS[scale] for scale in scales))
    return AnswerComponent(scaled_value, unit - scales, may_be_product=bool(unit) and may_be_product(latex))


def _convert_percentage(component: AnswerComponent) -> AnswerComponent:
    """Read 25% as 0.25. The result's unit conflicts with "percent", so that 25% does not equal 0.25%."""
    if component.is_text or "percent" not in component.unit:
        return component
    return AnswerComponent(_scale_value(component.value, -2), component.unit - {"percent"} | {"proportion"})


def _scale_value(latex: str, exponent: int) -> str:
    if exponent == 0:
        return latex
    return f"{latex}e{exponent}" if re.fullmatch(r"[-\d.]+", latex) else rf"{latex}\cdot 10^{{{exponent}}}"
