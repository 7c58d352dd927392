"""The models and prompts that every library uses."""

import io
import random
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import torch
from job import PROMPTS_PER_STEP
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from rlmods import load_rows

_VOCABULARY = 151_936
_SHAPE_FIELDS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
SHAPES = {  # Those of Qwen2.5.
    "0.5B": (896, 4864, 24, 14, 2),
    "1.5B": (1536, 8960, 28, 12, 2),
    "7B": (3584, 18_944, 28, 28, 4),
}
HYBRID_MODEL = "qwen3.5-135M"
_HYBRID_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HYBRID_SIZES = {  # Qwen3.5's head sizes and its three Gated DeltaNet layers per attention layer, at 137M parameters.
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@dataclass
class Workload:
    recipe: str
    rows_per_step: int
    peers: dict[str, dict]
    """The settings of each peer. A peer appears once for each setting that may be its fastest."""
    max_new_tokens: int = 0
    few_shot_count: int = 0
    tool_turns: int = 0
    options: dict = field(default_factory=dict)
    """Further fields of its `Job`."""
    model: str | None = None
    prompt: Callable[[int, str], dict] | None = None
    """Builds a row from its index and its default prompt text."""
    file_rows: int = 0
    """If positive, the data is a JSONL file with this many rows."""
    token_counts: tuple[int, int] | None = None
    """If set, prompts and answers are random words with these mean lengths."""


def _build_trl_settings(on_cpu: list[int], on_gpu: list[int]) -> dict[str, dict]:
    return {f"trl, {size} a pass": {"per_device_train_batch_size": size} for size in (on_gpu if _HAS_GPU else on_cpu)}


_HAS_GPU = torch.cuda.is_available()
_WITH_VLLM = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 1024}
_GRPO_PEERS = _build_trl_settings([2], [32]) | {
    "trl_vllm": _WITH_VLLM | {"per_device_train_batch_size": 32 if _HAS_GPU else 2},
    "torchrl": {},
}
# On a CPU, vLLM has no float32 kernel for Gated DeltaNet.
_HYBRID_PEERS = _build_trl_settings([1, 2], [32]) | ({"trl_vllm": _GRPO_PEERS["trl_vllm"]} if _HAS_GPU else {})
_PACKED = {"trl, packed": {"packing": True, "max_length": 512, "per_device_train_batch_size": 8 if _HAS_GPU else 1}}
WORKLOADS = {
    "short": Workload("grpo", PROMPTS_PER_STEP, _GRPO_PEERS, max_new_tokens=128),
    "long": Workload("grpo", PROMPTS_PER_STEP, _GRPO_PEERS, max_new_tokens=64, few_shot_count=3),
    "long_hybrid": Workload(
        "grpo", PROMPTS_PER_STEP, _HYBRID_PEERS, max_new_tokens=64, few_shot_count=3, model=HYBRID_MODEL
    ),
    "tools": Workload("grpo", PROMPTS_PER_STEP, _build_trl_settings([2], [32]), max_new_tokens=24, tool_turns=3),
    "sft": Workload("sft", 16, _build_trl_settings([1, 2], [16]) | _PACKED),
    "dpo": Workload("dpo", 8, _build_trl_settings([1, 2], [8])),
    "kto": Workload("kto", 16, _build_trl_settings([2, 4], [16])),
    "orpo": Workload("orpo", 8, _build_trl_settings([1, 2], [8])),
    "simpo": Workload("simpo", 8, _build_trl_settings([1, 2], [8])),
    "reward_model": Workload("reward_model", 8, _build_trl_settings([1, 2], [8])),
    "dpo_long": Workload("dpo", 4, _build_trl_settings([1], [4]), few_shot_count=2),
    "ppo": Workload("ppo", 16, _build_trl_settings([2], [16]), max_new_tokens=64),
}


def _build_chat_row(text: str) -> dict:
    return {"prompt": [{"role": "user", "content": text}]}


def _build_image_row(index: int, text: str) -> dict:
    encoded = io.BytesIO()
    Image.effect_noise((256, 256), 20 + index).convert("RGB").save(encoded, "PNG")
    return {"prompt": "Describe this.", "image": f"data:image/png;base64,{b64encode(encoded.getvalue()).decode()}"}


def _build_small_workload(peers: dict | None = None, rows: int = 2, tokens: int = 32, **options) -> Workload:
    return Workload("grpo", rows, _build_trl_settings([4], [16]) if peers is None else peers, tokens, **options)


