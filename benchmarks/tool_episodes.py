"""Makes a model call a tool in every turn with a query of fixed length, so that all libraries do equal work."""

import threading
from functools import partial
from pathlib import Path

import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

_CALL_PREFIX, _CALL_SUFFIX = '<tool_call>\n{"name": "search", "arguments": {"query": "', '"}}\n</tool_call>'


def search(query: str) -> str:
    """Looks something up.

    Args:
        query: What to look for.
    """
    return f"No page has all {len(query)} characters of this query. Try again with fewer words, or with other ones."


def load_model(name, word_count, dtype="float32", **config):
    """Load a model with Qwen2.5's chat template, which TRL parses, and tokens for a call's prefix and suffix."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **config)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja").read_text()
    tokenizer.add_tokens([_CALL_PREFIX, _CALL_SUFFIX])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    _constrain_logits(model, tokenizer, word_count)
    return model, tokenizer


def _constrain_logits(model, tokenizer, word_count):
    """Allow only the next stage's tokens: the call's prefix, each word, the call's suffix, the end token."""
    word_ids = sorted(
        index
        for text, index in tokenizer.get_vocab().items()
        if text[1:].isascii() and text[1:].isalpha() and text[0] == "Ġ"
    )
    prefix_id, suffix_id = tokenizer.convert_tokens_to_ids([_CALL_PREFIX, _CALL_SUFFIX])
    stages = [
        [prefix_id],
        *(word_ids[index::word_count] for index in range(word_count)),
        [suffix_id],
        [tokenizer.eos_token_id],
    ]
    next_stage, bias = torch.zeros(len(tokenizer), dtype=torch.int64), torch.full((len(stages), len(tokenizer)), -1e4)
    for stage, tokens in enumerate(stages):
        bias[stage, tokens], next_stage[tokens] = 0, (stage + 1) % len(stages)
    model.get_input_embeddings().register_forward_pre_hook(_record_input_tokens)
    model.get_output_embeddings().register_forward_hook(partial(_add_logit_bias, bias, next_stage))


_last_input = threading.local()
sampled_token_counts: list[int] = []
"""The number of tokens in each decoding step so far."""


def _record_input_tokens(_, inputs):
    _last_input.tokens = inputs[0]


def _add_logit_bias(bias, next_stage, _, __, logits):
    if torch.is_inference_mode_enabled() and logits.shape[-1] > 1:  # rlmods starts one row with the last tokens.
        tokens = _last_input.tokens[:, : logits.shape[1]]
    elif not torch.is_grad_enabled() and logits.shape[1] == 1 < len(logits):  # Transformers has one row per completion.
        tokens = _last_input.tokens[:, -1:]
    else:
        return logits
    sampled_token_counts.append(tokens.numel())
    return logits + bias[next_stage[tokens]]
