"""The base class of the rewards that read a whole chat and benefit from batching."""

import re
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from itertools import islice

from rlmods.chat.history import History
from rlmods.envs.rewards.errors import RewardError
from rlmods.envs.rewards.reward import Reward
from rlmods.envs.rewards.timeouts import call_with_timeout
from rlmods.utils.concurrency import AsyncBatcher, maybe_await
from rlmods.utils.errors import InputError

type Scores = list[float | None]

_PLACEHOLDER = re.compile(r"\{(prompt|completion|chat)\}")


class TextReward(Reward):
    """Scores the groups that end in the same event loop iteration with one call of `score_batch`.

    Args:
        template: The text to score. `{prompt}` and `{completion}` are replaced by those texts, and `{chat}` by the
            transcript. None of them includes the model's reasoning. With None, the `History` is scored.
        weight: Multiplies the score.
        name: The name in metrics and under `rewards`.
    """

    def __init__(self, template: str | None, weight: float, name: str) -> None:
        if template is not None and not {"completion", "chat"} & set(_PLACEHOLDER.findall(template)):
            raise InputError(f"A reward's template must contain {{completion}} or {{chat}}, unlike {template!r}.")
        super().__init__(self._score_group, weight=weight, name=name)
        self.template = template
        self._batcher = AsyncBatcher(self._score_groups)

    def score_batch(self, contents: Sequence[History | str]) -> Scores | Awaitable[Scores]:
        """Return a score or None for each item, which is a string if there is a template. It may be async."""
        raise NotImplementedError(f"{type(self).__name__} must define score_batch(contents).")

    async def _invoke(self, arguments: Mapping[str, object]) -> object:
        """Call the function without a timeout, since `_score_groups` applies it to the batched call."""
        return await maybe_await(self.fn(**arguments))

    async def _score_group(self, histories: Sequence[History]) -> Scores:
        histories = [history.without_reasoning() for history in histories]
        contents = histories if self.template is None else [self._fill_template(history) for history in histories]
        (scores,) = await self._batcher([contents])
        return scores

    async def _score_groups(self, groups: list[Sequence[History | str]]) -> list[Scores]:
        contents = [content for group in groups for content in group]
        scores: Scores = await call_with_timeout(self, partial(self.score_batch, contents), len(groups))
        if len(scores) != len(contents):
            raise RewardError(f"{self!r} returned {len(scores)} values for {len(contents)} completions.")
        remaining_scores = iter(scores)
        return [list(islice(remaining_scores, len(group))) for group in groups]

    def _fill_template(self, history: History) -> str:
        values = {"prompt": history.prompt, "completion": history.completion, "chat": history.transcript}
        return _PLACEHOLDER.sub(lambda match: values[match[1]], self.template or "")
