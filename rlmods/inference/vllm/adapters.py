"""Checking a PEFT adapter against what vLLM implements, and merging one that it cannot apply."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import torch

from rlmods.inference.vllm.settings import has_experts, import_vllm, round_lora_rank
from rlmods.models.loading import load_model
from rlmods.models.quantization import get_quantization_method
from rlmods.models.saving import export_model
from rlmods.utils.errors import InputError

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedConfig

# vLLM's own validation passes these, and then ignores them or fails inside the engine.
_UNSUPPORTED_FIELDS = ("modules_to_save", "target_parameters", "arrow_config", "kasa_config", "monteclora_config")


def should_merge_lora(config: PreTrainedConfig) -> bool:
    """Return whether adapters are merged by default, which is the case for an unquantized mixture of experts.

    PEFT and vLLM lay out and name the adapters of fused experts differently. A quantized model cannot be merged into.
    """
    return has_experts(config) and get_quantization_method(config) is None


def get_max_rank(adapter: PeftConfig) -> int:
    """Return the largest LoRA rank of any layer."""
    return max([adapter.r, *adapter.rank_pattern.values()])


def check_adapter(adapter: PeftConfig, engine_rank: int | None = None) -> None:
    """Raise `InputError` unless vLLM can apply `adapter`, on an engine started with `lora_rank=engine_rank`."""
    import_vllm()
    from vllm.config import LoRAConfig
    from vllm.lora.peft_helper import PEFTHelper

    try:
        if adapter.peft_type != "LORA":
            raise ValueError(f"It is a {type(adapter).__name__}, not a LoraConfig.")
        if fields := [name for name in _UNSUPPORTED_FIELDS if getattr(adapter, name, None)]:
            raise ValueError(f"It sets {' and '.join(fields)}.")
        limits = LoRAConfig(max_lora_rank=round_lora_rank(engine_rank or get_max_rank(adapter)))
        PEFTHelper.from_dict(adapter.to_dict()).validate_legal(limits)
    except ValueError as error:
        raise InputError(
            f"vLLM cannot apply this adapter. {error} To give vLLM merged weights instead, set vllm.merge_lora=true, "
            "or merge_lora=True on the sampler."
        ) from None


def export_merged_model(source: str, dtype: torch.dtype) -> TemporaryDirectory[str]:
    """Merge the adapter at `source` into its base model, in host memory, and return the exported directory."""
    directory = TemporaryDirectory(prefix="rlmods-merged-")
    export_model(load_model(source, dtype=dtype), Path(directory.name), dtype, merge=True)
    return directory
