"""The conditions that end a completion: an end token, a stop string or `max_new_tokens`. All samplers use them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rlmods.core.sampler import Reply, Sampling


class StopConditions:
    """The stop conditions of one request. A completion includes the token that ends it.

    Args:
        sampling: The request's `stop`, `end_tokens` and `max_new_tokens`.
        model_end_tokens: The model's end-of-sequence ids, which apply in addition to `sampling.end_tokens`.
        tokenizer: Required only if there are stop strings.
    """

    def __init__(
        self, sampling: Sampling, model_end_tokens: Iterable[int], tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        self.end_tokens = frozenset(model_end_tokens).union(sampling.end_tokens)
        self.max_stop_bytes = max((len(stop.encode()) for stop in sampling.stop), default=0)
        self._stop_strings = sampling.stop
        self._max_new_tokens = sampling.max_new_tokens
        self._tokenizer = tokenizer

    def append(self, completion: Reply, tokens: list[int], log_probs: list[float], version: int) -> bool:
        """Extend `completion` up to the first token that ends it, and return whether it has ended.

        `tokens` must not take the completion beyond `max_new_tokens`. At that length, `completion.truncated` is set
        unless another condition is met too.
        """
        start = len(completion.tokens)
        completion.tokens += tokens
        end = None
        if self._stop_strings or not self.end_tokens.isdisjoint(tokens):
            end = self.find_end(completion.tokens, start)
        if end is not None:
            del completion.tokens[end:]
        count = len(completion.tokens) - start
        completion.log_probs += log_probs[:count]
        completion.versions += [version] * count
        if end is None and start + count != self._max_new_tokens:
            return False
        completion.truncated = end is None
        return True

    def find_end(self, tokens: Sequence[int], start: int) -> int | None:
        """Return the length of `tokens` at the first end token or stop string from the index `start` on, or None."""
        may_stop = self._has_stop_string(tokens, new_token_count=len(tokens) - start)
        for end in range(start + 1, len(tokens) + 1):
            if tokens[end - 1] in self.end_tokens or (may_stop and self._has_stop_string(tokens[:end])):
                return end
        return None

    def _has_stop_string(self, tokens: Sequence[int], new_token_count: int = 1) -> bool:
        """Return whether one of the last `new_token_count` tokens completes a stop string."""
        if not self._stop_strings:
            return False
        assert self._tokenizer is not None
        # A token is at least one byte. One extra token compensates for a leading space that decoding may drop.
        window = new_token_count + self.max_stop_bytes
        text = self._tokenizer.decode(tokens[-window:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self._stop_strings)
