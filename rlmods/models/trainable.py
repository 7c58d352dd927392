"""Selects the trainable weights: LoRA adapters, or the top layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from transformers import GradientCheckpointingLayer, PreTrainedTokenizerBase

from rlmods.kernels.quantized_matmul import import_bitsandbytes_if_installed
from rlmods.models.lora_exclusions import build_exclusion_pattern
from rlmods.models.model_configs import CLASSIFIER_TASKS, infer_task_type
from rlmods.models.quantized_experts import expose_expert_parameters
from rlmods.models.quantized_layers import dequantize_layers
from rlmods.models.types import TransformersModel
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel


def has_adapter(model: TransformersModel) -> bool:
    """Return whether `model` is a peft model whose adapter can be merged. This does not import peft."""
    return hasattr(model, "merge_and_unload")


def unwrap_peft_model(model: TransformersModel) -> PreTrainedModel:
    """Return the transformers model inside a peft model, whose layers keep their adapters, or else `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def add_lora(
    model: PreTrainedModel,
    rank: int,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> PeftModel:
    """Add LoRA adapters to `model`, and freeze its other weights.

    Args:
        model: A model without an adapter.
        rank: The rank of the adapters.
        alpha: The adapters are scaled by `alpha / rank`. Defaults to `2 * rank`.
        targets: The names of the modules to adapt. Defaults to all linear layers except the output layer.
        tokenizer: If given, the embedding rows of its chat template's untrained tokens are trained too.
    """
    import_bitsandbytes_if_installed()
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    from rlmods.models.template_tokens import build_trainable_token_indices, find_untrained_token_ids

    if hasattr(model, "peft_config"):
        raise InputError("This model already has an adapter, which will be trained. Remove the LoRA options.")
    task_type = infer_task_type(type(model).__name__, model.config)
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank if alpha is None else alpha,
        target_modules=list(targets) if targets and list(targets) != ["all-linear"] else "all-linear",
        exclude_modules=build_exclusion_pattern(model),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        # A classifier's head may be new, so it is trained in full and saved with the adapter.
        modules_to_save=_find_head_modules(model) if task_type in CLASSIFIER_TASKS else None,
        task_type=task_type,
    )
    if tokenizer is not None and not _targets_embeddings(model, targets or ()):
        token_ids = find_untrained_token_ids(model, tokenizer)
        config.trainable_token_indices = build_trainable_token_indices(model, token_ids) if token_ids else None
    try:
        with expose_expert_parameters(model):
            return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"Cannot add LoRA adapters: {error}") from error


def _find_head_modules(model: PreTrainedModel) -> list[str]:
    """Return the names of the modules with parameters that follow the transformer layers, including a pooler."""
    children = dict(model.named_children()) | {"pooler": getattr(model.base_model, "pooler", None)}
    return [name for name, child in children.items() if child not in (None, model.base_model) and [*child.parameters()]]


def _targets_embeddings(model: PreTrainedModel, targets: Sequence[str]) -> bool:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return any(name.endswith(tuple(targets)) for name, module in model.named_modules() if module in layers)


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Merge the adapter in place, and return the base model. Tied embeddings with an adapter are untied first.

    A quantized base becomes dense, because quantizing the merged weights would round most of the adapter away.
    """
    dequantize_layers(model)
    input_layer = model.get_input_embeddings()
    output_layer = model.get_output_embeddings()
    is_adapted = hasattr(input_layer, "base_layer") or hasattr(output_layer, "base_layer")
    if is_adapted and output_layer is not None and input_layer.weight is output_layer.weight:
        base_output_layer = getattr(output_layer, "base_layer", output_layer)
        base_output_layer.weight = torch.nn.Parameter(output_layer.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def freeze_lower_layers(model: TransformersModel, trainable_layers: int) -> None:
    """Freeze all weights before the last `trainable_layers` layers. A tied output layer is frozen too."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not 0 < trainable_layers <= len(layers):
        raise InputError(
            f"trainable_layers must be from 1 to {len(layers)}, the model's number of layers, not {trainable_layers}."
        )
    first_trainable_weight = next(layers[-trainable_layers].parameters())
    for weight in model.parameters():
        if weight is first_trainable_weight:
            break
        weight.requires_grad_(False)
