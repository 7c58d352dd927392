"""The workloads for a GPU, on random-weight models of Qwen2.5's shapes."""

from workloads import Workload

_TRL_MICRO_BATCH_TOKENS = {"0.5B": 24_000, "1.5B": 12_000, "7B": 6000}
"""About the most that fit on an 80 GB card without gradient checkpointing."""


def build_gpu_workloads(shape: str) -> dict[str, Workload]:
    """The 7B shape trains a LoRA adapter."""
    options = {"lora_rank": 16} if shape == "7B" else {}

    def get_trl_settings(row_tokens: int) -> dict:
        row_count = max(_TRL_MICRO_BATCH_TOKENS[shape] // row_tokens, 1)
        return {"per_device_train_batch_size": 2 ** (row_count.bit_length() - 1), "use_liger_kernel": True}

    def build_grpo(prompt_count: int, prompt_tokens: int, max_new_tokens: int, **job_options) -> Workload:
        settings = get_trl_settings(prompt_tokens * 5 // 4 + max_new_tokens)
        max_length = 2 * prompt_tokens + max_new_tokens
        vllm = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": max_length}
        vllm["per_device_train_batch_size"] = max(settings["per_device_train_batch_size"] // 2, 1)  # vLLM takes 30%.
        peers = {"trl, Liger": settings, "trl_vllm": settings | vllm}
        sizes = {"max_new_tokens": max_new_tokens, "token_counts": (prompt_tokens, 0)}
        return Workload("grpo", prompt_count, peers, options=options | job_options, **sizes)

    padded = get_trl_settings(1250) | {"max_length": None}
    sft_peers = {"trl, Liger": padded, "trl, Liger, packed": padded | {"packing": True, "max_length": 1280}}
    dpo_peers = {"trl, Liger": get_trl_settings(2500) | {"max_length": None}}
    return {
        "gpu_short": build_grpo(32, 150, 512),
        "gpu_long_prompt": build_grpo(32, 2048, 128),
        "gpu_reasoning": build_grpo(16, 150, 8192, has_reasoning_lengths=True),
        "gpu_sft": Workload("sft", 64, sft_peers, options=options, token_counts=(200, 800)),
        "gpu_dpo": Workload("dpo", 32, dpo_peers, options=options, token_counts=(500, 500)),
    }
