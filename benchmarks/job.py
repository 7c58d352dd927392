"""The specification and the result of one library's benchmark run. Each run is a separate process."""

import json
import math
import os
import random
import resource
import sys
import time
import zlib
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import NormalDist

PROMPTS_PER_STEP, GROUP_SIZE, LEARNING_RATE = 4, 8, 1e-6
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


def compute_hash_reward(text: str) -> float:
    """Return a reward that differs between completions, so that no library can skip a group."""
    return zlib.crc32(text.encode()) / 2**32


def get_reasoning_lengths(count: int) -> list[int]:
    """Return quantiles of a log-normal (median 1,500, sigma 0.8, at most 8,192) in a fixed random order."""
    lengths = [min(round(1500 * math.exp(0.8 * NormalDist().inv_cdf((i + 0.5) / count))), 8192) for i in range(count)]
    return random.Random(0).sample(lengths, count)


def configure_in_process_vllm() -> None:
    """Run vLLM in this process, on loopback, without usage reports."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def calculate_floor(job: Job, model, batch) -> tuple[float, float]:
    """Return the operations and the bytes of memory traffic that no implementation of the step can avoid.

    A pass takes two operations per weight and distinct token: one pass to sample or to score, and three to train, or
    two under LoRA. On a GPU, sampling is bound by memory instead: each decode step reads the weights and the KV cache
    entry of each distinct token.
    """
    from rlmods.utils.prefixes import sort_by_prefix, unpad_rows

    def count_distinct_tokens(mask) -> int:
        rows = unpad_rows(batch["tokens"], mask)
        return sum(map(len, rows)) - sum(sort_by_prefix(rows)[1])

    is_on_gpu = model.device.type == "cuda"
    config = model.config.get_text_config()
    passes = {"grpo": 1 + 3, "dpo": 1 + 3, "kto": 1 + 2 + 3, "ppo": 1 + 3 + 3 + 1 + 1 + 1}.get(job.recipe, 3)
    passes -= bool(job.lora_rank)
    # An embedding is looked up, not multiplied, unless it is the output layer too.
    is_head = job.recipe != "reward_model" and getattr(model.config, "tie_word_embeddings", True)
    weight_count = model.num_parameters() - (0 if is_head else model.get_input_embeddings().weight.numel())
    token_count = count_distinct_tokens(batch["attention_mask"])
    if not (is_on_gpu and job.recipe == "grpo"):
        return 2.0 * passes * weight_count * token_count, 0.0
    lengths = batch["action_mask"].sum(1)
    prompt_lengths = batch["attention_mask"].sum(1) - lengths
    group_ids = batch["group_id"]
    read_tokens = int((lengths * lengths).sum()) // 2
    for group_id in group_ids.unique():
        read_tokens += int((prompt_lengths * lengths)[group_ids == group_id].max())
    token_values = (
        2 * config.num_hidden_layers * config.hidden_size * config.num_key_value_heads // config.num_attention_heads
    )
    read_values = int(lengths.max()) * weight_count + read_tokens * token_values
    return 2.0 * (passes - 1) * weight_count * token_count, read_values * (2.0 if job.precision == "bf16" else 4.0)


@dataclass
class Job:
    model: str
    recipe: str
    rows: list[dict] | str
    """The data rows, or the path of a JSONL file."""
    rows_per_step: int
    max_new_tokens: int
    precision: str
    steps: int
    tool_turns: int = 0
    """If positive, each completion is a tool call with `max_new_tokens` words."""
    group_size: int = GROUP_SIZE
    lora_rank: int | None = None
    kl_coef: float = 0.0
    has_reasoning_lengths: bool = False
    """Each library ends its completions at `get_reasoning_lengths`, which a random model would not do."""
    settings: dict = field(default_factory=dict)
    launch_time: float = 0.0
    timestamps: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    floors: list[tuple[float, float]] = field(default_factory=list)
    """For each step, the result of `calculate_floor`."""

    @classmethod
    def from_command_line(cls) -> Job:
        import torch

        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans again for every length, which slows the peers' decoding.
        return cls(**json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))

    @property
    def dtype(self) -> str:
        return DTYPES[self.precision]

    def start(self) -> None:
        self.timestamps.append(time.time())

    def end_step(self, tokens: int, duration: float = 0.0) -> None:
        """Record the end of a step. A library with no hook for `start` passes the step's `duration`."""
        import torch

        self.timestamps = self.timestamps or [time.time() - duration]
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.timestamps.append(time.time())
        self.tokens.append(tokens)

    def record_step(self, trainer, metrics: dict) -> None:
        """Record a step, as a callback of `rlmods.train`."""
        self.end_step(int(metrics.get("tokens_sampled") or metrics["tokens"]), duration=metrics["time/step"])
        self.floors.append(calculate_floor(self, trainer.policy.model, trainer.batch))
        if trainer.policy.model.device.type == "cuda":  # Saving a large model takes longer than all of its steps.
            trainer.config.save_every, trainer.config.save_minutes = 0, None
            trainer._save_model = lambda: None

    def write_result(self) -> None:
        import torch

        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        result = {
            "start_up": self.timestamps[0] - self.launch_time,
            "steps": [end - start for start, end in pairwise(self.timestamps)],
            "tokens": self.tokens,
            "floors": self.floors,
            "peak_gb": (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host_peak) / 1e9,
        }
        Path(sys.argv[2]).write_text(json.dumps(result), encoding="utf-8")
