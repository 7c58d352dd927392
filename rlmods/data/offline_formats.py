"""The formats of offline training data. Each has a parser, which validates a row and returns its samples."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rlmods.chat.history import History
from rlmods.data.labels import read_label
from rlmods.data.row import Row, UnnamedRow, get_chat_template_kwargs, get_tools
from rlmods.utils.errors import InputError
from rlmods.utils.prefixes import get_common_prefix_length

_LABEL_VALUES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_FORMAT_BY_COLUMN = {"chosen": "preference", "rejected": "preference", "completions": "stepwise", "reward": "rewarded"}
_MIN_IMPLICIT_PROMPT_WORDS = 4
"""The texts of a preference pair include their prompt if they start with this many equal words."""


@dataclass(frozen=True)
class OfflineSample:
    """One chat or plain text to train on."""

    content: History | str
    target_start: int = 0
    """The index of the first message, or character, that may be trained on. Everything before it is the prompt."""
    reward: float | None = None
    steps: tuple[tuple[str, bool], ...] = ()
    """For a process reward model: each step that follows `content`, and whether it is correct."""


@dataclass(frozen=True)
class DatasetFormat:
    """An entry of `DATASET_FORMATS`."""

    parse_row: Callable[[Row], list[OfflineSample]]
    expected_columns: str
    """A description of a valid row, for error messages."""


def parse_supervised_row(row: Row) -> list[OfflineSample]:
    """Return the row's chat or text."""
    sample = _parse_sample(row)
    history = sample.content
    if isinstance(history, History):
        targets = [history[index] for index in history.get_assistant_indices(sample.target_start)]
        if not any(message["content"].strip() or message.get("tool_calls") for message in targets):
            raise InputError("The completion to train on is empty.")
    return [sample]


def parse_preference_row(row: Row) -> list[OfflineSample]:
    """Return the chosen sample with reward 1, and the rejected sample with reward 0."""
    chosen = _get_required_value(row, "chosen")
    rejected = _get_required_value(row, "rejected")
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise InputError("One of 'chosen' and 'rejected' is text, and the other is not.")
    if isinstance(chosen, str) and not chosen.strip():
        raise InputError("The column 'chosen' is empty.")
    if chosen == rejected:
        raise InputError("'chosen' and 'rejected' are identical.")
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        samples = _parse_chat_pair(row, chosen, rejected)
    elif "prompt" in row:
        samples = [_append_completion(row, completion) for completion in (chosen, rejected)]
    else:
        samples = _parse_text_pair(row, chosen, rejected)
    return [replace(sample, reward=reward) for sample, reward in zip(samples, (1.0, 0.0), strict=True)]


def parse_unpaired_row(row: Row) -> list[OfflineSample]:
    """Return the two samples of a pair, or the row's sample with a reward that is above 0 if it is desirable."""
    if is_pair(row):
        return parse_preference_row(row)
    reward = read_label(row)
    (sample,) = parse_supervised_row(row) if reward > 0 else [_parse_sample(row)]
    if isinstance(sample.content, History):  # The label rates the response to the last user message.
        last_target = sample.content.get_assistant_indices(sample.target_start)[-1]
        messages = sample.content.messages[:last_target]
        response_start = max((index + 1 for index, entry in enumerate(messages) if entry["role"] == "user"), default=0)
        sample = replace(sample, target_start=sample.target_start or response_start)
    return [replace(sample, reward=reward)]


def is_pair(row: Row) -> bool:
    """Return whether `row` has a value for `chosen` or `rejected`."""
    return any(isinstance(value := row.get(name), str | list | History) and value for name in ("chosen", "rejected"))


def parse_rewarded_row(row: Row) -> list[OfflineSample]:
    """Return the row's chat or text with its reward."""
    if "reward" not in row:
        raise InputError(
            f"Training needs a reward, but the row has only the columns {list(row)}. Pass a reward function, or select "
            "a recipe that needs none, such as sft, dpo or kto."
        )
    sample = _parse_sample(row)
    with suppress(TypeError, ValueError, OverflowError):
        reward = float(row["reward"])
        if math.isfinite(reward):
            return [replace(sample, reward=reward)]
    raise InputError(f"The reward {row['reward']!r:.100} is not a finite number.")


