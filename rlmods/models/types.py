"""Type aliases for the models that rlmods wraps. They are evaluated lazily, so that peft is imported only if used."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

type TransformersModel = PreTrainedModel | PeftModel
"""A transformers model, with or without a peft adapter."""
