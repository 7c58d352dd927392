"""The process that decides whether two LaTeX expressions are equivalent.

It runs as a script and does not import rlmods, which would load torch at every restart. Each request is a JSON line
`[reference, candidate]`. The process writes one line when it has evaluated the reference, and another with the result.
"""

import json
import logging
import re
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.grader import is_equation, is_relation
from sympy.core.function import AppliedUndef

type Expression = sympy.Basic | sympy.MatrixBase

MAX_MEMORY_BYTES = 2**31
MIN_ROUNDED_DIGITS = 6
"""A decimal with this many significant digits also equals the numbers that round to it."""
RELATIVE_TOLERANCE = 1e-14
"""Covers the rounding error of float64."""
EVALUATION_DIGITS = 50

_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?")
# The parser reads these names as products: a segment AB, an area [ABC], \angle A or \Delta x.
_COMPOUND_NAME = re.compile(
    r"(?:^|(?<=, ))(?:(?:m ?)?\\(?:angle|triangle|Delta) ?[A-Za-z]+|\[[A-Z]+\]|[A-Z]{2,})(?= ?=)"
)
# math-verify's unit removal would also drop variables, such as the t of 5t.
_EXTRACTION = LatexExtractionConfig(
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)


@lru_cache(maxsize=1024)
def parse_latex(latex: str) -> Expression | None:
    """Return the expression for `latex`, or None if it cannot be parsed."""
    if _NUMBER.fullmatch(latex.removeprefix("-")):
        return sympy.Integer(int(latex)) if latex.lstrip("-").isdigit() else sympy.Float(latex, EVALUATION_DIGITS)
    latex = re.sub(r"(?<=\d)e(?=[-+]?\d)", "E", latex)  # The parser reads a lower-case e as Euler's number.
    expressions = parse(f"$${latex}$$", [_EXTRACTION], "no_fallback", "first_match", parsing_timeout=None)
    if not expressions:
        return None
    if latex.startswith(r"\{") and isinstance(expressions[0], sympy.FiniteSet):
        return sympy.FiniteSet(*expressions[0].args)  # Unlike a list, a set does not keep the written order.
    return expressions[0]


@lru_cache(maxsize=1024)
def evaluate_constant(expression: sympy.Expr) -> sympy.Expr:
    return expression.doit().evalf(EVALUATION_DIGITS)


def is_constant(expression: Expression | None) -> bool:
    return isinstance(expression, sympy.Expr) and not expression.is_Matrix and not expression.free_symbols


def get_ordered_items(expression: Expression) -> Sequence[Expression] | None:
    """Return the items of a tuple or list in the written order. The parser reads the pair (1, 2) as an interval."""
    if isinstance(expression, sympy.Tuple):
        return expression.args
    if isinstance(expression, sympy.Interval) and expression.left_open and expression.right_open:
        return expression.args[:2]
    return getattr(expression, "_unsorted_args", None) if isinstance(expression, sympy.FiniteSet) else None


def is_assignable(expression: Expression) -> bool:
    """Return whether `expression` can be the left side of an assignment: x, f(x), f^{-1}(x), dy/dx or (x, y)."""
    match expression:
        case sympy.Tuple():
            return all(map(is_assignable, expression.args))
        case sympy.Derivative():
            return is_assignable(expression.expr)
        case sympy.Pow():
            return isinstance(expression.base, AppliedUndef) and expression.exp == -1
    return isinstance(expression, sympy.Symbol | AppliedUndef)


def count_assigned_variables(items: Sequence[Expression]) -> int:
    return len({item.lhs for item in items if isinstance(item, sympy.Eq)})


