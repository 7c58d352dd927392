"""The modules that never get a LoRA adapter."""

import re
from typing import TYPE_CHECKING

from torch import nn

from rlmods.models.source_checkpoint import is_multimodal

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def build_exclusion_pattern(model: PreTrainedModel) -> str | None:
    """Return a regular expression for PEFT's `exclude_modules`, or None if it would match nothing."""
    patterns = [rf"{re.escape(name)}(\..*)?" for name in find_unused_encoders(model)]
    if any(name.endswith(".A_log") for name in model.state_dict()):
        patterns.append(r".*\.out_proj")  # Mamba's layers read its weight directly, which bypasses an adapter.
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router"):  # Llama 4's returns a tuple.
            patterns.append(rf".*\.{name.rpartition('.')[2]}")
    return "|".join(dict.fromkeys(patterns)) or None


def find_unused_encoders(model: PreTrainedModel) -> list[str]:
    """Return the names of the vision and audio modules of a multimodal model that is used for text, such as Gemma 3."""
    # Unstable API: the public mapping imports every model's code when iterated. This table can go when transformers
    # has a public lookup by class name.
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if type(model).__name__ not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() or not is_multimodal(model.config):
        return []
    children = dict(model.base_model.named_children())
    if "language_model" not in children:
        return []
    return [f"{model.base_model_prefix}.{name}" for name in children if name != "language_model"]
