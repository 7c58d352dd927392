"""A reward model or any other classifier as a TensorDict module."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlmods.chat.history import History
from rlmods.chat.masks import tokenize_text
from rlmods.core.batch import Key
from rlmods.core.micro_batches import plan_micro_batches
from rlmods.kernels.layer_specs import ModelLayers
from rlmods.models.base import ModelWrapper
from rlmods.models.device_defaults import get_default_device, get_load_dtype
from rlmods.models.loading import load_classifier
from rlmods.models.model_configs import get_context_length
from rlmods.models.probe import probe_classifier
from rlmods.models.runner import ForwardRunner
from rlmods.models.scoring import build_model_inputs
from rlmods.models.trainable import add_lora, unwrap_peft_model
from rlmods.models.types import TransformersModel
from rlmods.utils.errors import InputError, check_choice
from rlmods.utils.prefixes import unpad_rows


class ClassifierWrapper(ModelWrapper):
    """A sequence or token classifier that writes `scores`, its output after each token.

    A score is the classifier's only logit, or else the log-odds of `label`. A bidirectional sequence classifier, such
    as BERT, has one output per row, which is repeated for every token.

    Args:
        model: A transformers or peft model for sequence or token classification.
        tokenizer: Required for text, but not for scoring token ids. Its pad token is aligned with the model's.
        label: The name or index of the label to score. Defaults to the second of two, and is required with more.
        precision: The compute dtype, "fp32", "bf16" or "fp16". Defaults to bf16 on a GPU that has it, else to fp32.
        gradient_checkpointing: Recompute each layer in the backward pass, to save memory. With None, a `Learner`
            enables it if the activations do not fit otherwise.
        offload_activations: Use gradient checkpointing, and keep each layer's input in host memory.
        share_prefixes: Compute a prefix that several rows share once. False forces padded batches.
        compile: On a GPU, compile the model's layers with `torch.compile`.

    Example:
        >>> from transformers import AutoModelForSequenceClassification
        >>> from rlmods import ClassifierWrapper, make_batch
        >>> from rlmods.testing import tiny_model
        >>> model = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config)
        >>> classifier = ClassifierWrapper(model)
        >>> batch = classifier(make_batch([[5, 6], [5, 6]], [[7, 8], [9]]))
        >>> batch["scores"].shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        model: TransformersModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        label: str | int | None = None,
        precision: str | None = None,
        gradient_checkpointing: bool | None = None,
        offload_activations: bool = False,
        share_prefixes: bool = True,
        compile: bool = True,
    ) -> None:
        class_name = type(unwrap_peft_model(model)).__name__
        if not class_name.endswith(("ForSequenceClassification", "ForTokenClassification")):
            raise InputError(f"{class_name} is not a sequence or token classifier.")
        in_keys = ["tokens", "attention_mask"]
        super().__init__(
            model, tokenizer, in_keys, "scores", precision, gradient_checkpointing, compile, offload_activations
        )
        self.model_type = "step_classifier" if class_name.endswith("ForTokenClassification") else "classifier"
        self.context_length = get_context_length(model.config, tokenizer)
        self.label = _resolve_label_index(model.config, label)
        if tokenizer is not None:
            _align_pad_token(model.config, tokenizer)
        self._select_path(probe_classifier(model, self._compute_last_logits) if share_prefixes else ModelLayers())

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        per_step: bool | None = None,
        device: str | torch.device | None = None,
        lora_rank: int | None = None,
        **options: Any,
    ) -> Self:
        """Load a classifier and its tokenizer. A checkpoint without a suitable head gets a new one.

        Args:
            name: A Hub id or a directory.
            per_step: True requires two labels per token, and False one score per row. None accepts any classifier,
                and gives another model one score per row.
            device: Defaults to a GPU if there is one.
            lora_rank: If given, add LoRA adapters of this rank.
            **options: The constructor's keyword arguments.
        """
        model, tokenizer = load_classifier(name, per_step, dtype=get_load_dtype(options.get("precision"), device))
        model = model.to(device or get_default_device())
        return cls(model if lora_rank is None else add_lora(model, lora_rank), tokenizer, **options)

    def write_outputs(self, batch: TensorDict, keys: Iterable[Key]) -> TensorDict:
        """Write `scores`, [rows, tokens], which are 0 at padding."""
        tokens, attention_mask = self._read_tokens(batch)
        scores = self._compute_scores(self._create_runner(), unpad_rows(tokens, attention_mask)).to(tokens.device)
        return batch.set(
            self.resolve_key("scores"), scores.new_zeros(tokens.shape).index_put((attention_mask,), scores)
        )

    @torch.no_grad()
    def score_rows(self, rows: Sequence[np.ndarray]) -> list[Tensor]:
        """Return the scores of each row of token ids, [row length], without gradients and in micro-batches."""
        rows = [row.astype(np.int64) for row in rows]
        runner = self._create_runner()
        scores_by_index: dict[int, Tensor] = {}
        groups = [[index] for index in range(len(rows))]
        for row_indices in plan_micro_batches(rows, groups, None, self.path == "tree", runner.device):
            micro_batch = [rows[index] for index in row_indices]
            scores = self._compute_scores(runner, micro_batch).cpu().split([len(row) for row in micro_batch])
            scores_by_index.update(zip(row_indices, scores, strict=True))
        return [scores_by_index[index] for index in range(len(rows))]

    def _compute_scores(self, runner: ForwardRunner, rows: list[np.ndarray]) -> Tensor:
        logits = self._compute_logits(runner, rows, self.path == "tree").float()
        if logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification":
            return logits[:, self.label]
        other_labels = [label for label in range(logits.shape[1]) if label != self.label]
        return logits[:, self.label] - logits[:, other_labels].logsumexp(1)

    def _compute_last_logits(self, runner: ForwardRunner, rows: list[np.ndarray]) -> Tensor:
        return self._compute_logits(runner, rows, use_tree=True)[np.cumsum([len(row) for row in rows]) - 1]

    def _compute_logits(self, runner: ForwardRunner, rows: list[np.ndarray], use_tree: bool) -> Tensor:
        """Return the logits of the concatenated `rows`, [tokens, labels]."""
        inputs, paths = build_model_inputs(runner, rows, use_tree)
        indices = [path[: len(row)] for path, row in zip(paths, rows, strict=True)]
        if self.model_type == "step_classifier":
            logits = runner.compute_logits(**inputs)
        elif runner.output_layer is not None:  # A decoder-only model, whose `forward` returns one token's logits.
            logits = runner.project(runner.compute_hidden_states(**inputs))
            pad_token_id = self.model.config.get_text_config().pad_token_id
            indices = [path[_find_pooled_positions(row, pad_token_id)] for path, row in zip(paths, rows, strict=True)]
        else:
            logits = runner(**inputs).logits[:, None].expand(-1, inputs["tokens"].shape[1], -1)
        return logits.flatten(0, 1)[np.concatenate(indices)]


