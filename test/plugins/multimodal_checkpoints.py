"""Tiny multimodal checkpoints with random weights, with dimensions that vLLM's CPU kernels accept."""

from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from rlmods.testing import tiny_tokenizer

_TEXT = {
    "vocab_size": 264,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
_IMAGE_TOKENS = {"image_token_index": 259, "boi_token_index": 260, "eoi_token_index": 261}
_QWEN_TEXT = _TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_QWEN = {
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128},
    "image_token_id": 259,
    "video_token_id": 260,
    "vision_start_token_id": 261,
    "vision_end_token_id": 262,
}
_CONFIGS = {
    "qwen3_5": _QWEN | {"text_config": _QWEN_TEXT},
    "qwen3_5_moe": _QWEN | {"text_config": _QWEN_TEXT | _QWEN_EXPERTS},
    "gemma3": {
        "text_config": _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16},
        "vision_config": _VISION | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        **_IMAGE_TOKENS,
    },
    "llama4": {
        "text_config": _TEXT | {"intermediate_size_mlp": 64, "num_local_experts": 4, "attention_chunk_size": 128},
        "vision_config": _VISION | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        **_IMAGE_TOKENS,
    },
}


def save_multimodal_checkpoint(directory, model_type, save_options=None, **text_config):
    """Save a model and a tokenizer to `directory`, and return its path as a string."""
    settings = deepcopy(_CONFIGS[model_type])
    settings["text_config"] |= text_config
    settings |= {name: value for name, value in text_config.items() if name == "tie_word_embeddings"}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **settings))
    model.save_pretrained(directory, **save_options or {})
    tiny_tokenizer().save_pretrained(directory)
    return str(Path(directory).resolve())
