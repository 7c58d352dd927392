"""Reports the text of a completion while it is being sampled."""

import time
from collections.abc import Callable

import numpy as np
from tensordict import TensorDict

from rlmods.chat.messages import Message
from rlmods.chat.reasoning import get_reasoning
from rlmods.chat.tool_calls import find_first_call
from rlmods.core.sampler import Reply, Sampler, Sampling
from rlmods.core.turn_sampler import TurnSampler
from rlmods.envs.agents.protocol import ChatResponse

_HOLDBACK_CHARACTERS = 64
"""The end of the text is withheld, since it may be the start of a delimiter, a tool call or a stop string."""
_REPORT_INTERVAL_SECONDS = 0.03
_REPORT_COST_FACTOR = 50
"""Each report parses the whole completion. This many times its duration passes before the next, to bound that cost."""


class StreamingTurnSampler(TurnSampler):
    """A `TurnSampler` that passes the reasoning and the content so far to `on_progress`."""

    def __init__(
        self, sampler: Sampler, episode: TensorDict, sampling: Sampling, on_progress: Callable[[ChatResponse], None]
    ) -> None:
        super().__init__(sampler, episode, sampling)
        self._on_progress = on_progress
        self._holdback = max([_HOLDBACK_CHARACTERS, *map(len, sampling.stop)])

    async def _request_chunk(self, context: list[int], sampling: Sampling) -> Reply:
        completion = Reply([], [], [], truncated=False)
        next_report_time = 0.0
        async for chunk in self._sampler.stream(context, sampling):
            completion.tokens += chunk.tokens
            completion.log_probs += chunk.log_probs
            completion.versions += chunk.versions
            completion.truncated = chunk.truncated
            completion.records = chunk.records
            if (start_time := time.monotonic()) >= next_report_time:
                self._report_progress(np.array(context + completion.tokens))
                duration = time.monotonic() - start_time
                next_report_time = start_time + max(_REPORT_INTERVAL_SECONDS, _REPORT_COST_FACTOR * duration)
        return completion

    def _report_progress(self, tokens: np.ndarray) -> None:
        prefill = self._history[-1] if self._history.has_prefill else None
        message = remove_prefill(self._parse_row_tokens(tokens), prefill)
        content = message["content"]
        reasoning = get_reasoning(message)
        if first_call := find_first_call(self._format.tool_call_parsers, content):
            content = content[: first_call[0]]
        content = content[: -self._holdback].rstrip()
        if not content:
            reasoning = reasoning[: -self._holdback].rstrip()
        self._on_progress(ChatResponse(content=content, reasoning=reasoning, prompt_tokens=self._prompt_length))


def remove_prefill(message: Message, prefill: Message | None) -> Message:
    """Return the part of `message` that the model added to `prefill`."""
    if prefill is None:
        return message
    content = message["content"].removeprefix(prefill["content"])
    reasoning = get_reasoning(message).removeprefix(get_reasoning(prefill))
    return message | {"content": content, "reasoning_content": reasoning}