def _find_pooled_positions(row: np.ndarray, pad_token_id: int | None) -> np.ndarray:
    """Return for each prefix of `row` the position that transformers pools: its last token except `pad_token_id`."""
    return np.maximum.accumulate(np.where(row != pad_token_id, np.arange(len(row)), 0))


def _align_pad_token(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Give `config` and `tokenizer` one pad token, so that transformers can batch texts for the saved model.

    The config's pad token determines the position at which a trained head is read, and that position must not change.
    """
    text_config = config.get_text_config()
    has_new_head = config.architectures and not config.architectures[0].endswith("Classification")
    if has_new_head:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        text_config.pad_token_id = tokenizer.pad_token_id
        return
    special_ids = tokenizer.all_special_ids
    if text_config.pad_token_id is None:  # The head is read at the last token, so that token cannot be the padding.
        chat = History([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        text = chat.render(tokenizer) if tokenizer.chat_template else chat.transcript
        last_id = tokenize_text(text, tokenizer)["input_ids"][-1]
        candidates = [tokenizer.pad_token_id, tokenizer.eos_token_id, *special_ids]
        text_config.pad_token_id = next((token_id for token_id in candidates if token_id not in (None, last_id)), None)
    # An ordinary token would become a special one in the saved tokenizer, and texts would be split differently.
    is_special = text_config.pad_token_id in [*special_ids, *tokenizer.added_tokens_decoder]
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(text_config.pad_token_id) if is_special else None


def _resolve_label_index(config: PreTrainedConfig, label: str | int | None) -> int:
    """Return the index of `label`, which is a case-insensitive name or an index. None selects the last label."""
    index_by_name = {str(name).lower(): int(index) for index, name in config.id2label.items()}
    if label is None:
        if len(index_by_name) > 2:
            raise InputError(f"This classifier has several labels. Set label to one of {list(index_by_name)}.")
        label = len(index_by_name) - 1
    choices = {str(index): index for index in index_by_name.values()} | index_by_name
    check_choice("label", str(label).lower(), choices)
    return choices[str(label).lower()]
