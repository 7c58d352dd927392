"""An adapter for reward functions that were written for TRL."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensordict import TensorDict

from rlmods.chat.messages import Message
from rlmods.chat.reasoning import get_completion, remove_reasoning_keys
from rlmods.envs.rewards.reward import Reward, RewardFunction, collect_data_columns
from rlmods.envs.transform import Transform
from rlmods.utils.concurrency import gather
from rlmods.utils.errors import InputError

_TRL_ARGUMENTS = ("completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class _TrainerState:
    """The field of transformers' `TrainerState` that reward functions can read."""

    global_step: int


class TRLReward(Transform):
    """Calls TRL's reward functions with TRL's arguments, and adds their weighted sum to `reward`.

    As in TRL, None means that a function does not apply to a row. The reward is NaN only if all functions return None.

    Args:
        functions: One reward function, or a sequence of them. Each may be synchronous or async.
        weights: One weight per function. Defaults to 1 for each.

    Example:
        >>> from rlmods.envs import TRLReward
        >>> def count_characters(completions, **kwargs):
        ...     return [len(completion) for completion in completions]
        >>> def reward_digits(completions, **kwargs):
        ...     return [1.0 if completion.isdigit() else None for completion in completions]
        >>> TRLReward([count_characters, reward_digits], weights=[0.5, 2.0]).score(completions=["42", "no"])
        [3.0, 1.0]
    """

    weight = 1.0
    """Multiplies the weighted sum."""

    def __init__(
        self, functions: RewardFunction | Sequence[RewardFunction], weights: Sequence[float] | None = None
    ) -> None:
        functions = list(functions) if isinstance(functions, Sequence) else [functions]
        if weights is None:
            weights = [1.0] * len(functions)
        if not functions or len(weights) != len(functions):
            raise InputError(
                "TRLReward needs at least one function and one weight per function, "
                f"not {len(functions)} functions and {len(weights)} weights."
            )
        self.rewards = [Reward(function, weight=weight) for function, weight in zip(functions, weights, strict=True)]
        self.out_keys = ["reward", *(("rewards", reward.name) for reward in self.rewards)]

    def score(self, **columns: Sequence[object]) -> list[float]:
        """Return the weighted sum for each row of `columns`, which are in TRL's format, without an environment."""
        scores_by_function = [reward.score(**columns) for reward in self.rewards]
        return [self._compute_weighted_sum(scores) for scores in zip(*scores_by_function, strict=True)]

    def check_row(self, info: Mapping[str, object]) -> None:
        for reward in self.rewards:
            reward.check_row({**info, **dict.fromkeys(_TRL_ARGUMENTS)})

    def uses_column(self, column: str) -> bool:
        return self.may_read(column) and any(reward.uses_column(column) for reward in self.rewards)

    def get_declared_columns(self) -> set[str]:
        return {name for reward in self.rewards for name in reward.get_declared_columns()}

    async def on_group_end(self, episodes: Sequence[TensorDict]) -> None:
        prompts, completions = zip(*map(_get_prompt_and_completion, episodes), strict=True)
        arguments = {
            **collect_data_columns(episodes),
            "prompts": list(prompts),
            "completions": list(completions),
            "completion_ids": list(map(_get_completion_ids, episodes)),
            "trainer_state": _TrainerState(global_step=int(episodes[0]["version"])),
            "log_metric": partial(_log_metric, episodes),
            "log_extra": partial(_log_extra, episodes),
        }
        scores_by_function = await gather(reward.call_function(arguments, len(episodes)) for reward in self.rewards)
        for episode, scores in zip(episodes, zip(*scores_by_function, strict=True), strict=True):
            for reward, score in zip(self.rewards, scores, strict=True):
                episode["rewards", reward.get_key_name(episode)] = score
            episode["reward"] = episode["reward"] + self.weight * self._compute_weighted_sum(scores)

    def _compute_weighted_sum(self, scores: Sequence[float]) -> float:
        pairs = zip(self.rewards, scores, strict=True)
        terms = [reward.weight * score for reward, score in pairs if not math.isnan(score)]
        return sum(terms) if terms else math.nan


def _get_prompt_and_completion(episode: TensorDict) -> tuple[str, str] | tuple[list[Message], list[Message]]:
    """Return two strings if the data's prompt is a string, and otherwise two lists of messages."""
    prompt = episode["prompt"]
    history = episode["history"]
    if isinstance(prompt, str):
        return prompt, history.completion
    turn_count = int(episode["turns"])
    start = history.get_assistant_indices()[-turn_count] if turn_count else len(history)
    # TRL's functions expect the reasoning inside `content`.
    completion = [
        remove_reasoning_keys(message) | {"content": get_completion(message)} for message in history.messages[start:]
    ]
    return list(prompt), completion


def _get_completion_ids(episode: TensorDict) -> list[int]:
    """Return the tokens from the first action token on."""
    return episode["tokens"][episode["action_mask"].cumsum(0) > 0].tolist()


def _log_metric(episodes: Sequence[TensorDict], name: str, value: float) -> None:
    for episode in episodes:
        episode["metrics", name] = float(value)


def _log_extra(episodes: Sequence[TensorDict], column: str, values: Sequence[object]) -> None:
    for episode, value in zip(episodes, values, strict=True):
        episode["info"].setdefault("log_extra", {})[column] = value
