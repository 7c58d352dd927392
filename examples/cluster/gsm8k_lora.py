"""LoRA GRPO on GSM8K. vLLM and the learner are colocated on 2 GPUs, and only the adapter is synchronized."""

import argparse

import rlmods

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="use a configuration that runs on a laptop")
parser.add_argument("--data", default="openai/gsm8k:main", help="a file or a Hugging Face dataset name")
arguments = parser.parse_args()

FULL_OPTIONS = {"model": "Qwen/Qwen2.5-7B-Instruct", "device": "cuda", "replicas": 2, "workers": 2}
FULL_OPTIONS |= {"prompts_per_step": 32, "group_size": 8, "max_new_tokens": 1024, "steps": 200}
SMALL_OPTIONS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SMALL_OPTIONS |= {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 64, "steps": 2}

trainer = rlmods.train(
    dataset=arguments.data,
    columns={"prompt": "question"},
    reward_fn="math",
    sampler="vllm",
    share_devices=True,
    lora={"rank": 32},
    optimizer={"lr": 1e-5},
    **SMALL_OPTIONS if arguments.small else FULL_OPTIONS,
)
