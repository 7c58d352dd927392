"""The token-in, token-out interface of all samplers."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeIs

import torch
from tensordict import TensorDict

from rlmods.chat.format import get_chat_format
from rlmods.chat.history import History
from rlmods.chat.images import Image
from rlmods.core.batch import append_tokens, create_empty_row, stack_rows, to_scalar_tensors
from rlmods.core.token_records import TokenRecord
from rlmods.core.turn_sampler import TurnSampler, check_generation
from rlmods.utils.closeable import Closeable
from rlmods.utils.concurrency import gather, run_blocking
from rlmods.utils.errors import InputError, check_at_least
from rlmods.utils.interfaces import check_renamed_members
from rlmods.utils.seeds import derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SAMPLER_OVERRIDE: ContextVar[tuple[Sampler, Sampler] | None] = ContextVar("sampler_override", default=None)
"""A pair `(policy, replica)`: in this context, the policy's sampling requests run on the replica's engine.

`AsyncCollector` sets it in the task of each group, where the learner may be updating the policy's weights. User code
in that task, such as a judge or a simulated user, can hold the policy itself, so no argument could redirect its calls.
Only `TransformersWrapper` reads it, in `sample`, `stream` and `conversation`. Scoring is never redirected.
"""
Prompt = str | History | Sequence[Mapping[str, object]]
DEFAULT_CANDIDATE_LIMIT = 128
"""The `top_k` of candidate replay if only `top_p` is set, whose candidates could be most of the vocabulary."""


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of one request.

    Args:
        max_new_tokens: The maximum length of the completion.
        temperature: Divides the logits. 0 selects greedy decoding.
        top_k: Sample only from this many of the most probable tokens.
        top_p: Sample only from the most probable tokens that reach this cumulative probability.
        stop: One or more strings that end the completion.
        end_tokens: Token ids that end the completion, in addition to the model's end-of-sequence ids.
        seed: Makes the request reproducible.
        images: The images whose placeholder tokens are in the prompt, in order.
        conversation: A key from `Sampler.conversation`, to reuse the KV cache of the previous turn.
        max_reasoning_tokens: After this many tokens of a turn, open reasoning is closed. `Sampler.sample_turn` applies
            it, and `Sampler.sample` does not.
        replay_candidates: With `top_k` or `top_p`, record the tokens that they leave, and normalize log-probs over
            these. `top_k` then defaults to 128.
        replay_routing: Record the experts that each token is routed to, if the sampler reports them.
        top_log_probs: Record this many of the most probable tokens at each position, with their log-probs. It implies
            `replay_candidates`.
        recorded_length: The number of prompt tokens whose routing an earlier turn has recorded.

    Example:
        >>> from rlmods import Sampling
        >>> sampling = Sampling(max_new_tokens=16, temperature=0, stop="Question:")
        >>> sampling.stop, sampling.log_prob_temperature
        (('Question:',), 1.0)
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop: Sequence[str] = ()
    end_tokens: Sequence[int] = ()
    seed: int | None = None
    images: Sequence[Image] = ()
    conversation: Hashable = None
    max_reasoning_tokens: int | None = None
    replay_candidates: bool = False
    replay_routing: bool = False
    top_log_probs: int = 0
    recorded_length: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        check_at_least(1, max_new_tokens=self.max_new_tokens, top_k=self.top_k)
        check_at_least(1, max_reasoning_tokens=self.max_reasoning_tokens)
        check_at_least(0, temperature=self.temperature, top_log_probs=self.top_log_probs)
        if self.top_log_probs and not self.temperature:
            raise InputError(f"top_log_probs={self.top_log_probs} needs a temperature above 0.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not all(self.stop):
            raise InputError(f"A stop string cannot be empty, but stop={self.stop!r}.")

    @property
    def log_prob_temperature(self) -> float:
        """The temperature of the reported log-probs. It is 1 for greedy decoding."""
        return float(self.temperature or 1.0)

    @property
    def is_filtered(self) -> bool:
        """Whether `top_k` or `top_p` restricts random sampling."""
        return bool(self.temperature and (self.top_k or self.top_p < 1))

    @property
    def has_candidates(self) -> bool:
        """Whether the sampler must record each token's candidates, and normalize log-probs over them."""
        return bool(self.replay_candidates or self.top_log_probs) and self.is_filtered

    @property
    def effective_top_k(self) -> int:
        """The `top_k` that the sampler applies, or 0 for none."""
        return self.top_k or (DEFAULT_CANDIDATE_LIMIT if self.has_candidates else 0)


