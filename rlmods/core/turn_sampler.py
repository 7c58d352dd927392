"""Samples one assistant turn of an episode: the reasoning budget, decoding, parsing and reasoning metrics."""

from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from tensordict import TensorDict

from rlmods.chat.format import ResolvedFormat, get_chat_format
from rlmods.chat.images import get_image_tokenizer
from rlmods.chat.messages import Message
from rlmods.chat.reasoning import DELIMITERS_KEY
from rlmods.core.batch import append_tokens
from rlmods.core.stopping import StopConditions
from rlmods.core.token_records import CANDIDATES_KEY, EXPERTS_KEY, TOP_TOKENS_KEY, append_records
from rlmods.utils.errors import InputError
from rlmods.utils.seeds import derive_seed

if TYPE_CHECKING:
    from rlmods.core.sampler import Reply, Sampler, Sampling

_PROMPT_SUFFIX_TOKENS = 48
"""How many of the prompt's last tokens are searched for reasoning delimiters."""


def check_generation(sampler: Sampler, sampling: Sampling) -> None:
    """Raise `InputError` if the chat format fails its round trip, or if `max_reasoning_tokens` cannot be applied."""
    get_chat_format(sampler.tokenizer).check_round_trip()
    budget = sampling.max_reasoning_tokens
    if budget is None:
        return
    if sampler.model_type != "causal":
        raise InputError("max_reasoning_tokens needs a causal model, not an encoder-decoder.")
    closing_count = len(_encode_closing_delimiter(sampler))
    if budget + closing_count >= sampling.max_new_tokens:
        raise InputError(
            f"max_reasoning_tokens={budget} and the {closing_count} tokens that close the reasoning leave no tokens "
            f"for an answer within max_new_tokens={sampling.max_new_tokens}."
        )


