"""Loads a model's weights from a directory or the Hugging Face Hub."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlmods.kernels.quantized_matmul import import_bitsandbytes
from rlmods.models.model_configs import (
    CLASS_SUFFIXES,
    CLASSIFIER_TASKS,
    infer_task_type,
    is_image_text_model,
    load_adapter_config,
    load_base_quantization,
    load_config,
    load_quantization_file,
    plan_classifier_head,
    read_task_type,
    select_base_options,
    select_hub_options,
    select_source_options,
    wrap_load_errors,
)
from rlmods.models.quantization import (
    check_not_fp8,
    check_not_requantized,
    convert_bitsandbytes_layers,
    get_quantization_method,
)
from rlmods.models.quantized_experts import quantize_loaded_experts
from rlmods.models.quantized_layers import quantize_layers
from rlmods.models.source_checkpoint import SourceCheckpoint, is_multimodal, set_source_checkpoint
from rlmods.models.tokenizer_loading import load_sample_encoder
from rlmods.models.types import TransformersModel
from rlmods.utils.errors import InputError


def load_model(name: str | Path, *, body_only: bool = False, **options: object) -> TransformersModel:
    """Load a language model, by default in float32. `options` are passed to `from_pretrained`.

    With `body_only`, the caller does not use the output layer, so a classifier's checkpoint is accepted too.
    The option `quantization`, "nf4" or "int8", quantizes the linear layers and experts on the option `device`.
    """
    task_type = read_task_type(name, **select_source_options(options))
    if task_type in CLASSIFIER_TASKS:
        if not body_only:
            raise InputError(f"{str(name)!r} is a classifier, not a language model.")
        task_type = "SEQ_2_SEQ_LM" if load_config(name).is_encoder_decoder else "CAUSAL_LM"
    return _load_for_task(name, task_type, **options)


def build_empty_model(name: str | Path, is_classifier: bool = False) -> TransformersModel:
    """Construct the model `name`, with its adapter if it has one, on the meta device. Only configs are read."""
    config = load_config(name)
    adapter_config = load_adapter_config(name)
    suffix = CLASS_SUFFIXES["SEQ_CLS" if is_classifier else infer_task_type("", config)]
    if not is_classifier and is_image_text_model(adapter_config.base_model_name_or_path if adapter_config else name):
        suffix = "ForImageTextToText"
    with wrap_load_errors(name), torch.random.fork_rng(devices=[]), torch.device("meta"):
        model = getattr(transformers, f"AutoModel{suffix}").from_config(config)
        if not adapter_config:
            return model
        import peft

        adapter_config.inference_mode = False
        adapter_config.init_lora_weights = True  # Other initializations read the base weights.
        adapter_config.base_model_name_or_path = None
        return peft.get_peft_model(model, adapter_config)


def load_classifier(
    name: str | Path, per_step: bool | None = None, dtype: str = "float32", **options: object
) -> tuple[TransformersModel, PreTrainedTokenizerBase]:
    """Load a classifier and its tokenizer.

    `per_step=True` requires a head with two labels per token, and False a head with one score. A checkpoint without
    such a head gets a new one. None accepts any classifier. `options` are those of `load_model`.
    """
    task_type, new_label_count = plan_classifier_head(name, per_step)
    head_options: dict[str, object] = {}
    if new_label_count:
        head_options = {"num_labels": new_label_count, "problem_type": None, "ignore_mismatched_sizes": True}
        per_step = task_type == "TOKEN_CLS"
    model = _load_for_task(name, task_type, dtype=dtype, **head_options, **options)
    return model, load_sample_encoder(name, per_step).tokenizer


def _load_for_task(name: str | Path, task_type: str, **options: Any) -> TransformersModel:
    """Load a model. A LoRA adapter is loaded onto its base model, and is trainable."""
    if Path(name).is_dir():  # An adapter records this path of its base model.
        name = str(Path(name).resolve())
    source_options = select_source_options(options)
    config = load_config(name, **source_options)
    device = options.pop("device", None)
    quantization = options.pop("quantization", None)
    if quantization and not load_adapter_config(name, **source_options):
        check_not_requantized(name, load_quantization_file(name, source_options), quantization)
    options = {"use_kernels": False, "dtype": "float32", **options}
    if "quantization_config" not in options:  # That option can dequantize the weights.
        check_not_fp8(config)
        stored_method = get_quantization_method(config)
        if stored_method == "mxfp4":  # Its kernels have no backward pass, and bf16 represents its values exactly.
            options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
        if stored_method == "bitsandbytes":
            import_bitsandbytes()
            options.setdefault("device_map", {"": device or "cpu"})
        else:
            quantization = quantization or load_base_quantization(name, **source_options)
    if quantization:
        import_bitsandbytes()
    is_upcast_deferred = quantization and options["dtype"] == "float32"  # The dense model is never copied.
    device = device and torch.device(device)
    # The experts of a bitsandbytes checkpoint stay dense, as they are stored.
    quantizes_experts = quantization and get_quantization_method(config) != "bitsandbytes"
    with quantize_loaded_experts(quantization, device) if quantizes_experts else nullcontext() as loaded_experts:
        model = _load_weights(name, task_type, **options | ({"dtype": "auto"} if is_upcast_deferred else {}))
    convert_bitsandbytes_layers(model)
    if quantization:
        quantize_layers(model, quantization, device, loaded_experts)
    if is_upcast_deferred:
        model.float()
    if task_type == "CAUSAL_LM" and is_multimodal(config):
        _record_source(model, str(name), config, source_options)
    return model


def _load_weights(name: str | Path, task_type: str, **options: object) -> TransformersModel:
    suffix = CLASS_SUFFIXES[task_type]
    with wrap_load_errors(name):
        adapter_config = load_adapter_config(name, **options)
        if not adapter_config:
            if task_type == "CAUSAL_LM" and is_image_text_model(name, **select_source_options(options)):
                suffix = "ForImageTextToText"
            return getattr(transformers, f"AutoModel{suffix}").from_pretrained(name, **options)
        adapter_task_type = adapter_config.task_type or "CAUSAL_LM"
        if adapter_task_type != task_type:
            raise InputError(
                f"It is an adapter for another task (task_type={adapter_task_type}, expected {task_type}). "
                "Merge it first with `rlmods merge`."
            )
        import peft

        base_name = adapter_config.base_model_name_or_path
        if is_image_text_model(base_name):
            base_model = _load_for_task(base_name, task_type, **options)
            return peft.PeftModel.from_pretrained(base_model, name, is_trainable=True)
        if task_type in CLASSIFIER_TASKS:
            head_weights = [weight for key, weight in peft.load_peft_weights(str(name)).items() if "lora_" not in key]
            options |= {"num_labels": min(map(len, head_weights)), "ignore_mismatched_sizes": True}
        return getattr(peft, f"AutoPeftModel{suffix}").from_pretrained(name, is_trainable=True, **options)


def _record_source(
    model: TransformersModel, name: str, config: PreTrainedConfig, source_options: Mapping[str, object]
) -> None:
    """Record the multimodal checkpoint of a model that is used for text. `ImageTokenizer` saves its own processor."""
    if adapter_config := load_adapter_config(name, **source_options):
        model = model.get_base_model()
        name = adapter_config.base_model_name_or_path
        source_options = select_base_options(source_options)
    if not is_image_text_model(name, **source_options):
        set_source_checkpoint(model, SourceCheckpoint(name, config, select_hub_options(source_options)))
