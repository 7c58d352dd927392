"""One sampling request, and its progress through the engine."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from rlmods.core.sampler import Reply, Sampler, Sampling
from rlmods.core.stopping import StopConditions
from rlmods.inference.top_tokens import TopTokenRecorder, stream_tokens
from rlmods.utils.errors import InputError


@dataclass(eq=False)
class Conversation:
    """The key under which each turn of an episode reuses the KV cache of the previous turn."""

    is_open: bool = True
    has_started: bool = False


@dataclass(eq=False)
class Request:
    """A prompt and its completion so far. `future` resolves to the completion when that ends."""

    prompt: np.ndarray
    sampling: Sampling
    stop_conditions: StopConditions
    future: asyncio.Future[Reply]
    on_token: Callable[[Reply], None] | None = None
    """For streaming: receives each sampled token."""
    completion: Reply = field(default_factory=lambda: Reply([], [], [], truncated=False))
    scheduled_count: int = 0
    """The number of tokens that were scheduled for sampling. Those beyond `completion` are still on the device."""

    def __post_init__(self) -> None:
        self.rng = random.Random(self.sampling.seed)
        top_k = self.sampling.effective_top_k if self.sampling.temperature else 1
        self.sampling_values = self.sampling.log_prob_temperature, top_k, self.sampling.top_p
        """The temperature, top-k and top-p, in the encoding of `SamplingBatch`."""
        self.top_tokens = TopTokenRecorder(self.sampling)
        conversation = self.sampling.conversation
        self.conversation = conversation if isinstance(conversation, Conversation) else None

    @property
    def last_token(self) -> int:
        return self.completion.tokens[-1] if self.completion.tokens else int(self.prompt[-1])

    def get_context(self) -> np.ndarray:
        """Return the prompt followed by the completion so far."""
        return np.concatenate([self.prompt, self.completion.tokens]) if self.completion.tokens else self.prompt

    def append_tokens(self, tokens: list[int], log_probs: list[float], version: int) -> None:
        """Add sampled tokens to the completion, up to the first that ends it, and resolve `future` at its end."""
        completion = self.completion
        start = len(completion.tokens)
        if self.stop_conditions.append(completion, tokens, log_probs, version):
            completion.records = self.top_tokens.build_records(len(completion.tokens))
            self.future.set_result(completion)
        if self.on_token:
            stream_tokens(completion, start, self.on_token)


def create_request(
    sampler: Sampler, prompt: np.ndarray, sampling: Sampling, on_token: Callable[[Reply], None] | None
) -> Request:
    """Create a request on the running event loop, with `max_new_tokens` limited by the sampler's context length."""
    if sampling.stop and sampler.tokenizer is None:
        raise InputError("Stop strings need a tokenizer: TransformersWrapper(model, tokenizer).")
    if sampler.context_length and len(prompt) + sampling.max_new_tokens > sampler.context_length:
        sampling = replace(sampling, max_new_tokens=sampler.context_length - len(prompt))
    stop_conditions = StopConditions(sampling, sampler.end_tokens, sampler.tokenizer)
    return Request(prompt, sampling, stop_conditions, asyncio.get_running_loop().create_future(), on_token)
