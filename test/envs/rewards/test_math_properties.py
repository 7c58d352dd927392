"""An answer equals itself in any usual notation, and differs from slightly different answers."""

from decimal import Decimal
from fractions import Fraction
from string import ascii_lowercase

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rlmods.envs import MathReward

TEMPLATES = st.sampled_from(
    [
        r"\boxed{@}",
        r"I get \boxed{-77777}. That misses 1 case, so it is $\boxed{@}$.",
        r"<think>Maybe \boxed{-77777}.</think> So \[ \boxed{ @ } \]",
        "We have $n = 17$ pairs.\n<answer>@</answer>",
        "We take 2 steps.\nThe answer is $@$.\nThat took 3 minutes.",
        r"**Final answer:** \(@\)",
    ]
)


def format_integer(value):
    grouped = f"{value:,}"
    notations = [grouped.replace(",", separator) for separator in ("", ",", "{,}", r",\!", r"\,")]
    return [*notations, f"{value}.0", f"x = {value}", rf"{value} \text{{ cm}}", rf"\frac{{{2 * value}}}{{2}}"]


def format_fraction(value):
    numerator, denominator = value.as_integer_ratio()
    sign = "-" if value < 0 else ""
    return [
        f"{numerator}/{denominator}",
        rf"\frac{{{numerator}}}{{{denominator}}}",
        rf"{sign}\dfrac{{{3 * abs(numerator)}}}{{{3 * denominator}}}",
        repr(float(value)),
    ]


def format_scientific(digits, exponent):
    mantissa = Decimal(digits).scaleb(-3)
    return [
        f"{mantissa}e{exponent}",
        f"{mantissa}E{exponent:+}",
        rf"{mantissa} \times 10^{{{exponent}}}",
        rf"{digits}\cdot10^{{{exponent - 3}}}",
        f"{mantissa.scaleb(exponent):f}",
    ]


def format_word(word):
    return [word, word.capitalize(), rf"\text{{{word}}}", rf"\textbf{{{word.upper()}}}"]


def format_list(items):
    return [
        separator.join(map(str, ordered))
        for separator in (", ", " and ", r" \text{ or } ")
        for ordered in (items, items[::-1])
    ]


def format_tuple(items):
    return [f"({','.join(map(str, items))})", rf"\left( {', '.join(f'{item}.0' for item in items)} \right)"]


def format_polynomial(first_root, second_root):
    linear = first_root + second_root
    constant = first_root * second_root
    return [f"(x+{first_root})(x+{second_root})", f"x^2 + {linear}x + {constant}", f"{constant}+{linear} x+x^{{2}}"]


# Each strategy gives the notations of an answer, and those of a slightly different answer.
LISTS = st.lists(st.integers(-99, 99), min_size=2, max_size=4, unique=True)
ANSWERS = {
    "integer": st.integers(-(10**12), 10**12).map(lambda value: (format_integer(value), format_integer(value + 1))),
    "fraction": st.fractions(-100, 100, max_denominator=500).map(
        lambda value: (format_fraction(value), format_fraction(value + Fraction(1, 501)))
    ),
    "scientific": st.builds(
        lambda digits, exponent: (format_scientific(digits, exponent), format_scientific(digits + 1, exponent)),
        st.integers(1000, 9998),
        st.integers(-40, 40),
    ),
    "word": st.text(ascii_lowercase, min_size=4, max_size=9)
    .filter(lambda word: word != word[::-1])
    .map(lambda word: (format_word(word), format_word(word[::-1]))),
    "list": LISTS.map(lambda items: (format_list(items), format_list(items[1:]))),
    "tuple": LISTS.map(lambda items: (format_tuple(items), format_tuple(items[::-1]))),
    "polynomial": st.builds(
        lambda first, second: (format_polynomial(first, second), format_polynomial(first, second + 1)),
        st.integers(1, 20),
        st.integers(1, 20),
    ),
}


@pytest.fixture(scope="module")
def reward():
    return MathReward()


@pytest.mark.parametrize("answer_type", ANSWERS)
@given(data=st.data(), template=TEMPLATES)
def test_an_answer_equals_its_notations_and_differs_from_a_nearby_value(reward, answer_type, data, template):
    notations, different_notations = data.draw(ANSWERS[answer_type])
    reference, equal, different = (
        data.draw(st.sampled_from(item)) for item in (notations, notations, different_notations)
    )
    completions = [template.replace("@", answer) for answer in (equal, different)]
    assert reward.score(completions=completions, answer=[reference] * 2) == [1, 0]


@given(value=st.floats(1e-300, 1e300), template=TEMPLATES)
def test_a_float_reference_is_compared_by_relative_error(reward, value, template):
    completions = [template.replace("@", f"{answer:.16e}") for answer in (value, value * 1.0001, -value, 0)]
    assert reward.score(completions=completions, answer=[value] * 4) == [1, 0, 0, 0]


@given(value=st.integers(0, 999), template=TEMPLATES, response=st.text(max_size=40))
def test_an_answer_inside_the_reasoning_scores_0(reward, value, template, response):
    assume("think>" not in template and not any(character.isnumeric() for character in response))
    reasoning = "<think>" + template.replace("@", str(value + 1000))
    completions = [reasoning, f"{reasoning}</think>{response}"]
    assert reward.score(completions=completions, answer=[value + 1000] * 2) == [0, 0]
