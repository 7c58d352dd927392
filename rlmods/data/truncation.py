"""Tokenizes offline samples, and applies the `overlong` and `unknown_tokens` policies to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rlmods.chat.history import History
from rlmods.data.encoding import SampleEncoder, TokenSequence
from rlmods.data.offline_formats import OfflineSample
from rlmods.data.unknown_tokens import get_unknown_text_finder
from rlmods.utils.errors import InputError, check_at_least, check_choice


@dataclass(frozen=True)
class TokenizedExample:
    """The result of tokenizing one data row."""

    samples: list[tuple[float | None, list[TokenSequence]]]
    """The reward and the sequences of each sample. It is empty if the row was dropped."""
    is_overlong: bool = False
    has_unknown_tokens: bool = False


class LengthLimiter:
    """Tokenizes the samples of one data row at a time, within the length limits.

    Args:
        encoder: The model's encoder. Its `context_length` is also a limit.
        max_tokens: The maximum length of a sequence, or None.
        max_prompt_tokens: The maximum length of its prompt, or None.
        overlong: The policy for a row that exceeds a limit: "error", "drop" or "truncate".
        unknown_tokens: The policy for a row with text that the tokenizer cannot encode: "error", "drop" or "keep".
    """

    def __init__(
        self,
        encoder: SampleEncoder,
        max_tokens: int | None,
        max_prompt_tokens: int | None,
        overlong: str,
        unknown_tokens: str,
    ) -> None:
        check_choice("overlong", overlong, ["error", "drop", "truncate"])
        check_at_least(2, max_tokens=max_tokens)
        if max_prompt_tokens and encoder.is_classifier:
            raise InputError(
                f"max_prompt_tokens={max_prompt_tokens} does not apply to a reward model, which reads whole texts. "
                "Set max_tokens instead."
            )
        self.encoder = encoder
        self.max_tokens = min(filter(None, [max_tokens, encoder.context_length]), default=None)
        self.max_prompt_tokens = max_prompt_tokens
        self.overlong = overlong
        self.unknown_tokens = unknown_tokens
        self._unknown_text_finder = get_unknown_text_finder(encoder.tokenizer)

    def __call__(self, samples: list[OfflineSample]) -> TokenizedExample:
        """Tokenize the `samples` of one row, and apply both policies."""
        if not self.check_unknown_tokens(samples):
            return self._limit_length(samples)
        if self.unknown_tokens == "drop":
            return TokenizedExample([], has_unknown_tokens=True)
        return replace(self._limit_length(samples), has_unknown_tokens=True)

    def check_unknown_tokens(self, samples: list[OfflineSample]) -> bool:
        """Return whether any text encodes to the unknown token. With `unknown_tokens="error"`, raise instead."""
        contents = (content for sample in samples for content in (sample.content, *(step for step, _ in sample.steps)))
        return self._unknown_text_finder.check(contents, self.unknown_tokens)

    def encode(self, samples: list[OfflineSample]) -> list[list[TokenSequence]]:
        """Return the sequences of each sample, without truncation."""
        encoded_samples = [self.encoder.encode(sample) for sample in samples]
        if _has_duplicates(encoded_samples):
            raise InputError("'chosen' and 'rejected' have identical tokens. Expected: two completions that differ.")
        return encoded_samples

    def describe_length_violation(self, sequences: Iterable[TokenSequence]) -> str | None:
        """Return an error message for the first sequence that exceeds a limit, or None if all fit."""
        for sequence in sequences:
            if self.max_prompt_tokens and sequence.prompt_length > self.max_prompt_tokens:
                return (
                    f"The prompt has {sequence.prompt_length} tokens, over max_prompt_tokens={self.max_prompt_tokens}."
                )
            if self.max_tokens and (length := self.encoder.get_required_length(sequence)) > self.max_tokens:
                return (
                    f"The sequence has {length} tokens, over the limit of {self.max_tokens} from max_tokens or the "
                    "model's context length."
                )
        return None

    def _limit_length(self, samples: list[OfflineSample]) -> TokenizedExample:
        encoded_samples = self.encode(samples)
        violation = self.describe_length_violation(sequence for sequences in encoded_samples for sequence in sequences)
        if violation:
            if self.overlong == "error":
                raise InputError(f"{violation} Increase the limit, or set overlong=drop or overlong=truncate.")
            if self.overlong == "drop":
                return TokenizedExample([], is_overlong=True)
            encoded_samples = [self._encode_truncated(sample) for sample in samples]
            has_targets = all(sequence.target_mask.any() for sequences in encoded_samples for sequence in sequences)
            if not has_targets or _has_duplicates(encoded_samples):
                return TokenizedExample([], is_overlong=True)
        rewards = [sample.reward for sample in samples]
        return TokenizedExample(list(zip(rewards, encoded_samples, strict=True)), is_overlong=bool(violation))

    def _encode_truncated(self, sample: OfflineSample) -> list[TokenSequence]:
        history = sample.content
        if self.max_prompt_tokens and isinstance(history, History) and self.encoder.model_type == "causal":
            # Truncating the messages, and not the token ids, preserves the role headers.
            prompt_end = history.get_assistant_indices(sample.target_start)[0]
            prompt = History(history.with_messages(history.messages[:prompt_end]))
            prompt.truncate(self.encoder.tokenizer, self.max_prompt_tokens)
            sample = replace(sample, content=history.with_messages([*prompt, *history.messages[prompt_end:]]))
        sequences = [
            self.encoder.truncate(sequence, self.max_tokens or len(sequence), self.max_prompt_tokens)
            for sequence in self.encoder.encode(sample)
        ]
        # The sequence of a later turn may have lost all of its targets.
        return [sequence for sequence in sequences if sequence.target_mask.any()] or sequences


def _has_duplicates(encoded_samples: list[list[TokenSequence]]) -> bool:
    """Return whether two samples have the same token ids."""
    keys = {tuple(sequence.tokens.tobytes() for sequence in sequences) for sequences in encoded_samples}
    return len(keys) < len(encoded_samples)
