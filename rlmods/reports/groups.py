"""Converts the rows of a group of episodes to the JSON data that the page displays."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, TypedDict

from rlmods.core.token_columns import decode_record, decode_token_values
from rlmods.reports.messages import MessageView, build_message_view
from rlmods.reports.rollout_files import RolloutRecord, Rows, group_rows
from rlmods.reports.token_decoder import TokenDecoder
from rlmods.runs.run_directory import RolloutFile

type TokenView = tuple[str] | tuple[str, float, float]
"""The text of a token and, if the policy sampled it, its log-prob and advantage."""

_MAX_INFO_CHARACTERS = 500


class EpisodeView(TypedDict):
    """The JSON data of an episode on the page. `messages` excludes the group's prompt."""

    messages: list[MessageView]
    reward: float | None
    components: dict[str, float]
    truncated: bool
    dropped: bool
    failure: str | None
    length: int
    tokens: list[TokenView] | None


class GroupView(TypedDict):
    """The JSON data of a group on the page. `step` and `prefix` are those of its `RolloutFile`."""

    step: int
    prefix: str
    id: int
    task: str | None
    prompt_id: int
    prompt: list[MessageView]
    info: dict[str, str]
    episodes: list[EpisodeView]


def build_group_view(file: RolloutFile, rows: Rows, decoder: TokenDecoder | None) -> GroupView:
    episode_rows = group_rows([decode_record(row) for row in rows], "episode_id")
    episodes = [_build_episode_view(segments, decoder) for segments in episode_rows]
    prompt = _find_shared_prompt([episode["messages"] for episode in episodes])
    for episode in episodes:
        episode["messages"] = episode["messages"][len(prompt) :]
    task, prompt_id = get_prompt_key(rows)
    return GroupView(
        step=file.step,
        prefix=file.prefix,
        id=rows[0].get("group_id", 0),
        task=task,
        prompt_id=prompt_id,
        prompt=prompt,
        info={name: str(value)[:_MAX_INFO_CHARACTERS] for name, value in (rows[0].get("info") or {}).items()},
        episodes=episodes,
    )


def get_prompt_key(rows: Rows) -> tuple[str | None, int]:
    """Return the task or the evaluation set of a group, and the index of its prompt."""
    row = rows[0]
    index = row["prompt_id"] if "prompt_id" in row else row.get("group_id", 0)
    return str(row["task"]) if row.get("task") else None, index


def compute_return(rows: Rows) -> float | None:
    """Return the final reward plus the per-turn rewards of the episode with `rows`, or None if it has no reward."""
    reward = rows[-1].get("reward")
    return None if reward is None else _round_float32(reward + _sum_turn_rewards(rows))


def _sum_turn_rewards(rows: Rows) -> float:
    return sum(sum(decode_token_values(row.get("token_rewards", []))) for row in rows)


def _round_float32(value: float) -> float:
    """Round to the precision of float32, in which a reward of 0.4 is saved as 0.4000000059604645."""
    return float(f"{value:.7g}")


def _find_shared_prompt(chats: Sequence[list[MessageView]]) -> list[MessageView]:
    """Return the common prefix of `chats` before any assistant message. It excludes the last message of each chat."""
    prompt = []
    for message, *other_messages in zip(*(chat[:-1] for chat in chats), strict=False):
        if any(other != message for other in other_messages) or message["role"] == "assistant":
            break
        prompt.append(message)
    return prompt


def _build_episode_view(rows: Rows, decoder: TokenDecoder | None) -> EpisodeView:
    last_row = rows[-1]
    turn_reward = _sum_turn_rewards(rows)
    action_count = sum(sum(row.get("action_mask", ())) for row in rows)
    tokens = [token for row in rows for token in _build_token_views(row, decoder)] if decoder else []
    return EpisodeView(
        messages=list(map(build_message_view, (last_row.get("history") or {}).get("messages", []))),
        reward=compute_return(rows),
        components=last_row.get("rewards", {}) | ({"per turn": turn_reward} if turn_reward else {}),
        truncated=last_row.get("truncated", False),
        dropped=last_row.get("dropped", False),
        failure=last_row.get("failure"),
        length=action_count or last_row.get("sampled_tokens", 0),
        tokens=tokens or None,
    )


def _build_token_views(row: RolloutRecord, decoder: TokenDecoder) -> Iterator[TokenView]:
    """Yield a view of each token of `row`, from the first action token."""
    action_mask = row.get("action_mask", [])
    if True not in action_mask:
        return
    start = action_mask.index(True)
    tokens = row["tokens"] + [0] * (len(row["attention_mask"]) - len(row["tokens"]))  # Trailing zeros are not saved.
    texts = decoder.decode_tokens(tokens, start)
    columns = (_replace_nonfinite(row.get(key, [])[start:]) for key in ("action_mask", "sample_log_probs", "advantage"))
    token_fields: Iterator[tuple[Any, ...]] = zip_longest(texts, *columns, fillvalue=0)
    for text, is_action, log_prob, advantage in token_fields:
        yield (str(text), round(log_prob, 3), round(advantage, 3)) if is_action else (str(text),)


def _replace_nonfinite(values: list[float]) -> list[float]:
    """Replace NaN and infinities with 0, since the page could not parse its JSON data with them."""
    return values if math.isfinite(sum(values)) else [value if math.isfinite(value) else 0 for value in values]
