"""Reads what a model's config files state, from a directory or the Hugging Face Hub, without loading weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file, find_adapter_config_file

from rlmods.kernels.quantized_matmul import import_bitsandbytes_if_installed
from rlmods.models.quantization import BASE_QUANTIZATION_FILE, read_base_quantization
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from peft import PeftConfig

CLASS_SUFFIXES = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
}
"""By peft's task type, the suffix of the model classes in transformers and peft."""
CLASSIFIER_TASKS = ("SEQ_CLS", "TOKEN_CLS")
_SOURCE_OPTIONS = ("revision", "trust_remote_code", "token", "subfolder")


def select_source_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Return the `from_pretrained` options that locate a model's files."""
    return {key: options[key] for key in _SOURCE_OPTIONS if key in options}


def select_base_options(source_options: Mapping[str, object]) -> dict[str, object]:
    """Return the source options of an adapter that also apply to its base model."""
    return {key: value for key, value in source_options.items() if key not in ("revision", "subfolder")}


def select_hub_options(options: Mapping[str, object]) -> dict[str, object]:
    """Return the options that a download from the Hub accepts."""
    return {key: value for key, value in select_source_options(options).items() if key != "trust_remote_code"}


def read_task_type(name: str | Path, **source_options: object) -> str:
    """Return the peft task type of a Hub id or directory, such as "CAUSAL_LM", without loading its weights."""
    with wrap_load_errors(name):
        if adapter_config := load_adapter_config(name, **source_options):
            return adapter_config.task_type or "CAUSAL_LM"
        config = AutoConfig.from_pretrained(name, **source_options)
    return infer_task_type((config.architectures or [""])[0], config)


def infer_task_type(class_name: str, config: PreTrainedConfig) -> str:
    """Return the peft task type of the model class `class_name`."""
    for task_type in CLASSIFIER_TASKS:
        if class_name.endswith(CLASS_SUFFIXES[task_type]):
            return task_type
    return "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"


def plan_classifier_head(name: str | Path, per_step: bool | None) -> tuple[str, int | None]:
    """Return the task type, and the number of labels of a new head, or None if the saved head is kept."""
    saved_task_type = read_task_type(name)
    is_token_classifier = saved_task_type == "TOKEN_CLS" if per_step is None else per_step
    task_type = "TOKEN_CLS" if is_token_classifier else "SEQ_CLS"
    label_count = 2 if is_token_classifier else 1
    keeps_head = saved_task_type == task_type and (
        per_step is None or load_adapter_config(name) or load_config(name).num_labels == label_count
    )
    return task_type, None if keeps_head else label_count


def load_config(name: str | Path, **source_options: object) -> PreTrainedConfig:
    """Load the config of a model, or of an adapter's base model."""
    with wrap_load_errors(name):
        if adapter_config := load_adapter_config(name, **source_options):
            name = adapter_config.base_model_name_or_path
            source_options = select_base_options(source_options)
        return AutoConfig.from_pretrained(name, **source_options)


def load_adapter_config(name: str | Path, **options: object) -> PeftConfig | None:
    """Return the peft config of `name`, or None if it is not an adapter."""
    path = find_adapter_config_file(str(name), **select_hub_options(options))
    if not path:
        return None
    import_bitsandbytes_if_installed()
    from peft import PeftConfig

    return PeftConfig.from_pretrained(Path(path).parent)


def load_base_quantization(name: str | Path, **source_options: object) -> str | None:
    """Return the quantization of the base model that the adapter `name` was trained on. None for any other model."""
    return load_quantization_file(name, source_options) if load_adapter_config(name, **source_options) else None


def load_quantization_file(name: str | Path, source_options: Mapping[str, object]) -> str | None:
    if not has_file(name, BASE_QUANTIZATION_FILE, source_options):
        return None
    return read_base_quantization(Path(cached_file(name, BASE_QUANTIZATION_FILE, **source_options)))


def get_context_length(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> int | None:
    """Return the maximum length in tokens, if any. Pass a classifier's `tokenizer`: RoBERTa has unusable positions."""
    text_config = config.get_text_config()
    limits = [getattr(text_config, "max_position_embeddings", 0), getattr(tokenizer, "model_max_length", 0)]
    rope_parameters = getattr(text_config, "rope_parameters", None) or {}
    per_layer_parameters = [value for value in rope_parameters.values() if isinstance(value, dict)]
    for parameters in (rope_parameters, *per_layer_parameters):
        # Past this length, LongRoPE rescales the rotation of all keys in a batch, so rows would affect each other.
        if parameters.get("short_factor") != parameters.get("long_factor"):
            limits.append(parameters.get("original_max_position_embeddings", 0))
    return min((limit for limit in limits if limit and limit < 2**31), default=None)


def is_image_text_model(name: str | Path, **source_options: object) -> bool:
    """Return whether `name` loads only as an image-text-to-text model. Gemma 3, which is also a causal LM, does not."""
    # Unstable API: the public mappings need a config class, and import the model's code. These tables can go when
    # transformers has a public lookup by `model_type`.
    from transformers.models.auto import modeling_auto

    model_type = PreTrainedConfig.get_config_dict(name, **source_options)[0].get("model_type")
    return (
        model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )


def has_file(name: str | Path, filename: str, source_options: Mapping[str, object]) -> bool:
    # Private API: without this flag, a missing file and a network failure both raise `OSError`. It can go when
    # transformers distinguishes them publicly.
    return bool(cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **source_options))


@contextmanager
def wrap_load_errors(name: str | Path) -> Iterator[None]:
    """Convert an error in the block to an `InputError` that names the model."""
    try:
        yield
    except (OSError, ValueError) as error:
        is_run_dir = Path(name, "metrics.jsonl").is_file()
        cause = f"It is a run directory, whose model is in {Path(name, 'model')}." if is_run_dir else error
        if Path(name, "checkpoint.json").is_file():
            cause = "It is a training checkpoint. Convert it with `rlmods export` or `rlmods.export_checkpoint`."
        if str(name).startswith((".", "/", "~")) and not Path(name).exists():  # No Hub id starts with these.
            cause = "The directory does not exist."
        raise InputError(f"Cannot load the model {str(name)!r}: {cause}") from error