_PLAIN = {"plain": {}}
OTHER_SHAPES = {
    "1_sample": _build_small_workload(_PLAIN, rows=16, options={"group_size": 1}),
    "64_samples": _build_small_workload(rows=1, tokens=16, options={"group_size": 64}),
    "20_tokens": _build_small_workload(prompt=lambda index, text: _build_chat_row("Hello" + "!" * index)),
    "4000_tokens": _build_small_workload(
        _build_trl_settings([1], [4]), rows=1, tokens=16, few_shot_count=26, options={"group_size": 2}
    ),
    "uneven": _build_small_workload(
        tokens=256, prompt=lambda index, _: _build_chat_row(["Say hello.", "Write a long story."][index % 2])
    ),
    "10_turns": _build_small_workload(
        _build_trl_settings([2], [4]), rows=1, tokens=8, tool_turns=10, options={"group_size": 4}
    ),
    "360M": _build_small_workload(rows=1, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "gpt2": _build_small_workload(model="openai-community/gpt2", prompt=lambda _, text: {"prompt": text}),
    "flan_t5": _build_small_workload(_PLAIN, model="google/flan-t5-small", prompt=lambda _, text: {"prompt": text}),
    "smolvlm": _build_small_workload(
        _PLAIN, rows=1, tokens=16, model="HuggingFaceTB/SmolVLM-256M-Instruct", prompt=_build_image_row
    ),
    "lora": _build_small_workload(options={"lora_rank": 16}),
    "kl": _build_small_workload(options={"kl_coef": 0.04}),
    "million_rows": _build_small_workload(
        rows=1, tokens=8, file_rows=1_000_000, prompt=lambda _, text: {"prompt": text}
    ),
    "interfaces": _build_small_workload(
        {"rlmods, the command": {"interface": "command"}, "rlmods, a custom loop": {"interface": "loop"}}
    ),
    "sampling": Workload("sampling", PROMPTS_PER_STEP, {"vllm": {}}, max_new_tokens=128),
}
"""Small steps on inputs that differ from the headline workloads."""
ABLATIONS = {
    "rlmods, torch's kernel": {"kernel": "torch"},
    "rlmods, no sharing": {"interface": "loop", "share_prefixes": False},
}


def build_rows(workload: Workload, gsm8k: str | None, steps: int) -> list[dict]:
    """Return questions after the few-shot examples. A rejected completion answers another question."""
    count = steps * workload.rows_per_step
    if gsm8k is None:
        problems = _generate_random_problems(count + 4 + workload.few_shot_count, *workload.token_counts or (75, 75))
    else:
        problems = load_rows(gsm8k)
    examples = problems[: workload.few_shot_count]
    prefix = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
    rows = []
    for problem, other in pairwise(problems[max(3, len(examples)) :][: 1 + count]):
        chosen, rejected = ([{"role": "assistant", "content": row["answer"]}] for row in (problem, other))
        is_desirable = len(rows) % 2 == 0
        completions = {
            "sft": {"completion": chosen},
            "kto": {"completion": chosen if is_desirable else rejected, "label": is_desirable},
            **{name: {"chosen": chosen, "rejected": rejected} for name in ("dpo", "orpo", "simpo", "reward_model")},
        }.get(workload.recipe, {})
        text = f"{prefix}Question: {problem['question']}\nAnswer:"
        rows.append((workload.prompt(len(rows), text) if workload.prompt else _build_chat_row(text)) | completions)
    return rows


def _generate_random_problems(count: int, question_tokens: int, answer_tokens: int) -> list[dict]:
    """Return problems in the vocabulary of `save_random_model`, with lengths within 25% of their means."""
    rng = random.Random(0)

    def build_text(mean_length: int) -> str:
        length = rng.randint(mean_length * 3 // 4, mean_length * 5 // 4)
        return " ".join(f"w{rng.randrange(3, _VOCABULARY)}" for _ in range(length))

    return [{"question": build_text(question_tokens), "answer": build_text(answer_tokens)} for _ in range(count)]


def save_hybrid_model(directory: Path) -> str:
    """Save a Qwen3.5 with random weights. It has SmolLM2's tokenizer, so its prompts are those of `long`."""
    tokenizer = AutoTokenizer.from_pretrained(_HYBRID_TOKENIZER)
    tokenizer.save_pretrained(directory)
    token_ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), tie_word_embeddings=True, **token_ids, **_HYBRID_SIZES
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)


def save_random_model(shape: str, directory: Path) -> str:
    """Save random weights and a synthetic tokenizer, so that nothing is downloaded."""
    special = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    words = [*special.values(), *(f"w{index}" for index in range(3, _VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} <|im_end|> {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special).save_pretrained(directory)
    sizes = dict(zip(_SHAPE_FIELDS, SHAPES[shape], strict=True)) | {"vocab_size": _VOCABULARY}
    sizes["max_position_embeddings"] = 32_768
    # Llama has Qwen2's layers without their biases. For a Qwen2 model, transformers would replace the tokenizer.
    config = AutoConfig.for_model("llama", pad_token_id=0, eos_token_id=1, tie_word_embeddings=shape != "7B", **sizes)
    torch.manual_seed(0)
    with torch.device("cuda" if _HAS_GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    torch.cuda.empty_cache()
    return str(directory)
