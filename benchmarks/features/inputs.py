"""The models, data files and options with which each feature is timed."""

import gzip
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from rlmods.testing import tiny_model, tiny_tokenizer

USER_CODE = Path(__file__).resolve().with_name("user_code.py")


@dataclass(frozen=True)
class InputSize:
    row_count: int
    prompts_per_step: int
    completion_length: int
    hidden_size: int


SIZES = {"small": InputSize(64, 1, 24, 64), "large": InputSize(20_000, 8, 48, 256)}


def save_models(size: InputSize, directory: Path) -> None:
    """Save a dense model, a Gated DeltaNet hybrid and a mixture of experts, with equal numbers of active weights."""
    head_dim = size.hidden_size // 4
    shape = {"hidden_size": size.hidden_size, "intermediate_size": 4 * size.hidden_size, "head_dim": head_dim}
    shape |= {"num_key_value_heads": 2, "max_position_embeddings": 2048, "initializer_range": 0.02}
    recurrence = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": head_dim}
    recurrence |= {"linear_value_head_dim": head_dim, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": size.hidden_size}
    for family, config in {"qwen3": {}, "qwen3_5_text": recurrence, "qwen3_moe": experts}.items():
        tiny_model(family, **shape, **config).save_pretrained(directory / family)
        tiny_tokenizer().save_pretrained(directory / family)


def save_data(size: InputSize, directory: Path) -> None:
    problems = [(f"What is {index} + {index % 97}?", index + index % 97) for index in range(size.row_count)]
    completions = [(prompt, f"{answer} ".ljust(size.completion_length, "!")) for prompt, answer in problems]
    rows_by_name = {
        "prompts": [{"prompt": prompt, "answer": answer} for prompt, answer in problems],
        "held_out": [{"prompt": prompt, "answer": answer} for prompt, answer in problems[: 4 * size.prompts_per_step]],
        "code": [{"prompt": prompt, "tests": f"assert solve() == {answer}"} for prompt, answer in problems],
        "completions": [{"prompt": prompt, "completion": text} for prompt, text in completions],
        "pairs": [{"prompt": prompt, "chosen": text, "rejected": text[::-1]} for prompt, text in completions],
        "alpaca": [{"instruction": "Add.", "input": prompt, "output": text} for prompt, text in completions],
    }
    lines_by_name = {name: [json.dumps(row) + "\n" for row in rows] for name, rows in rows_by_name.items()}
    for name, lines in lines_by_name.items():
        (directory / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    for index in range(8):
        shard = "".join(lines_by_name["alpaca"][index::8]).encode()
        (directory / f"shard-{index}.jsonl.gz").write_bytes(gzip.compress(shard))


def build_feature_options(size: InputSize) -> dict[str, dict]:
    """Return the options of one training step for each feature. The paths are relative to the input directory."""
    sampling = {"model": "qwen3", "recipe": "grpo", "steps": 1, "prompts_per_step": size.prompts_per_step}
    sampling["max_new_tokens"] = size.completion_length
    prompts = sampling | {"data": "prompts.jsonl"}
    task = {"data": "prompts.jsonl", "reward": f"{USER_CODE}:score_hash"}
    grpo = sampling | task
    offline = {"model": "qwen3", "steps": 1, "batch_size": 8 * size.prompts_per_step}
    sft = offline | {"recipe": "sft", "data": "completions.jsonl"}
    lora = grpo | {"lora.rank": 8}
    return {
        "grpo": grpo,
        "hybrid": grpo | {"model": "qwen3_5_text"},
        "experts": grpo | {"model": "qwen3_moe"},
        "top_p": grpo | {"top_p": 0.9},
        "lora": lora,
        "nf4": lora | {"quantization": "nf4"},
        "int8": lora | {"quantization": "int8"},
        "nf4_experts": lora | {"quantization": "nf4", "model": "qwen3_moe"},
        "adamw_8bit": grpo | {"optimizer.name": "adamw_8bit"},
        "reasoning": grpo | {"reward": [task["reward"], "format"], "max_reasoning_tokens": size.completion_length // 2},
        "math": grpo | {"reward": [task["reward"], "math"]},
        "code": grpo | {"reward": [task["reward"], "code"], "data": "code.jsonl"},
        "tasks": sampling | {"tasks": {"first": task, "second": task}},
        "adaptive": grpo | {"prompt_order": "adaptive"},
        "reasoning_gym": sampling | {"env": "reasoning_gym:chain_sum", "env_options": {"eval_size": 0}},
        "agent": prompts | {"agent": f"{USER_CODE}:run_agent"},
        "agent_command": prompts | {"agent_command": shlex.join([sys.executable, str(USER_CODE)])},
        "keep_best": grpo | {"eval_data": {"held_out": "held_out.jsonl"}, "keep_best": "eval/held_out/pass@1"},
        "checkpoint": grpo | {"model": "source/checkpoints/step-000001"},
        "sft": sft,
        "shards": sft | {"data": "shard-*.jsonl.gz"},
        **{recipe: offline | {"recipe": recipe, "data": "pairs.jsonl"} for recipe in ("dpo", "kto", "orpo", "simpo")},
    }
