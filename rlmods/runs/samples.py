"""A few episodes of a batch as text, for the console and the loggers."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensordict import TensorDict

from rlmods.chat.history import History
from rlmods.chat.messages import Message
from rlmods.chat.reasoning import get_completion
from rlmods.core.batch import Episodes, compute_episode_returns, group_rows_by_id
from rlmods.utils.credentials import redact_text

_REQUIRED_KEYS = ("history", "reward", "action_mask")
_MAX_GROUP_COUNT = 8
_MAX_EPISODES_PER_GROUP = 2
MAX_TEXT_LENGTH = 4000


@dataclass(frozen=True)
class EpisodeSample:
    """One episode. Its texts have at most `MAX_TEXT_LENGTH` characters each, and their credentials are redacted.

    Attributes:
        prompt: The messages before the first sampled one.
        completion: The later messages, including tool calls and their results.
        reward: The return, or None if it is missing.
        rewards: The reward components that the episode has, by name.
        length: The number of sampled tokens.
        truncated: Whether a limit ended the episode.
        task: The name of the task or the evaluation set, if it has one.
    """

    prompt: str
    completion: str
    reward: float | None
    rewards: dict[str, float]
    length: int
    truncated: bool
    task: str | None = None


def select_samples(batch: TensorDict) -> list[EpisodeSample]:
    """Return the first episodes of evenly spaced groups, so that the selection does not depend on the rewards."""
    if not (len(batch) and all(key in batch for key in _REQUIRED_KEYS) and isinstance(batch[0]["history"], History)):
        return []
    episodes = Episodes.from_batch(batch)
    returns = compute_episode_returns(batch)
    lengths = episodes.sum(batch["action_mask"].sum(1))
    if "sampled_tokens" in batch:  # Dynamic sampling clears the `action_mask` of a dropped group.
        lengths = batch["sampled_tokens"][episodes.last_row]
    group_ids = batch["group_id"][episodes.last_row] if "group_id" in batch else episodes.last_row
    groups = group_rows_by_id(group_ids)
    group_count = min(len(groups), _MAX_GROUP_COUNT)
    return [
        _build_sample(batch[int(episodes.last_row[index])], float(returns[index]), int(lengths[index]))
        for group_index in range(group_count)
        for index in groups[group_index * len(groups) // group_count][:_MAX_EPISODES_PER_GROUP]
    ]


def shorten_text(text: str, max_length: int) -> str:
    """Return at most `max_length` characters: the start and the end of `text`, around a marker."""
    if len(text) <= max_length:
        return text
    marker = " [...] "
    head_length = (max_length - len(marker)) // 2
    return text[:head_length] + marker + text[-head_length:]


def _build_sample(row: TensorDict, episode_return: float, length: int) -> EpisodeSample:
    history: History = row["history"]
    turn_count = max(1, int(row.get("turns", 1)))
    assistant_indices = [index for index, message in enumerate(history) if message["role"] == "assistant"]
    prompt_length = assistant_indices[-turn_count:][0] if assistant_indices else len(history)
    rewards = {name: float(value) for name, value in row.get("rewards", {}).items()}
    return EpisodeSample(
        prompt=_format_messages(history.messages[:prompt_length]),
        completion=_format_messages(history.messages[prompt_length:]),
        reward=episode_return if math.isfinite(episode_return) else None,
        rewards={name: value for name, value in rewards.items() if math.isfinite(value)},
        length=length,
        truncated=bool(row.get("truncated", False)),
        task=row["task"] if "task" in row else None,
    )


def _format_messages(messages: Sequence[Message]) -> str:
    """Return the text of `messages`. If there are several, each starts with its role."""
    paragraphs = []
    for message in messages:
        parts = [get_completion(message) if message["role"] == "assistant" else message["content"]]
        parts += [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or ()]
        label = f"[{message['role']}] " if len(messages) > 1 else ""
        paragraphs.append(label + "\n".join(filter(None, parts)))
    return shorten_text(redact_text("\n".join(paragraphs)), MAX_TEXT_LENGTH)