@dataclass(frozen=True)
class ExpressionComparator:
    """Compares constants with a relative tolerance, where math-verify would round to 6 decimal places."""

    rounded_decimals: Sequence[Decimal]
    """The decimals in either answer that have at least `MIN_ROUNDED_DIGITS` significant digits."""

    def compare(self, reference: Expression, candidate: Expression) -> bool:
        if is_equation(candidate) and not is_relation(reference):
            value = self._get_stated_value(candidate)
            return value is not None and self.compare(reference, value)
        if is_equation(reference) and not is_relation(candidate):
            value = self._get_stated_value(reference)
            return value is not None and self.compare(value, candidate)
        if is_constant(reference) and is_constant(candidate):
            return self._compare_constants(reference, candidate)
        match reference, candidate:
            case sympy.Eq(), sympy.Eq() if reference.lhs == candidate.lhs:
                return self.compare(reference.rhs, candidate.rhs)
            case sympy.MatrixBase(), sympy.MatrixBase():
                return reference.shape == candidate.shape and self._compare_in_order(reference.flat(), candidate.flat())
            case sympy.Interval(), sympy.Interval():
                has_same_brackets = reference.args[2:] == candidate.args[2:]
                return has_same_brackets and self._compare_in_order(reference.args[:2], candidate.args[:2])
            case sympy.FiniteSet(), sympy.FiniteSet():
                return self._compare_lists(*(get_ordered_items(side) or side.args for side in (reference, candidate)))
        if all(isinstance(side, sympy.Tuple | sympy.Interval | sympy.FiniteSet) for side in (reference, candidate)):
            reference_items, candidate_items = get_ordered_items(reference), get_ordered_items(candidate)
            if reference_items is None or candidate_items is None:
                return False
            return self._compare_in_order(reference_items, candidate_items)
        return verify_exactly(reference, candidate)

    def _get_stated_value(self, equation: sympy.Basic) -> Expression | None:
        """Return the value of an assignment or a true equality, or None for a constraint such as x^2 + y^2 = 1."""
        equalities = getattr(equation, "_unsorted_args", [equation])
        *terms, value = [equalities[0].lhs, *(equality.rhs for equality in equalities)]
        if is_assignable(terms[0]):
            terms = [term for term in terms if is_constant(term)]  # In A = bh/2 = 6, the formula is a definition.
        elif len(terms) == 1 and is_assignable(value) and is_constant(terms[0]):
            return terms[0]
        return value if all(self.compare(value, term) for term in terms) else None

    def _compare_in_order(self, references: Sequence[Expression], candidates: Sequence[Expression]) -> bool:
        return len(references) == len(candidates) and all(map(self.compare, references, candidates, strict=True))

    def _compare_lists(self, references: Sequence[Expression], candidates: Sequence[Expression]) -> bool:
        """Compare in any order, except that unnamed values follow the order of `x = 1, y = 2`."""
        min_count, max_count = sorted(map(count_assigned_variables, (references, candidates)))
        if len(references) != len(candidates) or (min_count == 0 and max_count > 1):
            return self._compare_in_order(references, candidates)
        unmatched = list(candidates)
        for reference in references:
            index = next((index for index, item in enumerate(unmatched) if self.compare(reference, item)), None)
            if index is None:
                return False
            del unmatched[index]
        return True

    def _compare_constants(self, reference: sympy.Expr, candidate: sympy.Expr) -> bool:
        values = evaluate_constant(reference), evaluate_constant(candidate)
        if not all(value.is_finite and value.is_number for value in values):
            return verify_exactly(reference, candidate)
        error = abs(values[0] - values[1])
        if not (reference.has(sympy.Float) or candidate.has(sympy.Float)):
            # An exact 0 can evaluate to a tiny number.
            is_close = error <= RELATIVE_TOLERANCE * (1 + abs(values[0]))
            return bool(is_close) and verify_exactly(reference.doit(), candidate.doit())
        return any(error <= self._get_tolerance(abs(value)) for value in values)

    def _get_tolerance(self, magnitude: sympy.Expr) -> sympy.Expr:
        """Return the absolute tolerance at `magnitude`: half of the last digit if that is a rounded decimal."""
        tolerance = RELATIVE_TOLERANCE * magnitude
        for decimal in self.rounded_decimals:
            if abs(magnitude - sympy.Float(decimal, EVALUATION_DIGITS)) <= RELATIVE_TOLERANCE * magnitude:
                tolerance = max(tolerance, sympy.Float(10) ** decimal.as_tuple().exponent / 2)
        return tolerance


def verify_exactly(reference: Expression, candidate: Expression) -> bool:
    """Call math-verify with a precision at which its absolute tolerances do not hide small numbers."""
    return verify(
        reference,
        candidate,
        float_rounding=300,
        numeric_precision=300,
        allow_set_relation_comp=True,
        timeout_seconds=None,
    )


def rename_capitals(latex: str, reference: str) -> str:
    """Rename each capital whose lower case is also a variable of `reference`, since the parser ignores case.

    E is always renamed, since the parser rejects it before a subscript.
    """
    token = re.compile(r"\\(?:begin|end|text)\{[^{}]*\}|\\[A-Za-z]+|\de(?=[-+]?\d)|[A-Za-z]")
    letters = set(token.findall(reference))
    capitals = {letter for letter in letters if letter.isupper() and letter.lower() in letters} | {"E"}
    return token.sub(lambda match: rf"\text{{capital{match[0]}}}" if match[0] in capitals else match[0], latex)


def rename_compound_name(name: re.Match[str]) -> str:
    """Return a single symbol for a match of `_COMPOUND_NAME`."""
    return rf"\text{{name{re.sub('[^A-Za-z]', '', name[0])}}}"


def check_equivalence(reference: str, candidate: str) -> bool:
    """Return whether two LaTeX answers are equivalent. An answer that cannot be parsed equals nothing."""
    if ("=" in reference) != ("=" in candidate):
        reference, candidate = (_COMPOUND_NAME.sub(rename_compound_name, latex) for latex in (reference, candidate))
    expressions = [parse_latex(rename_capitals(latex, reference)) for latex in (reference, candidate)]
    decimals = [Decimal(number) for number in _NUMBER.findall(f"{reference} {candidate}") if "." in number]
    comparator = ExpressionComparator(
        [decimal for decimal in decimals if len(decimal.as_tuple().digits) >= MIN_ROUNDED_DIGITS]
    )
    return all(expression is not None for expression in expressions) and comparator.compare(*expressions)


def serve_requests(timeout: float) -> None:
    """Answer requests until stdin closes. SIGPROF ends the process when a stage uses `timeout` seconds of CPU time."""
    logging.disable(logging.WARNING)  # math-verify warns that its own timers are disabled.
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    check_equivalence(r"\frac{x}{2}", "0.5x")  # Loads the parser.
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        reference, candidate = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        with suppress(Exception):  # The comparison below raises the same error.
            if is_constant(expression := parse_latex(rename_capitals(reference, reference))):
                evaluate_constant(expression)
        print(json.dumps("reference evaluated"), flush=True)
        signal.setitimer(signal.ITIMER_PROF, timeout)
        is_equivalent = False
        with suppress(Exception):  # SymPy raises many types of error on malformed maths, which is a wrong answer.
            is_equivalent = check_equivalence(reference, candidate)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(is_equivalent), flush=True)


if __name__ == "__main__":
    serve_requests(timeout=float(sys.argv[1]))
