"""Tokenizes offline samples for causal models, encoder-decoder models and classifiers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDict

from rlmods.chat.format import get_chat_format
from rlmods.chat.history import History, get_start_token_id
from rlmods.chat.images import Image, get_image_tokenizer
from rlmods.chat.masks import render_training_texts, tokenize_masked_text, tokenize_text
from rlmods.chat.messages import Message
from rlmods.chat.rendering import write_tool_tags
from rlmods.data.offline_formats import OfflineSample
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

STEP_SEPARATOR = "\n"
"""Follows each step in the input of a process reward model, which is scored at this token."""


@runtime_checkable
class TextModel(Protocol):
    """The attributes of a model wrapper that determine how its input is tokenized."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None: ...

    @property
    def model_type(self) -> str: ...

    @property
    def context_length(self) -> int | None: ...


@dataclass(frozen=True)
class TokenSequence:
    """One row of a batch, without padding. Each array has the shape `[length]`."""

    tokens: np.ndarray
    target_mask: np.ndarray
    """The tokens that a language model is trained on, or at which a classifier is scored."""
    step_labels: np.ndarray | None = None
    """For a process reward model: at each target, whether the step that ends there is correct."""
    truncated: bool = field(default=False, kw_only=True)
    images: tuple[Image, ...] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first target."""
        return int(self.target_mask.argmax())

    def select_tokens(self, indices: np.ndarray) -> TokenSequence:
        """Return a sequence with only the tokens at `indices`, marked as truncated."""
        step_labels = None if self.step_labels is None else self.step_labels[indices]
        return TokenSequence(
            self.tokens[indices], self.target_mask[indices], step_labels, truncated=True, images=self.images
        )

    def to_tensordict(self) -> TensorDict:
        """Return the sequence as a row with the batch's keys. `target_mask` becomes `action_mask`."""
        row = TensorDict(tokens=torch.tensor(self.tokens).long(), action_mask=torch.tensor(self.target_mask))
        row.update({"attention_mask": torch.ones(len(self), dtype=torch.bool), "truncated": self.truncated})
        if self.images is not None:
            row.set_non_tensor("images", self.images)
        if self.step_labels is not None:
            row.set("step_labels", torch.tensor(self.step_labels))
        return row