@dataclass
class Reply:
    """A sampled completion.

    Args:
        tokens: The sampled ids, including the end token or the tokens of the stop string.
        log_probs: Each token's log-prob at the sampling temperature: over its recorded candidates if there are any,
            and otherwise over the whole vocabulary, before top-k and top-p.
        versions: The version of the weights that sampled each token.
        truncated: Whether the completion ended at a length limit.
        records: The per-token records that `Sampling` requests, by batch key. Each ends at the last token, and may
            start in the prompt. In a stream, the last chunk has those of the whole completion.

    Example:
        >>> import asyncio
        >>> from rlmods import Sampling
        >>> from rlmods.testing import ScriptedSampler
        >>> asyncio.run(ScriptedSampler([[7, 8, 9]]).sample([5], Sampling(max_new_tokens=2)))
        Reply(tokens=[7, 8], log_probs=[0.0, 0.0], versions=[0, 0], truncated=True)
    """

    tokens: list[int]
    log_probs: list[float]
    versions: list[int]
    truncated: bool
    records: dict[str, TokenRecord] = field(default_factory=dict, repr=False)


class Sampler(Closeable, ABC):
    """The base class of samplers. A subclass sets `tokenizer` and implements `sample`.

    Requests run concurrently, so an implementation can use continuous batching.

    Example:
        >>> from rlmods import Reply, Sampler
        >>> from rlmods.testing import tiny_tokenizer
        >>> class ConstantSampler(Sampler):
        ...     tokenizer = tiny_tokenizer()
        ...
        ...     async def sample(self, prompt, sampling):
        ...         tokens = self.tokenizer.encode("yes", add_special_tokens=False)
        ...         return Reply(tokens, [0.0] * len(tokens), [self.version] * len(tokens), truncated=False)
        >>> ConstantSampler().generate("Ready?")["history"][0].completion
        'yes'
    """

    tokenizer: PreTrainedTokenizerBase
    version: int = 0
    """The number of optimizer steps that the weights have had."""
    context_length: int | None = None
    """The maximum number of prompt and completion tokens, if there is one."""
    model_type: str = "causal"
    """Either "causal", or "seq2seq" for an encoder-decoder."""
    end_tokens: frozenset[int] = frozenset()
    """The model's end-of-sequence ids."""
    returns_unfiltered_log_probs: bool = True
    """Whether log-probs are over the whole vocabulary even with top-k or top-p. If not, training with these
    requires `Sampling.replay_candidates`."""
    is_offloaded: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_renamed_members(
            cls,
            kind="model_type",
            replica="create_replica",
            take_turn="sample_turn",
            reports_past_cutoffs="returns_unfiltered_log_probs",
        )

    @abstractmethod
    async def sample(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        """Sample one completion of the token ids `prompt`."""

    async def stream(self, prompt: Sequence[int], sampling: Sampling) -> AsyncIterator[Reply]:
        """Yield the completion in chunks, as they are sampled."""
        yield await self.sample(prompt, sampling)

    def conversation(self, group: Hashable = None) -> AbstractContextManager[Hashable]:
        """Open a conversation, and give its key for `Sampling.conversation`.

        Each turn can then reuse the KV cache of earlier turns, and of the conversations with the same `group`.
        """
        return nullcontext()

    def create_replica(self) -> Sampler:
        """Return a sampler that can run while this sampler's weights are being trained."""
        return self

    def load_weights(self, policy: torch.nn.Module) -> None:
        """Copy the weights of the policy that is being trained."""
        raise NotImplementedError(f"{type(self).__name__} cannot load weights. Pass an updater to the Collector.")

    def offload(self) -> None:
        """Free the device memory, and keep the weights in host memory."""
        self.is_offloaded = True

    def discard(self) -> None:
        """Free the device memory. The weights may be lost, so a weight sync must precede the next request."""
        self.offload()

    def reload(self, cache: bool = True) -> None:
        """Move back to the device. With `cache=False`, allocate memory for the weights but not for the KV cache."""
        self.is_offloaded = not cache

    def pop_metrics(self) -> dict[str, float]:
        """Return the sampler's metrics for the period since the last call."""
        return {}

    def recover(self) -> None:
        """After `WorkerLost`, wait until requests can be served again."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        samples: int = 1,
        chat_template_kwargs: Mapping[str, object] | None = None,
        **options: Any,
    ) -> TensorDict:
        """Sample completions without an environment, and return them as a batch.

        Args:
            prompts: One prompt or a list of them. Each is a string, a `History` or a list of messages.
            samples: The number of completions per prompt.
            chat_template_kwargs: Default arguments of the chat template. Those of a `History` take precedence.
            **options: The arguments of `Sampling`.
        """
        check_at_least(1, samples=samples)
        if self.tokenizer is None:
            raise InputError("Generating from text needs a tokenizer: TransformersWrapper(model, tokenizer).")
        sampling = Sampling(**options)
        check_generation(self, sampling)
        histories = [history.with_default_template_kwargs(chat_template_kwargs) for history in to_histories(prompts)]
        for history in histories:
            get_chat_format(self.tokenizer).check_template_kwargs(history.chat_template_kwargs)
        prompt_tokens = [history.prompt_tokens(self.tokenizer) for history in histories]
        seed = random.getrandbits(63) if sampling.seed is None else sampling.seed

        async def run_episode(prompt_id: int, sample_index: int) -> TensorDict:
            episode_id = prompt_id * samples + sample_index
            row = start_episode(History(histories[prompt_id]), sampling, prompt_id, prompt_id, episode_id)
            append_tokens(row, prompt_tokens[prompt_id])
            await self.sample_turn(row, replace(sampling, seed=derive_seed(seed, prompt_id, sample_index)))
            return row

        episodes = (run_episode(prompt_id, index) for prompt_id in range(len(histories)) for index in range(samples))
        return stack_rows(run_blocking(gather(episodes)))

    async def sample_turn(self, episode: TensorDict, sampling: Sampling) -> None:
        """Sample an assistant turn, and append it to the tokens and the history of the unbatched row `episode`."""
        await TurnSampler(self, episode, sampling).sample_turn()


async def stream_chunks(submit: Callable[[Callable[[Reply], None]], asyncio.Future[Reply]]) -> AsyncIterator[Reply]:
    """Call `submit(on_chunk)`, and yield each chunk that the request passes to `on_chunk`. Closing cancels it."""
    chunks: asyncio.Queue[Reply | None] = asyncio.Queue()
    future = submit(chunks.put_nowait)
    future.add_done_callback(lambda _: chunks.put_nowait(None))
    try:
        while chunk := await chunks.get():
            yield chunk
        future.result()
    finally:
        future.cancel()


def start_episode(history: History, sampling: Sampling, prompt_id: int, group_id: int, episode_id: int) -> TensorDict:
    """Return an unbatched row with the given history and ids, and no tokens yet."""
    episode = create_empty_row().set_non_tensor("history", history)
    ids = {"prompt_id": prompt_id, "group_id": group_id, "episode_id": episode_id}
    return episode.update(to_scalar_tensors(**ids, temperature=sampling.log_prob_temperature, truncated=False))


def is_single_prompt(prompts: Prompt | Sequence[Prompt]) -> TypeIs[Prompt]:
    """Return whether `prompts` is one prompt, as opposed to a list of prompts."""
    return isinstance(prompts, str | History) or (len(prompts) > 0 and isinstance(prompts[0], Mapping))


def to_histories(prompts: Prompt | Sequence[Prompt]) -> list[History]:
    """Convert one prompt, or a list of prompts."""
    if is_single_prompt(prompts):
        return [History(prompts)]
    return [History(prompt) for prompt in prompts]
