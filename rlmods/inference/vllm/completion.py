"""Assembles one completion from the outputs of one or more vLLM requests."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from rlmods.core.sampler import Reply, Sampling
from rlmods.core.stopping import StopConditions
from rlmods.core.token_records import EXPERTS_KEY, TokenRecord
from rlmods.inference.top_tokens import TopTokenRecorder, stream_tokens
from rlmods.utils.seeds import derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm import CompletionOutput, SamplingParams


class CompletionBuilder:
    """The state of a completion. After an abort, it continues in a request whose prompt includes its tokens.

    Args:
        prompt_length: The number of prompt tokens.
        sampling: Its `end_tokens` include the model's.
        tokenizer: Decodes the completion to find stop strings.
        reports_routing: Whether the engine returns routed experts.
        on_token: Receives each token.
    """

    def __init__(
        self,
        prompt_length: int,
        sampling: Sampling,
        tokenizer: PreTrainedTokenizerBase,
        reports_routing: bool,
        on_token: Callable[[Reply], object] | None,
    ) -> None:
        self.completion = Reply([], [], [], truncated=False)
        self.has_ended = False
        self.records_routing = reports_routing and sampling.replay_routing
        self._prompt_length = prompt_length
        self._sampling = sampling
        self._stop_conditions = StopConditions(sampling, (), tokenizer)
        self._top_tokens = TopTokenRecorder(sampling)
        self._on_token = on_token
        self._streamed_count = 0
        # vLLM indexes routing by input position, which is one less than the position of the predicted token.
        self._routing_start = max(sampling.recorded_length - 1, 0)
        self._routing_chunks: list[np.ndarray] = []

    def build_params(self, vocabulary_size: int) -> SamplingParams:
        """Return the parameters of the request that samples the remaining tokens."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = self._sampling
        sampled_count = len(self.completion.tokens)
        routing_start = self._routing_start + sum(map(len, self._routing_chunks))
        last_position = self._prompt_length + sampled_count - 1
        return SamplingParams(
            max_tokens=sampling.max_new_tokens - sampled_count,
            temperature=sampling.temperature,
            top_k=sampling.effective_top_k,
            top_p=sampling.top_p,
            seed=None if sampling.seed is None else derive_seed(sampling.seed, sampled_count),
            ignore_eos=True,
            stop_token_ids=list(sampling.end_tokens),
            logprobs=min(self._top_tokens.width, vocabulary_size),
            flat_logprobs=bool(self._top_tokens.width),
            routed_experts_prompt_start=routing_start if self.records_routing else last_position,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if self._on_token or sampling.stop else RequestOutputKind.FINAL_ONLY,
        )

    def add_output(self, output: CompletionOutput, version: int) -> None:
        """Append the tokens of `output` up to the end of the completion, and its routing."""
        if self.records_routing and output.routed_experts is not None:
            self._routing_chunks.append(output.routed_experts)
        if self.has_ended or not output.token_ids:
            return
        log_probs = self._read_log_probs(output)
        self.has_ended = self._stop_conditions.append(self.completion, list(output.token_ids), log_probs, version)
        if not self.has_ended:
            self._stream_new_tokens()

    def finish(self) -> Reply:
        """Return the completion with its records."""
        completion = self.completion
        completion.records = self._top_tokens.build_records(len(completion.tokens))
        if self.records_routing:
            completion.records[EXPERTS_KEY] = self._build_routing_record()
        self._stream_new_tokens()
        return completion

    def _stream_new_tokens(self) -> None:
        if self._on_token:
            stream_tokens(self.completion, self._streamed_count, self._on_token)
            self._streamed_count = len(self.completion.tokens)

    def _read_log_probs(self, output: CompletionOutput) -> list[float]:
        """Return the log-probs of the sampled tokens, and record the top tokens.

        vLLM's log-probs are normalized after top-k and top-p, so the finite ones are those of the candidates. Its
        `return_sampling_mask` gives the same sets, but makes the engine reject every greedy or unfiltered request.
        """
        token_count = len(output.token_ids)
        if not self._top_tokens.width:
            if self._sampling.is_filtered:  # The log-probs over the whole vocabulary are unknown.
                return [math.nan] * token_count
            return [entries[token].logprob for token, entries in zip(output.token_ids, output.logprobs, strict=True)]
        # Each position has the sampled token, and then the top tokens.
        tokens = np.array(output.logprobs.token_ids[:], np.int32).reshape(token_count, -1)
        log_probs = np.array(output.logprobs.logprobs[:], np.float32).reshape(token_count, -1)
        if self._sampling.has_candidates:  # With more ties than were reported, the candidates are a subset of vLLM's.
            is_missing = (tokens[:, 1:] != tokens[:, :1]).all(1)
            tokens[is_missing, -1] = tokens[is_missing, 0]
            log_probs[is_missing, -1] = log_probs[is_missing, 0]
            log_probs -= np.log(np.exp(log_probs[:, 1:]).sum(1, keepdims=True))
        self._top_tokens.add(tokens[:, 1:], log_probs[:, 1:])
        return log_probs[:, 0].tolist()

    def _build_routing_record(self) -> TokenRecord:
        expected_count = self._prompt_length + len(self.completion.tokens) - 1 - self._routing_start
        reported_count = sum(map(len, self._routing_chunks))
        if reported_count < expected_count:
            raise RuntimeError(
                f"vLLM reported the routed experts of {reported_count} tokens, not {expected_count}. To train without "
                "routing replay, set the vLLM option enable_return_routed_experts=false."
            )
        return TokenRecord(np.ones(expected_count, np.int32), np.concatenate(self._routing_chunks)[:expected_count])
