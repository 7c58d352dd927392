"""Loads a model's tokenizer, and reads and sets its chat template and EOS tokens."""

from pathlib import Path
from typing import TYPE_CHECKING

import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from rlmods.chat.format import get_chat_format
from rlmods.chat.images import extract_tokenizer
from rlmods.data.encoding import SampleEncoder
from rlmods.models.model_configs import (
    CLASSIFIER_TASKS,
    get_context_length,
    has_file,
    is_image_text_model,
    load_adapter_config,
    load_config,
    plan_classifier_head,
    read_task_type,
)
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import GenerationConfig


def load_tokenizer(name: str | Path, **source_options: object) -> PreTrainedTokenizerBase:
    """Load the tokenizer of a model. An adapter without tokenizer files uses that of its base model."""
    try:
        if adapter_config := load_adapter_config(name, **source_options):
            base_name = adapter_config.base_model_name_or_path
            needs_processor = is_image_text_model(base_name)
            if not has_file(name, "tokenizer_config.json", source_options):
                name = base_name
                source_options = {}
        else:
            needs_processor = is_image_text_model(name, **source_options)
        auto_class = transformers.AutoProcessor if needs_processor else AutoTokenizer
        tokenizer = extract_tokenizer(auto_class.from_pretrained(name, **source_options))
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Cannot load the tokenizer of {str(name)!r}: {error}") from error
    # With no tokenizer files, transformers builds the model type's tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{str(name)!r} contains no tokenizer. Save one to it with tokenizer.save_pretrained.")
    return tokenizer


def load_sample_encoder(name: str | Path, per_step: bool | None = None) -> SampleEncoder:
    """Return a model's `SampleEncoder` without loading its weights. `per_step` is as in `load_classifier`."""
    config = load_config(name)
    tokenizer = load_tokenizer(name)
    if per_step is None and read_task_type(name) not in CLASSIFIER_TASKS:
        model_type = "seq2seq" if config.is_encoder_decoder else "causal"
        return SampleEncoder(tokenizer, model_type, get_context_length(config))
    task_type, new_label_count = plan_classifier_head(name, per_step)
    if new_label_count:  # A new head is trained on transcripts without a chat template.
        tokenizer.chat_template = None
    model_type = "step_classifier" if task_type == "TOKEN_CLS" else "classifier"
    return SampleEncoder(tokenizer, model_type, get_context_length(config, tokenizer))


def get_eos_token_ids(*sources: PreTrainedConfig | GenerationConfig | PreTrainedTokenizerBase | None) -> frozenset[int]:
    """Return the EOS ids of configs and tokenizers, and the ids with which a tokenizer's chat template ends a turn."""
    token_ids: set[int] = set()
    for source in sources:
        eos_token_id = getattr(source, "eos_token_id", None)
        token_ids.update([eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or ())
        if getattr(source, "chat_template", None):
            token_ids.update(get_chat_format(source).stop_token_ids)
    return frozenset(token_ids)


def set_chat_template(tokenizer: PreTrainedTokenizerBase, source: str) -> None:
    """Set the chat template from `source`, a Jinja file, a model or "none". Its stop token becomes the EOS token."""
    if source == "none":
        tokenizer.chat_template = None
        return
    is_file = Path(source).is_file()
    tokenizer.chat_template = Path(source).read_text("utf-8-sig") if is_file else load_tokenizer(source).chat_template
    if not tokenizer.chat_template:
        raise InputError(f"{source!r} has no chat template.")
    stop_token = get_chat_format(tokenizer).stop_tokens.after_content
    if not stop_token:
        raise InputError(
            f"The chat template of {source!r} does not end an assistant message with a special token of this model's "
            "tokenizer. Choose a chat_template that does."
        )
    tokenizer.eos_token = stop_token
