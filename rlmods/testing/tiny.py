"""Tiny random models, their tokenizer, and random batches."""

from typing import Any

import torch
from tensordict import TensorDict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from rlmods.core.batch import make_batch
from rlmods.inference.wrapper import TransformersWrapper

_SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
_VOCAB_SIZE = len(_SPECIAL_TOKENS) + 256
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_GQA: dict[str, object] = {"num_key_value_heads": 2, "intermediate_size": 64}
_SLIDING = {"sliding_window": 5}
FAMILIES: dict[str, dict[str, object]] = {
    "llama": _GQA,
    "qwen2": {**_GQA, **_SLIDING, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {**_GQA, "head_dim": 16},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 64},
    "gemma2": {**_GQA, **_SLIDING, "head_dim": 8, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_GQA, **_SLIDING, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {**_GQA, **_SLIDING},
    "mixtral": {**_GQA, "num_local_experts": 4},
    "lfm2": {**_GQA, "layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}
"""Config values of decoder-only models, by transformers' model type. lfm2 has convolutions; mamba is recurrent."""
ENCODER_DECODERS: dict[str, dict[str, object]] = {
    "t5": {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bart": {
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "init_std": 0.1,
    },
}
"""Config values of encoder-decoder models, by transformers' model type."""


def tiny_tokenizer(chat_template: str | None = _CHAT_TEMPLATE) -> PreTrainedTokenizerFast:
    """Return a tokenizer whose vocabulary is <pad>, <s>, </s> and the 256 bytes.

    Args:
        chat_template: A Jinja template, or None for a tokenizer without one.
    """
    tokens = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special_tokens = dict(zip(["pad_token", "bos_token", "eos_token"], _SPECIAL_TOKENS, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **special_tokens)


def tiny_model(family: str = "llama", *, seed: int = 0, **config: object) -> PreTrainedModel:
    """Return a two-layer model in eval mode. Its random weights are large enough for outputs to depend on context.

    Args:
        family: A transformers model type, such as a key of `FAMILIES` or `ENCODER_DECODERS`.
        seed: The seed of the weights. The global generator is not changed.
        **config: Overrides of the model's config values.
    """
    config_values: dict[str, object] = {
        "vocab_size": _VOCAB_SIZE,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "initializer_range": 0.1,
    }
    if family != "mamba":
        config_values |= {"num_attention_heads": 4, "max_position_embeddings": 512}
    config_values |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config_values |= (FAMILIES | ENCODER_DECODERS).get(family, {})
    config_values |= config
    auto_class = AutoModelForSeq2SeqLM if family in ENCODER_DECODERS else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return auto_class.from_config(AutoConfig.for_model(family, **config_values)).eval()


def tiny_policy(family: str = "llama", *, seed: int = 0, **options: Any) -> TransformersWrapper:
    """Return a `TransformersWrapper` of `tiny_model(family, seed=seed)` and `tiny_tokenizer()`, with its `options`."""
    return TransformersWrapper(tiny_model(family, seed=seed), tiny_tokenizer(), **options)


def random_batch(groups: int = 3, group_size: int = 4, *, max_length: int = 12, seed: int = 0) -> TensorDict:
    """Return a batch with rows of different lengths, and random values for every key that an objective may read.

    Args:
        groups: The number of prompts.
        group_size: The number of completions of each prompt.
        max_length: The maximum number of tokens of a prompt, and of a completion.
        seed: The seed of all values.
    """
    generator = torch.Generator().manual_seed(seed)

    def sample_tokens() -> list[int]:
        length = int(torch.randint(1, max_length + 1, (), generator=generator))
        return torch.randint(len(_SPECIAL_TOKENS), _VOCAB_SIZE, (length,), generator=generator).tolist()

    group_prompts = [sample_tokens() for _ in range(groups)]
    prompts = [prompt for prompt in group_prompts for _ in range(group_size)]
    completions = [sample_tokens() for _ in prompts]
    row_indices = torch.arange(len(prompts))
    batch = make_batch(prompts, completions, group_id=row_indices // group_size, episode_id=row_indices)
    action_mask = batch["action_mask"]

    def sample_noise(std: float) -> torch.Tensor:
        return std * torch.randn(action_mask.shape, generator=generator) * action_mask

    base_log_probs = sample_noise(0.5) - 5.5 * action_mask
    for key in ("log_probs", "sample_log_probs", "old_log_probs", "ref_log_probs"):
        batch[key] = base_log_probs + sample_noise(0.2)
    batch["entropy"] = sample_noise(1).abs()
    batch["advantage"] = torch.randn(len(prompts), 1, generator=generator) * action_mask
    batch["reward"] = torch.rand(len(prompts), generator=generator)
    batch["truncated"] = row_indices % 3 == 2
    for key in ("values", "old_values", "returns", "scores", "target_q"):
        batch[key] = sample_noise(0.3)
    batch["q_values"] = torch.stack([sample_noise(1), sample_noise(1)], -1)
    batch["q_log_probs"] = torch.stack([sample_noise(1), sample_noise(1)], -1) - 5
    batch["teacher_kl"] = sample_noise(1).abs()
    batch["step_labels"] = sample_noise(1) > 0
    batch["mismatched_log_ratio"] = torch.rand(len(prompts), generator=generator)
    return batch
