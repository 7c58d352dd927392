"""A reward from a classifier in this process."""

from __future__ import annotations  # `inspect.signature` would evaluate the annotations that name transformers.

import warnings
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

from rlmods.chat.history import History
from rlmods.data.encoding import STEP_SEPARATOR, SampleEncoder, TokenSequence
from rlmods.data.offline_formats import OfflineSample
from rlmods.envs.rewards.text_reward import Scores, TextReward
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from rlmods.models.classifier import ClassifierWrapper


class ModelReward(TextReward):
    """The score of a reward model, or a classifier's probability of `label`.

    For a process reward model, each line of the final response is a step, and the reward is the minimum over steps.

    Args:
        model: A Hub name, a directory, a loaded transformers classifier, or a `ClassifierWrapper`.
        tokenizer: The tokenizer of a loaded classifier.
        label: The name or the index of a label. Defaults to the second of two labels.
        template: The text to score, with the placeholders `{prompt}`, `{completion}` and `{chat}`. By default the
            chat is rendered with the classifier's chat template, or as a transcript if it has none.
        truncate: Truncate a text that exceeds the classifier's context length. Otherwise its reward is missing.
        device: The device of the classifier.
        weight: Multiplies the score.
        name: The name in metrics and under `rewards`.

    Example:
        >>> from transformers import AutoModelForSequenceClassification
        >>> from rlmods.envs import ModelReward
        >>> from rlmods.testing import tiny_model, tiny_tokenizer
        >>> classifier = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=2).config)
        >>> reward = ModelReward(classifier, tiny_tokenizer(), label=1)
        >>> [0 < probability < 1 for probability in reward.score(prompts=["Hi"], completions=["Hello."])]
        [True]
    """

    def __init__(
        self,
        model: str | PathLike[str] | PreTrainedModel | ClassifierWrapper,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        label: str | int | None = None,
        template: str | None = None,
        truncate: bool = False,
        device: str | None = None,
        weight: float = 1.0,
        name: str = "model",
    ) -> None:
        super().__init__(template, weight, name)
        self.classifier = _load_classifier(model, tokenizer, label, device)
        self.truncate = truncate
        self._encoder = SampleEncoder.from_model(self.classifier)
        self._scored_count = 0
        self._overlong_count = 0

    def score_batch(self, contents: Sequence[History | str]) -> Scores:
        """Return the score of each chat or text, or None if it cannot be scored."""
        return self.score_encoded([self.encode(content) for content in contents])

    def encode(self, content: History | str) -> TokenSequence:
        """Tokenize a chat or a text for `score_encoded`."""
        sample = _split_steps(content) if self._encoder.model_type == "step_classifier" else OfflineSample(content)
        return self._encoder.encode(sample)[0]

    def score_encoded(self, sequences: list[TokenSequence]) -> Scores:
        """Return the score of each result of `encode`, or None if it cannot be scored."""
        limit = self._encoder.context_length or max(map(len, sequences), default=0)
        self._warn_if_overlong(sequences, limit)
        sequences = [self._encoder.truncate(sequence, limit) for sequence in sequences]
        valid_indices = [
            index
            for index, sequence in enumerate(sequences)
            if sequence.target_mask.any() and (self.truncate or not sequence.truncated)
        ]
        all_logits = self.classifier.score_rows([sequences[index].tokens for index in valid_indices])
        scores: Scores = [None] * len(sequences)
        for index, logits in zip(valid_indices, all_logits, strict=True):
            min_logit = logits[sequences[index].target_mask].min()
            scores[index] = float(min_logit if self.classifier.model.config.num_labels == 1 else min_logit.sigmoid())
        return scores

    def _warn_if_overlong(self, sequences: list[TokenSequence], limit: int) -> None:
        self._scored_count += len(sequences)
        if overlong_count := sum(len(sequence) > limit for sequence in sequences):
            self._overlong_count += overlong_count
            counts = f"{self._overlong_count} of {self._scored_count}"
            consequence = "are cut to that length" if self.truncate else "have no reward"
            warnings.warn(f"{self!r}: so far {counts} texts exceed {limit} tokens, and {consequence}.", stacklevel=1)


def _load_classifier(
    model: str | PathLike[str] | PreTrainedModel | ClassifierWrapper,
    tokenizer: PreTrainedTokenizerBase | None,
    label: str | int | None,
    device: str | None,
) -> ClassifierWrapper:
    # Imported here, so that an environment without a model does not import transformers.
    from rlmods.models.classifier import ClassifierWrapper
    from rlmods.models.model_configs import CLASSIFIER_TASKS, read_task_type

    if isinstance(model, ClassifierWrapper) and label is not None:
        raise InputError(f"A ClassifierWrapper has its own label. Pass label={label!r} to its constructor instead.")
    if isinstance(model, str | PathLike | ClassifierWrapper) and tokenizer is not None:
        raise InputError("tokenizer is only for a loaded classifier, not for a name, a directory or a wrapper.")
    if isinstance(model, str | PathLike):
        path = str(model)
        if read_task_type(path) not in CLASSIFIER_TASKS:
            raise InputError(f"{path!r} is no classifier. Train one from it: rlmods train reward_model.")
        return ClassifierWrapper.from_pretrained(path, label=label, device=device)
    if device:
        model.to(device)
    return model if isinstance(model, ClassifierWrapper) else ClassifierWrapper(model, tokenizer, label=label)


def _split_steps(content: History | str) -> OfflineSample:
    """Return a sample whose steps are the non-blank lines of the final response."""
    prompt: History | str
    if isinstance(content, History):
        prompt = content.with_messages(content.messages[: content.last_assistant_index])
        response = content.final_response
    elif "\n\n" in content:  # In a transcript, a blank line ends the prompt.
        question, separator, response = content.partition("\n\n")
        prompt = question + separator
    else:
        prompt = ""
        response = content
    lines = [line for line in response.split(STEP_SEPARATOR) if line.strip()] or [""]
    return OfflineSample(prompt, steps=tuple((line, True) for line in lines))
