"""The binary labels of unpaired preference data."""

from contextlib import suppress

from rlmods.data.columns import normalize_name
from rlmods.data.row import Row
from rlmods.utils.errors import InputError

LABEL_COLUMNS = ("label", "kto_tag")
"""In order of precedence. The second is LLaMA-Factory's name."""
_POSITIVE_WORDS = ("true", "yes", "good", "positive", "desirable", "chosen", "thumbs_up", "up", "like", "👍")
_NEGATIVE_WORDS = ("false", "no", "bad", "negative", "undesirable", "rejected", "thumbs_down", "down", "dislike", "👎")
_WORD_REWARDS = dict.fromkeys(_POSITIVE_WORDS, 1.0) | dict.fromkeys(_NEGATIVE_WORDS, 0.0)


def has_false_label(row: Row) -> bool:
    """Return whether a label is false, also as CSV text. Unlike 0 or "negative", that is rarely a class name."""
    return any(str(row[name]).lower() == "false" for name in LABEL_COLUMNS if name in row)


def read_label(row: Row) -> float:
    """Return the reward of the row's label: 1 if it is desirable, and otherwise 0, or -1 if that is the label."""
    values = row if "label" in row else {normalize_name(name): value for name, value in row.items()}
    name = next((name for name in LABEL_COLUMNS if name in values), None)
    if name is None:
        raise InputError(f"The row has no column 'label', only {list(row)}. Map one with columns.label=<column>.")
    value = values[name]
    text = normalize_name(value).replace(" ", "_")
    if value is None or value != value or not text:
        raise InputError(f"The column {name!r} is empty.")
    if text in _WORD_REWARDS:
        return _WORD_REWARDS[text]
    with suppress(ValueError):
        if (number := float(text)) in (-1, 0, 1):
            return number
    raise InputError(
        f"The column {name!r} must be true or false, 1 or 0, yes or no, or good or bad, not {value!r:.100}. "
        "Convert a rating with a threshold, or train on it with ilql."
    )