def parse_stepwise_row(row: Row) -> list[OfflineSample]:
    """Return the row's prompt with its labelled steps."""
    steps = _parse_json_list(_get_required_value(row, "completions"))
    labels = _parse_json_list(_get_required_value(row, "labels"))
    if not isinstance(steps, list) or not steps or not all(isinstance(step, str) and step.strip() for step in steps):
        raise InputError(f"The column 'completions' must be a list of non-empty strings, not {steps!r:.100}.")
    if not isinstance(labels, list) or not all(str(label).lower() in _LABEL_VALUES for label in labels):
        raise InputError(f"The column 'labels' must be a list of true or false, not {labels!r:.100}.")
    if len(steps) != len(labels):
        raise InputError(f"The row has {len(steps)} steps and {len(labels)} labels.")
    parsed_labels = [_LABEL_VALUES[str(label).lower()] for label in labels]
    return [OfflineSample(_parse_prompt(row), steps=tuple(zip(steps, parsed_labels, strict=True)))]


DATASET_FORMATS = {
    "supervised": DatasetFormat(
        parse_supervised_row, "`messages` with an assistant turn, or `prompt` and `completion`, or `text`"
    ),
    "preference": DatasetFormat(
        parse_preference_row,
        "`chosen` and `rejected` that differ, as texts or lists of messages, with or without a `prompt`",
    ),
    "unpaired": DatasetFormat(
        parse_unpaired_row,
        "true or false in `label`, with `prompt` and `completion`, or `messages`; or a pair, `chosen` and `rejected`",
    ),
    "rewarded": DatasetFormat(
        parse_rewarded_row, "a number in `reward`, with `messages`, or `prompt` and `completion`, or `text`"
    ),
    "stepwise": DatasetFormat(
        parse_stepwise_row, "`prompt`, a list of steps in `completions`, and one true or false per step in `labels`"
    ),
}
"""The keys are the values of the public argument `form`."""


def parse_samples(row: Row, format_name: str) -> list[OfflineSample]:
    """Parse `row` in the format `format_name`. An `InputError` also describes the columns of that format."""
    dataset_format = DATASET_FORMATS[format_name]
    try:
        return dataset_format.parse_row(row)
    except InputError as error:
        raise InputError(f"{error} Expected: {dataset_format.expected_columns}.") from error


def infer_format(row: Mapping[str, object]) -> str:
    """Return the key of `DATASET_FORMATS` that the column names of `row` indicate."""
    has_boolean_label = str(row.get("label")).lower() in ("true", "false")  # A CSV cell is a string.
    default = "unpaired" if has_boolean_label and "completion" in row else "supervised"
    return next((format_name for column, format_name in _FORMAT_BY_COLUMN.items() if column in row), default)


def convert_trlx_data[Source](data: Source) -> Source | list[Row]:
    """Convert trlX's `[samples, rewards]` to rows. Return other `data` unchanged.

    Each sample is a text, or a pair of a prompt and its completion.
    """
    if not isinstance(data, list | tuple) or len(data) != 2:
        return data
    if not all(isinstance(item, Collection) and not isinstance(item, str | Mapping) for item in data):
        return data
    samples, rewards = data
    if any(isinstance(reward, Mapping) for reward in rewards):  # `data` is two lists of messages.
        return data
    if len(samples) != len(rewards):
        raise InputError(f"The data has {len(samples)} samples and {len(rewards)} rewards.")
    rows: list[Row] = []
    for sample, reward in zip(samples, rewards, strict=True):
        prompt, completion = sample if isinstance(sample, list | tuple) and len(sample) == 2 else ("", sample)
        rows.append({"prompt": prompt, "completion": completion, "reward": reward})
    return rows


def _parse_text_pair(row: Row, chosen: str, rejected: str) -> list[OfflineSample]:
    """Parse a pair whose prompt is implicit: the common prefix of the two texts, up to its last whitespace."""
    common_prefix = chosen[: get_common_prefix_length(chosen, rejected)]
    if len(common_prefix.split()) < _MIN_IMPLICIT_PROMPT_WORDS:
        _reject_unmapped_prompt(row, [chosen, rejected])
    target_start = max(0, common_prefix.rfind(" "), common_prefix.rfind("\n"))
    return [OfflineSample(chosen, target_start), OfflineSample(rejected, target_start)]


def _reject_unmapped_prompt(row: Row, texts: Sequence[str]) -> None:
    """Raise `InputError` if a column holds a chat, or a sentence that `texts` lack. It is probably their prompt."""
    for name, value in row.items():
        is_sentence = isinstance(value, str) and " " in value.strip()
        is_chat = isinstance(value, list) and any(
            isinstance(item, Mapping) and {"role", "from"} & item.keys() for item in value
        )
        if is_chat or (is_sentence and not any(value.strip() in text for text in texts)):
            raise InputError(
                f"The row has no 'prompt'. If {name!r} is the prompt, set columns.prompt={name}. "
                "Otherwise remove that column."
            )


