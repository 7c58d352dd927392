"""A reward for a reasoning block followed by a response."""

from collections.abc import Sequence

from tensordict import TensorDict

from rlmods.chat.format import get_chat_format
from rlmods.chat.history import History
from rlmods.chat.reasoning import REASONING_SYNTAXES, ReasoningSyntax, get_reasoning_split
from rlmods.envs.rewards.reward import Reward


class FormatReward(Reward):
    """1 if the completion starts with one closed block of reasoning and a response follows it, else 0.

    Neither may be blank. The delimiters are the model's, or `<think>` and `</think>` if it has none.

    Args:
        weight: Multiplies the reward.
        name: The name in metrics and under `rewards`.

    Example:
        >>> from rlmods.envs import FormatReward
        >>> FormatReward().score(completions=["<think>2 + 2 = 4.</think>4", "4"])
        [1.0, 0.0]
    """

    def __init__(self, *, weight: float = 1.0, name: str = "format") -> None:
        super().__init__(self._check_formats, weight=weight, name=name)

    def may_read(self, column: str) -> bool:
        return False

    def _check_formats(self, histories: Sequence[History], episodes: Sequence[TensorDict] = ()) -> list[bool]:
        syntaxes = [get_chat_format(episodes[0]["tokenizer"]).reasoning] if episodes else REASONING_SYNTAXES.values()
        return [any(_is_well_formed(history, syntax) for syntax in syntaxes) for history in histories]


def _is_well_formed(history: History, syntax: ReasoningSyntax) -> bool:
    split = get_reasoning_split(history.last_completion_message)
    if not (split and split.reasoning.strip() and split.content.strip()):
        return False
    text = split.reasoning + split.content
    if syntax.opening_regex.search(text) or (not syntax.requires_opening and syntax.closing_regex.search(text)):
        return False
    if not split.opening.strip():  # Without a chat template, the prompt text itself may open the reasoning.
        return syntax.opens_reasoning(syntax.find_prompt_suffix(history.prompt))
    return syntax.is_opening(split.opening)