@dataclass(frozen=True)
class SampleEncoder:
    """Tokenizes and truncates samples for one model, without loading its weights."""

    tokenizer: PreTrainedTokenizerBase
    model_type: str = "causal"
    """One of "causal", "seq2seq", "classifier" and "step_classifier"."""
    context_length: int | None = None

    @classmethod
    def from_model(cls, model: TextModel | PreTrainedTokenizerBase) -> SampleEncoder:
        """Return the encoder for a model wrapper, or for the tokenizer of a causal model."""
        encoder = (
            cls(model.tokenizer, model.model_type, model.context_length) if isinstance(model, TextModel) else cls(model)
        )
        if encoder.tokenizer is None:
            raise InputError(
                "Encoding text needs a tokenizer, but the model has tokenizer=None. Pass one to its wrapper."
            )
        return encoder

    @property
    def is_classifier(self) -> bool:
        return self.model_type.endswith("classifier")

    def encode(self, sample: OfflineSample) -> list[TokenSequence]:
        """Tokenize `sample`.

        A chat gives several sequences if the template rewrites earlier turns in the prompt of a later one. For an
        encoder-decoder model, it gives one sequence per assistant message.
        """
        if bool(sample.steps) != (self.model_type == "step_classifier"):
            raise InputError(
                "Stepwise data requires a step classifier, and a step classifier requires stepwise data. "
                f"The model's type is {self.model_type!r}. Load a step classifier with per_step=True."
            )
        if self.is_classifier:
            return [self._encode_steps(sample) if sample.steps else self._encode_for_classifier(sample)]
        content = sample.content
        if isinstance(content, History):
            chat_format = get_chat_format(self.tokenizer)
            chat_format.check_round_trip()
            chat_format.check_template_kwargs(content.chat_template_kwargs)
        if self.model_type != "causal":
            return [self._encode_for_seq2seq(turn) for turn in _split_turns(sample)]
        if isinstance(content, str):
            return [self._encode_text(content, sample.target_start)]
        return self._encode_chat(content, sample.target_start)

    def get_required_length(self, sequence: TokenSequence) -> int:
        """Return the context length that `sequence` needs. An encoder and a decoder each have the full context."""
        if self.model_type == "seq2seq":
            return max(sequence.prompt_length, len(sequence) - sequence.prompt_length)
        return len(sequence)

    def truncate(self, sequence: TokenSequence, max_tokens: int, max_prompt_tokens: int | None = None) -> TokenSequence:
        """Shorten the prompt to `max_prompt_tokens`, and then remove tokens from the end to fit `max_tokens`.

        A causal model's prompt loses its start, and an encoder's its end. The BOS token of the first and the EOS token
        of the second are kept. A sequence classifier's input loses its start, since its last token is scored.
        If an image would lose tokens, the result is empty, because a model cannot read a partial image.
        """
        kept_indices = np.arange(len(sequence))
        prompt_length = sequence.prompt_length
        kept_prompt_length = min(prompt_length, max_prompt_tokens or prompt_length)
        if self.model_type == "classifier":
            removed = slice(1, 1 + max(0, len(sequence) - max_tokens))
            kept_indices = np.delete(kept_indices, removed)
        elif self.model_type == "seq2seq":
            removed = slice(min(kept_prompt_length, max_tokens) - 1, prompt_length - 1)
            kept_indices = np.delete(kept_indices[: prompt_length + max_tokens], removed)
        else:
            removed = slice(1, 1 + prompt_length - kept_prompt_length)
            kept_indices = np.delete(kept_indices, removed)[:max_tokens]
        if len(kept_indices) == len(sequence):
            return sequence
        truncated = sequence.select_tokens(kept_indices)
        if self._count_image_tokens(truncated) < self._count_image_tokens(sequence):
            return sequence.select_tokens(kept_indices[:0])
        return truncated

    def _count_image_tokens(self, sequence: TokenSequence) -> int:
        image_tokenizer = get_image_tokenizer(self.tokenizer)
        return int((sequence.tokens == image_tokenizer.token_id).sum()) if image_tokenizer else 0

    def _encode_chat(self, history: History, target_start: int) -> list[TokenSequence]:
        turn_renderer = history.get_turn_renderer(self.tokenizer)
        target_indices = history.get_assistant_indices(target_start)
        sequences = []
        for masked_text in render_training_texts(turn_renderer, history.messages, target_indices, target_start):
            tokens, target_mask = tokenize_masked_text(masked_text, self.tokenizer)
            sequences.append(self._build_causal_sequence(tokens, target_mask, masked_text.messages))
        return sequences

    def _encode_text(self, text: str, target_start: int) -> TokenSequence:
        """Tokenize `text` with one EOS token at its end. The targets begin at the character `target_start`."""
        encoding = self.tokenizer(text, return_offsets_mapping=True, verbose=False)
        tokens = encoding["input_ids"]
        target_mask = [end > target_start for _, end in encoding["offset_mapping"]]
        eos_token_id = self.tokenizer.eos_token_id
        if eos_token_id is not None:
            length_without_eos = len(tokens) - (tokens[-1:] == [eos_token_id])
            tokens = [*tokens[:length_without_eos], eos_token_id]
            target_mask = [*target_mask[:length_without_eos], True]
        return self._build_causal_sequence(tokens, target_mask, messages=[])

    def _build_causal_sequence(
        self, tokens: list[int], target_mask: list[bool], messages: Sequence[Message]
    ) -> TokenSequence:
        if not any(target_mask):
            raise InputError("The model's chat template omits the assistant messages, so there is nothing to train on.")
        if target_mask[0]:  # Prepend the token that sampling from an empty prompt starts with.
            tokens = [get_start_token_id(self.tokenizer), *tokens]
            target_mask = [False, *target_mask]
        images = History().with_messages(list(messages)).images if get_image_tokenizer(self.tokenizer) else None
        return replace(_build_sequence(tokens, target_mask), images=images)

    def _encode_for_seq2seq(self, turn: OfflineSample) -> TokenSequence:
        """Return the encoder's input followed by the decoder's targets, which are the last message of `turn`."""
        content = turn.content
        if isinstance(content, str):
            prompt = History(content[: turn.target_start])
            completion = content[turn.target_start :]
        else:
            prompt = content.with_messages(content.messages[:-1])
            last_message = write_tool_tags(content.messages[-1:])[0]
            completion = get_chat_format(self.tokenizer).reasoning.join(last_message)
        prompt_ids = prompt.prompt_tokens(self.tokenizer)
        completion_ids = self.tokenizer(text_target=completion, verbose=False)["input_ids"]
        if completion_ids[-1:] != [self.tokenizer.eos_token_id]:
            completion_ids.append(self.tokenizer.eos_token_id)
        return _build_sequence(prompt_ids + completion_ids, [False] * len(prompt_ids) + [True] * len(completion_ids))

    def _encode_for_classifier(self, sample: OfflineSample) -> TokenSequence:
        """Return a sequence whose only target is its last token."""
        encoding = tokenize_text(self._render_classifier_input(sample), self.tokenizer)
        tokens = encoding["input_ids"] or [get_start_token_id(self.tokenizer)]
        # Transformers scores a causal classifier at the last token that is not the pad token.
        while len(tokens) > 1 and tokens[-1] == self.tokenizer.pad_token_id:
            tokens.pop()
        return _build_sequence(tokens, np.arange(len(tokens)) == len(tokens) - 1)

    def _encode_steps(self, sample: OfflineSample) -> TokenSequence:
        """Return a sequence whose targets are the last token of each step."""
        segments = [self._render_classifier_input(sample), *(step + STEP_SEPARATOR for step, _ in sample.steps)]
        encoding = tokenize_text("".join(segments), self.tokenizer, return_offsets_mapping=True)
        tokens = encoding["input_ids"] or [get_start_token_id(self.tokenizer)]
        token_starts, token_ends = np.array(encoding["offset_mapping"]).T
        _, *step_ends = accumulate(map(len, segments))
        # A special token that the tokenizer appends has the offsets (0, 0).
        target_indices = [np.flatnonzero((token_starts < step_end) & (token_ends > 0))[-1] for step_end in step_ends]
        target_mask = np.zeros(len(tokens), dtype=bool)
        target_mask[target_indices] = True
        step_labels = np.zeros(len(tokens), dtype=bool)
        step_labels[target_indices] = [label for _, label in sample.steps]
        return replace(_build_sequence(tokens, target_mask), step_labels=step_labels)

    def _render_classifier_input(self, sample: OfflineSample) -> str:
        """Return the text of `sample.content`, which any steps follow. Without a chat template, use the transcript."""
        if isinstance(sample.content, str):
            return sample.content
        if self.tokenizer.chat_template:
            return sample.content.render(self.tokenizer, add_generation_prompt=bool(sample.steps))
        transcript = sample.content.transcript
        return f"{transcript}\n\n" if sample.steps and transcript else transcript


def _build_sequence(tokens: ArrayLike, target_mask: ArrayLike) -> TokenSequence:
    return TokenSequence(np.array(tokens, dtype=np.int32), np.array(target_mask, dtype=bool))


def _split_turns(sample: OfflineSample) -> list[OfflineSample]:
    """Return one sample for each assistant message to train on, which ends with that message."""
    history = sample.content
    if not isinstance(history, History):
        return [sample]
    return [
        OfflineSample(history.with_messages(history.messages[: index + 1]), index)
        for index in history.get_assistant_indices(sample.target_start)
    ]