def _parse_chat_pair(row: Row, chosen: object, rejected: object) -> list[OfflineSample]:
    """Parse two lists of messages, which are trained on from the first message in which they differ."""
    histories = [_parse_history(chosen, row), _parse_history(rejected, row)]
    # If the lists are complete chats, `prompt` usually repeats their first messages.
    prompt = row.get("prompt")
    is_prompt_separate = (
        isinstance(prompt, list) and _parse_prompt(row).messages != histories[0].messages[: len(prompt)]
    )
    if is_prompt_separate or histories[0][0]["role"] == "assistant":
        histories = [history.with_messages([*_parse_prompt(row), *history]) for history in histories]
    message_pairs = zip(*histories, strict=False)
    differing_indices = (index for index, (left, right) in enumerate(message_pairs) if left != right)
    target_start = next(differing_indices, min(map(len, histories)))
    samples = [_build_chat_sample(history, target_start) for history in histories]
    if any(history[target_start]["role"] != "assistant" for history in histories):
        raise InputError(
            f"'chosen' and 'rejected' first differ in message {target_start + 1}, which is not an assistant message."
        )
    return samples


def _parse_sample(row: Row) -> OfflineSample:
    """Parse `messages`, or else `prompt` and `completion`, or else `text`."""
    if row.get("messages") is not None:
        history = _parse_history(_parse_json_list(row["messages"]), row)
        if history[-1]["role"] != "assistant" and row.get("completion"):
            return _append_completion(row | {"prompt": history}, row["completion"])
        is_prompt_separate = history[0]["role"] == "assistant" and row.get("prompt") not in (None, row["messages"])
        return _append_completion(row, history) if is_prompt_separate else _build_chat_sample(history)
    if row.get("completion") is not None or ("completion" in row and "text" not in row):
        return _append_completion(row, _get_required_value(row, "completion"))
    if isinstance(row, UnnamedRow):
        content = row["prompt"]
    elif row.get("prompt") is not None:
        raise InputError(
            f"The row has a 'prompt' but no completion: its columns are {list(row)}. Set columns.completion=<column>, "
            "or columns.text=<column> to train on all tokens of a text."
        )
    else:
        content = _get_required_value(row, "text", expected_names="'messages', 'completion' or 'text'")
    if isinstance(content, list | History):
        return _build_chat_sample(_parse_history(content, row))
    if not isinstance(content, str) or not content.strip():
        raise InputError(f"There is no text to train on, only {content!r:.100}.")
    return OfflineSample(content)


def _append_completion(row: Row, completion: object) -> OfflineSample:
    """Return the row's prompt followed by `completion`, which is a string or a list of messages."""
    prompt = _parse_prompt(row)
    if isinstance(completion, str):
        completion_messages = History([{"role": "assistant", "content": completion}])
    else:
        completion_messages = _parse_history(completion, row)
    return _build_chat_sample(prompt.with_messages([*prompt, *completion_messages]), target_start=len(prompt))


def _parse_prompt(row: Row) -> History:
    prompt = _get_required_value(row, "prompt")
    return _parse_history([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, row)


def _parse_history(messages: object, row: Row) -> History:
    """Return `messages` as a `History` with the row's `tools` and `chat_template_kwargs`."""
    if not isinstance(messages, list | tuple | History) or not messages:
        raise InputError(f"{messages!r:.100} is not text or a list of messages.")
    return History(messages, get_tools(row), get_chat_template_kwargs(row))


def _build_chat_sample(history: History, target_start: int = 0) -> OfflineSample:
    if not history.get_assistant_indices(target_start):
        raise InputError("The chat has no assistant turn to train on.")
    return OfflineSample(history, target_start)


def _get_required_value(row: Row, name: str, expected_names: str | None = None) -> object:
    """Return `row[name]`. Raise `InputError` if it is missing, None or NaN."""
    if name not in row:
        raise InputError(
            f"The row has no column {expected_names or repr(name)}, only {list(row)}. "
            "Map one with columns.<standard name>=<column>."
        )
    value = row[name]
    if value is None or value != value:
        raise InputError(f"The column {name!r} is empty.")
    return value


def _parse_json_list(value: object) -> object:
    """Parse a string as JSON, which is how a CSV cell holds a list. Return other values unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{value!r:.100} is not a list, nor a list written as JSON.") from error