class TurnSampler:
    """Appends one assistant turn to the tokens and the history of `episode`, an unbatched row."""

    def __init__(self, sampler: Sampler, episode: TensorDict, sampling: Sampling) -> None:
        self._sampler = sampler
        self._episode = episode
        self._sampling = sampling
        self._tokenizer = sampler.tokenizer
        self._format = get_chat_format(sampler.tokenizer)
        self._history = episode["history"]
        self._prompt_length = len(episode["tokens"])
        self._has_end_token = False
        self._forced_reasoning_length: int | None = None

        is_causal = sampler.model_type == "causal"
        last_tokens = tuple(episode["tokens"].numpy()[-_PROMPT_SUFFIX_TOKENS:].tolist())
        self._prompt_suffix = _find_prompt_suffix(self._format, last_tokens) if is_causal else ""
        is_reasoning_open = self._format.reasoning.opens_reasoning(self._prompt_suffix)
        # Without a template the opening delimiter is the user's text, so the completion does not repeat it.
        self._is_opened_by_user = is_reasoning_open and not self._tokenizer.chat_template
        self._completion_prefix = self._prompt_suffix if is_reasoning_open and self._tokenizer.chat_template else ""
        if self._history.has_prefill:
            if not is_causal:
                raise InputError("An encoder-decoder cannot continue the assistant's message that ends the prompt.")
            prefill = self._history.get_turn_renderer(self._tokenizer).get_prefill_text(self._history[-1])
            self._completion_prefix = prefill or self._completion_prefix
            self._is_opened_by_user = False

    async def sample_turn(self) -> None:
        """Sample the completion, and append its parsed message to the history, replacing any prefill."""
        if get_image_tokenizer(self._tokenizer):
            self._sampling = replace(self._sampling, images=self._history.images)
            self._episode.set_non_tensor("images", self._sampling.images)
        budget = self._sampling.max_reasoning_tokens
        if budget is None or (self._prompt_suffix and not self._format.reasoning.opens_reasoning(self._prompt_suffix)):
            await self._sample_chunk(self._sampling)
        else:
            await self._sample_with_budget(budget)
        message = self._parse_completion()
        if self._history.has_prefill:
            self._history.messages.pop()
        self._history.messages.append(message)
        if DELIMITERS_KEY in message:
            self._record_metrics(message)

    def parse_tokens(self, tokens: list[int]) -> Message:
        """Parse a completion that was sampled elsewhere. The tokens after its first end token are padding."""
        append_tokens(self._episode, list(takewhile(lambda token: token not in self._sampler.end_tokens, tokens)))
        return self._parse_completion()

    @property
    def _completion_length(self) -> int:
        return len(self._episode["tokens"]) - self._prompt_length

    async def _sample_with_budget(self, budget: int) -> None:
        """Sample chunks of `budget` tokens until the reasoning has closed, and close it if a chunk ends inside it."""
        sampling = self._sampling
        remaining_context = (self._sampler.context_length or np.inf) - self._prompt_length
        max_length = int(min(sampling.max_new_tokens, remaining_context))
        is_closed = False
        while True:
            length = self._completion_length
            chunk_size = max_length - length if is_closed else min(budget, max_length - length)
            seed = derive_seed(sampling.seed, length) if length and sampling.seed is not None else sampling.seed
            await self._sample_chunk(replace(sampling, max_new_tokens=max(chunk_size, 1), seed=seed))
            if not self._episode["truncated"] or self._completion_length >= max_length:
                return
            delimiters = self._parse_completion().get(DELIMITERS_KEY)
            if not delimiters:
                continue
            is_closed = True
            if not delimiters[1]:
                closing_tokens = _encode_closing_delimiter(self._sampler)
                if self._completion_length + len(closing_tokens) >= max_length:
                    return
                self._forced_reasoning_length = self._completion_length
                append_tokens(self._episode, closing_tokens)

    async def _sample_chunk(self, sampling: Sampling) -> None:
        context = self._episode["tokens"].tolist()
        if EXPERTS_KEY in self._episode:
            sampling = replace(sampling, recorded_length=self._episode[EXPERTS_KEY].token_count)
        chunk = await self._request_chunk(context, sampling)
        self._check_records(chunk, sampling)
        if sampling.stop and len(context) > self._prompt_length:
            chunk = self._truncate_at_split_stop_string(context[self._prompt_length :], chunk)
        append_tokens(
            self._episode,
            chunk.tokens,
            action_mask=True,
            sample_log_probs=chunk.log_probs,
            policy_version=chunk.versions,
        )
        append_records(self._episode, chunk.records)
        self._episode["truncated"] = chunk.truncated
        end_tokens = {*self._sampler.end_tokens, *sampling.end_tokens}
        self._has_end_token = not end_tokens.isdisjoint(chunk.tokens[-1:])

    def _check_records(self, chunk: Reply, sampling: Sampling) -> None:
        """Raise `InputError` if the sampler has omitted a record without which training would be wrong."""
        name = type(self._sampler).__name__
        if sampling.top_log_probs and TOP_TOKENS_KEY not in chunk.records:
            raise InputError(f"{name} does not report top_log_probs={sampling.top_log_probs}.")
        needs_candidates = sampling.has_candidates and not self._sampler.returns_unfiltered_log_probs
        if needs_candidates and CANDIDATES_KEY not in chunk.records:
            raise InputError(
                f"{name} renormalizes log-probs under top_k={sampling.top_k} and top_p={sampling.top_p} without "
                "reporting the candidates, so training cannot use them. Unset both."
            )

    async def _request_chunk(self, context: list[int], sampling: Sampling) -> Reply:
        return await self._sampler.sample(context, sampling)

    def _truncate_at_split_stop_string(self, earlier_tokens: list[int], chunk: Reply) -> Reply:
        """End `chunk` at a stop string that starts in `earlier_tokens`, which were prompt tokens for the sampler."""
        conditions = StopConditions(self._sampling, (), self._tokenizer)
        end = conditions.find_end(earlier_tokens + chunk.tokens[: conditions.max_stop_bytes], len(earlier_tokens))
        if end is None:
            return chunk
        count = end - len(earlier_tokens)
        excess = len(chunk.tokens) - count
        records = {key: record.slice_tokens(0, record.token_count - excess) for key, record in chunk.records.items()}
        return type(chunk)(chunk.tokens[:count], chunk.log_probs[:count], chunk.versions[:count], False, records)

    def _parse_completion(self) -> Message:
        return self._parse_row_tokens(self._episode["tokens"].numpy()[: -1 if self._has_end_token else None])

    def _parse_row_tokens(self, tokens: np.ndarray) -> Message:
        """Parse the completion in `tokens`, which start with the prompt."""
        text = self._decode_completion(tokens, skip_special_tokens=False)
        has_special_tokens = not self._format.special_token_ids.isdisjoint(tokens[self._prompt_length :].tolist())
        if has_special_tokens and not self._format.has_delimiters(self._completion_prefix + text):
            text = self._decode_completion(tokens, skip_special_tokens=True)
        end = min((text.find(stop) for stop in self._sampling.stop if stop in text), default=len(text))
        return self._format.parse_reasoning(self._completion_prefix + text[:end], self._is_opened_by_user)

    def _decode_completion(self, tokens: np.ndarray, skip_special_tokens: bool) -> str:
        start = self._prompt_length
        if self._sampler.model_type != "causal" or (self._tokenizer.chat_template and not self._history.has_prefill):
            return self._decode(tokens[start:], skip_special_tokens)
        # Some tokenizers drop a leading space when decoding, which a continuation must keep.
        previous_text = self._decode(tokens[start - 1 : start], skip_special_tokens)
        text = self._decode(tokens[start - 1 :], skip_special_tokens)
        if text.startswith(previous_text):
            return text[len(previous_text) :]
        return self._decode(tokens[start:], skip_special_tokens)

    def _decode(self, tokens: np.ndarray, skip_special_tokens: bool) -> str:
        """Decode an array. For a list, transformers checks each element, which takes as long as decoding it."""
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _record_metrics(self, message: Message) -> None:
        """Add this turn to the episode's metrics: lengths are summed over turns, and flags are combined with OR."""
        closing = message[DELIMITERS_KEY][1]
        length = self._forced_reasoning_length
        if length is None:
            response = self._tokenizer.encode(closing + message["content"], add_special_tokens=False, verbose=False)
            length = max(0, self._completion_length - self._has_end_token - len(response))
        episode = self._episode
        episode["metrics", "reasoning/length"] = episode.get(("metrics", "reasoning/length"), 0.0) + float(length)
        flags = {"reasoning/unclosed": not closing}
        if self._sampling.max_reasoning_tokens is not None:
            flags["reasoning/budget_reached"] = self._forced_reasoning_length is not None
        for name, flag in flags.items():
            episode["metrics", name] = float(flag or episode.get(("metrics", name), 0.0))


@lru_cache(maxsize=1024)  # The episodes of a group have the same prompt.
def _find_prompt_suffix(chat_format: ResolvedFormat, last_tokens: tuple[int, ...]) -> str:
    text = chat_format.tokenizer.decode(np.array(last_tokens), clean_up_tokenization_spaces=False)
    return chat_format.reasoning.find_prompt_suffix(str(text))


def _encode_closing_delimiter(sampler: Sampler) -> list[int]:
    return sampler.tokenizer.encode(get_chat_format(sampler.tokenizer).reasoning.closing, add_special_tokens=False)
