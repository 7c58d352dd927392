"""Builds a completion's records from the most probable tokens that an engine reports at each position."""

from collections.abc import Callable

import numpy as np

from rlmods.core.sampler import Reply, Sampling
from rlmods.core.token_records import CANDIDATES_KEY, TOP_TOKEN_DTYPE, TOP_TOKENS_KEY, TokenRecord

_TIE_MARGIN = 8
"""Top-k also keeps the tokens that tie with the k-th one, which is common with bf16 logits."""


class TopTokenRecorder:
    """Collects the top tokens of one completion.

    Attributes:
        width: The number of tokens that the engine must report at each position. It is 0 if `sampling` needs none.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        candidate_count = sampling.effective_top_k + _TIE_MARGIN if sampling.has_candidates else 0
        self.width = max(candidate_count, sampling.top_log_probs)
        self._chunks: list[np.ndarray] = []

    def add(self, tokens: np.ndarray, log_probs: np.ndarray) -> None:
        """Append [positions, width] entries in descending order. A filtered token has the log-prob `-inf`."""
        chunk = np.full((len(tokens), self.width), np.array((0, -np.inf), TOP_TOKEN_DTYPE))
        chunk["token"][:, : tokens.shape[1]] = tokens  # The vocabulary may be smaller than `width`.
        chunk["log_prob"][:, : tokens.shape[1]] = log_probs
        self._chunks.append(chunk)

    def build_records(self, token_count: int) -> dict[str, TokenRecord]:
        """Return the records of the first `token_count` positions."""
        if not self.width:
            return {}
        entries = np.concatenate(self._chunks)[:token_count]
        is_candidate = entries["log_prob"] > -np.inf
        records = {}
        if self._sampling.has_candidates:
            records[CANDIDATES_KEY] = TokenRecord.from_padded(entries["token"], is_candidate)
        if count := self._sampling.top_log_probs:
            records[TOP_TOKENS_KEY] = TokenRecord.from_padded(entries[:, :count], is_candidate[:, :count])
        return records


def stream_tokens(completion: Reply, start: int, on_token: Callable[[Reply], object]) -> None:
    """Pass each token of `completion` from the index `start` on to `on_token`. The last one carries the records."""
    for index in range(start, len(completion.tokens)):
        token = slice(index, index + 1)
        chunk = Reply(completion.tokens[token], completion.log_probs[token], completion.versions[token], False)
        if index == len(completion.tokens) - 1:
            chunk.truncated = completion.truncated
            chunk.records = completion.records
        on_token(chunk)
