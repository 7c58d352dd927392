"""GRPO on GSM8K. On 8 GPUs, 4 vLLM replicas sample while 4 FSDP2 workers train. `--small` runs on a laptop."""

import argparse

import rlmods

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true")
parser.add_argument("--data", default="openai/gsm8k:main", help="a file or a Hugging Face dataset name")
parser.add_argument("--eval-data", help="such as openai/gsm8k:main@test")
arguments = parser.parse_args()

FULL_OPTIONS = {"model": "Qwen/Qwen2.5-7B-Instruct", "device": "cuda", "replicas": 4, "workers": 4, "max_staleness": 1}
FULL_OPTIONS |= {"prompts_per_step": 128, "group_size": 8, "max_new_tokens": 1024, "steps": 200}
SMALL_OPTIONS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SMALL_OPTIONS |= {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 64, "steps": 2}

trainer = rlmods.train(
    dataset=arguments.data,
    eval_dataset=arguments.eval_data,
    columns={"prompt": "question"},
    system_prompt="Reason step by step, and end with the answer in \\boxed{}.",
    reward_fn="math",
    sampler="vllm",
    optimizer={"lr": 1e-6},
    **SMALL_OPTIONS if arguments.small else FULL_OPTIONS,
)
