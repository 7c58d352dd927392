"""Separation of a value from its unit, as in `5 \\text{ cm}^2`."""

import re

_UNIT_NAMES = {
    "mm": "mm millimeter millimetre",
    "cm": "cm centimeter centimetre",
    "m": "meter metre",
    "km": "km kilometer kilometre",
    "in": "inch inches",
    "ft": "ft foot feet",
    "yd": "yd yard",
    "mi": "mi mile",
    "mg": "mg milligram",
    "g": "gm gram",
    "kg": "kg kilogram",
    "lb": "lb pound",
    "oz": "oz ounce",
    "ml": "ml milliliter millilitre",
    "l": "liter litre",
    "gal": "gal gallon",
    "s": "sec second",
    "min": "min minute",
    "h": "hr hour",
    "day": "day",
    "yr": "yr year",
    "mi h": "mph",
    "km h": "kph kmph",
    "deg": "deg degree",
    "rad": "rad radian",
    "c": "celsius",
    "f": "fahrenheit",
    "k": "kelvin",
    "j": "joule",
    "n": "newton",
    "v": "volt",
    "w": "watt",
    "hz": "hz hertz",
    "dollar": "dollar usd",
    "cent": "cent",
    "am": "am",
    "pm": "pm",
    "2": "sq square",
    "3": "cubic",
}
_UNIT_SYMBOLS = {name: symbols for symbols, names in _UNIT_NAMES.items() for name in names.split()} | {
    "squared": "2",
    "cubed": "3",
    "per": "",
}
_UNIT_NAME_PATTERN = rf"(?i:(?:{'|'.join(' '.join(_UNIT_NAMES.values()).split())})s?)(?![A-Za-z])"
SCALE_EXPONENTS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
UNIT_WORD = re.compile(rf"{_UNIT_NAME_PATTERN}|(?i:[ap]\.m|percent|{'|'.join(SCALE_EXPONENTS)})")

# These follow a value and change it, so they are not units.
_OPERATION = (
    r"(?:squared|cubed|factorial|hal(?:f|ves)|(?:third|fourth|fifth|tenth)s?|less|more|[eixyz]"
    r"|(?:(?:is|was)\ )?(?:not|wrong|incorrect)|isn't)\b"
)
_TEXT = r"\\text\{(?:[^{}\d\\,]|(?<=\^)\d)*+\}"
_DEGREE = r"\^\\circ"
_UNIT_SUFFIX = re.compile(
    rf"""(?:(?<=[\d}})!])|(?<=\\pi)|(?<=\\pi\ ))
    (?!\ ?(?:\\text\{{\ ?)?{_OPERATION})
    (?:\ ?{_TEXT} | \ ?{_DEGREE} | \ ?/?{_UNIT_NAME_PATTERN} | [\ /][A-Za-z][a-z]{{3,}}+
        | \ (?:(?:per|an?)\ [a-z]{{3}}|men\b))
    (?:{_TEXT} | {_DEGREE} | \^\{{?-?\d\}}? | \\cdot | [A-Za-z/.\ ])*+$""",
    re.VERBOSE,
)
# A single letter after a number, as in "2 m", can also be a variable.
LETTER_UNIT = re.compile(r"(?:[A-Za-z] ?= ?)?[-\d.e]++( [mgshLJKNVW](?:\^\d)?(?:/[a-z]++(?:\^\d)?)?)")
# Outside a text command, these unit symbols are also common products of variables, as in the force "2mg".
_PRODUCT_UNIT = re.compile(r"(?P<value>.*?)(?P<space> ?)(?:mg|gm|ml)(?![A-Za-z])[^{}]*+")
_TIME_SYMBOLS = frozenset({"s", "min", "h", "day", "week", "month", "yr"})
_BASE_SUFFIX = re.compile(r"(-?[\d.][\dA-F.]*+)_\{?(\d++)\}?")


def split_unit(latex: str) -> tuple[str, frozenset[str]]:
    """Return the value in `latex` and the symbols of its unit. A numeral's base, as in `101_2`, counts as a unit."""
    if numeral := _BASE_SUFFIX.fullmatch(latex):
        return numeral[1], frozenset([f"base {numeral[2]}"])
    if letter_unit := LETTER_UNIT.fullmatch(latex):
        unit_index = letter_unit.start(1)
    elif suffix := _UNIT_SUFFIX.search(latex):
        unit_index = suffix.start()
    else:
        return latex, frozenset()
    value = latex[:unit_index].strip()
    if not re.search(r"\d|\\(?!text)", value):
        return latex, frozenset()
    unit = re.sub(r"\\text|\\cdot|\.|\^\{?-1\}?", "", latex[unit_index:].replace("\\circ", " deg ")).lower()
    unit = re.sub(r"^[ {]*(?:/|(?:per|an?) )", "/", unit)
    symbols = [symbol for word in re.findall(r"^/|[^\W\d]+|\d", unit) for symbol in _get_symbols(word)]
    return value, frozenset(symbols)


def may_be_product(latex: str) -> bool:
    """Return whether the unit of `latex` may be a product of variables: true for `2mg`, and false for `2 mg`."""
    match = _PRODUCT_UNIT.fullmatch(latex)
    return bool(match and not (match["space"] and re.fullmatch(r"[-\d.,e]+", match["value"])))


def are_units_incompatible(unit: frozenset[str], other_unit: frozenset[str]) -> bool:
    """Return whether two units differ. Either may omit words, and a rate such as "per day" omits its numerator."""
    for rate, other in ((unit, other_unit), (other_unit, unit)):
        if "/" in rate and "/" not in other and other.isdisjoint(_TIME_SYMBOLS):
            return False
    unit, other_unit = unit - {"/"}, other_unit - {"/"}
    return not (unit <= other_unit or other_unit <= unit)


def _get_symbols(word: str) -> list[str]:
    singular = word.removesuffix("s") if len(word) > 2 else word
    return _UNIT_SYMBOLS.get(word, _UNIT_SYMBOLS.get(singular, singular)).split()
