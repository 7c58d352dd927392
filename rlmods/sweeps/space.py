"""The search space of a sweep: one distribution for each swept option."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rlmods.utils.errors import InputError, check_choice

_CATEGORICAL_TYPES = ("choice", "grid")
_RANGE_TYPES = ("uniform", "loguniform", "randint")


@dataclass(frozen=True)
class Categorical:
    """A list of values. "choice" samples one of them, and "grid" runs each."""

    type: Literal["choice", "grid"]
    values: list[object]

    def list_validation_values(self) -> list[object]:
        """Return the values with which the option is validated before any trial starts."""
        return self.values


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. "randint" samples integers, and includes both bounds."""

    type: Literal["uniform", "loguniform", "randint"]
    low: float
    high: float

    def list_validation_values(self) -> list[object]:
        """Return the values with which the option is validated before any trial starts."""
        if self.type == "randint":
            return [self.low, self.high]
        # A sample is not an integer even if the bounds are, so an integer option must fail validation.
        midpoint = (self.low + self.high) / 2
        return [math.nextafter(self.low, midpoint), math.nextafter(self.high, midpoint)]


type Distribution = Categorical | Range


def parse_distribution(name: str, spec: object) -> Distribution:
    """Parse the entry of the option `name` under `space`: a list of choices, or `{type: [arguments]}`."""
    if isinstance(spec, list):
        spec = {"choice": spec}
    if not (isinstance(spec, Mapping) and len(spec) == 1):
        raise InputError(f"{name} needs a list of values, or one distribution such as {{loguniform: [1e-6, 1e-4]}}.")
    ((type_name, values),) = spec.items()
    check_choice(
        f"The distribution of {name} (write nested options as a.b)", type_name, [*_CATEGORICAL_TYPES, *_RANGE_TYPES]
    )
    if not (isinstance(values, list) and values):
        raise InputError(f"The {type_name} of {name} must be a non-empty list.")
    if type_name in _CATEGORICAL_TYPES:
        return Categorical(type_name, values)
    are_numbers = all(isinstance(value, int if type_name == "randint" else int | float) for value in values)
    lower_limit = 0 if type_name == "loguniform" else -math.inf
    if not (are_numbers and len(values) == 2 and lower_limit < values[0] < values[1]):
        raise InputError(f"The {type_name} of {name} needs [low, high], with {lower_limit} < low < high, not {values}.")
    return Range(type_name, *values)
