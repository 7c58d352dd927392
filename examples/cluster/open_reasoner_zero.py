"""Open-Reasoner-Zero's recipe: PPO on a base model, with a separate critic, gamma = lambda = 1 and no KL term.

vLLM and the learner are colocated on 32 GPUs. Unlike in the original, the critic has the same number of updates and
the same learning rate as the policy, and a truncated completion can still be graded as correct.
"""

import argparse

import rlmods

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="use a configuration that runs on a laptop")
parser.add_argument(
    "--data", required=True, help="a file or a Hugging Face dataset name, with a question and an answer in each row"
)
arguments = parser.parse_args()

FULL_OPTIONS = {
    "model": "Qwen/Qwen2.5-7B",
    "device": "cuda",
    "replicas": 32,
    "workers": 32,
    "gradient_checkpointing": True,
}
FULL_OPTIONS |= {"prompts_per_step": 128, "group_size": 64, "max_new_tokens": 8000, "steps": 700}
SMALL_OPTIONS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
SMALL_OPTIONS |= {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 64, "steps": 2}
options = SMALL_OPTIONS if arguments.small else FULL_OPTIONS

trainer = rlmods.train(
    dataset=arguments.data,
    recipe="ppo",
    columns={"prompt": "question"},
    system_prompt="Think inside <think></think>. Then give the result as <answer>\\boxed{...}</answer>.",
    stop=["</answer>"],
    reward_fn="math",
    critic=options["model"],
    kl_coef=0,
    passes=1,
    algorithm={"gamma": 1, "lam": 1},
    optimizer={"lr": 1e-6, "head_lr": 5e-6, "betas": [0.9, 0.95], "warmup_steps": 50},
    sampler="vllm",
    share_devices=True,
    **options,
)
