"""rlmods with its default settings: through `train`, the command or a custom training loop."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from job import LEARNING_RATE, Job, compute_hash_reward, get_reasoning_lengths

import rlmods
from rlmods.cli import main
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, InOrder, Reward
from rlmods.objectives import GroupAdvantage, GRPOLoss

job = Job.from_command_line()
env = ChatEnv(job.rows, order=InOrder(), max_turns=job.tool_turns or 1)
sizes = {"prompts_per_step": job.rows_per_step, "group_size": job.group_size, "steps": job.steps}
if job.has_reasoning_lengths:
    lengths = cycle(get_reasoning_lengths(job.rows_per_step * job.group_size))
    original_sample = rlmods.TransformersWrapper.sample

    def sample_with_next_length(self, prompt, sampling):
        return original_sample(self, prompt, replace(sampling, max_new_tokens=next(lengths)))

    rlmods.TransformersWrapper.sample = sample_with_next_length


def compute_rewards(histories):
    return [compute_hash_reward(chat.transcript) for chat in histories]


def run_train_function(directory):
    model = job.model
    options = {"max_new_tokens": job.max_new_tokens}
    if job.tool_turns:
        import tool_episodes

        model, tokenizer = tool_episodes.load_model(job.model, job.max_new_tokens)
        options = {"tokenizer": tokenizer, "tools": [tool_episodes.search]}
    options |= {"image_size": 512} if "VLM" in job.model else {}
    options |= {"recipe": "reinforce_pp"} if job.group_size == 1 else {"kl_coef": job.kl_coef}
    options |= {"optimizer": {"lr": LEARNING_RATE}, "lora": {"rank": job.lora_rank}, "precision": job.precision}
    rlmods.train(
        model, env=env, reward_fn=compute_rewards, callbacks=[job.record_step], output_dir=directory, **sizes, **options
    )


def run_command(directory):
    (plugin_path := Path(directory, "components.py")).write_text(
        "from __main__ import env, job, compute_rewards\nrecord_step = job.record_step"
    )
    options = sizes | {"model": job.model, "max_new_tokens": job.max_new_tokens, "precision": job.precision}
    options |= {
        "env": f"{plugin_path}:env",
        "reward": f"{plugin_path}:compute_rewards",
        "callbacks": f"{plugin_path}:record_step",
    }
    (config := Path(directory, "options.yaml")).write_text(json.dumps(options))
    main(["train", "grpo", str(config), f"output_dir={directory}/run"])


def run_custom_loop(directory):
    share_prefixes = job.settings.get("share_prefixes", True)
    policy = rlmods.TransformersWrapper.from_pretrained(
        job.model, precision=job.precision, share_prefixes=share_prefixes
    )
    collector = Collector(
        env.with_transforms([Reward(compute_rewards)]), policy, max_new_tokens=job.max_new_tokens, **sizes
    )
    learner = rlmods.Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=LEARNING_RATE, fused=True))
    job.start()
    for batch in collector:
        learner.step(GroupAdvantage()(learner.score(batch, updates=1)))
        collector.update_weights(learner)
        job.end_step(int(batch["action_mask"].sum()))


INTERFACES = {"train": run_train_function, "command": run_command, "loop": run_custom_loop}
with tempfile.TemporaryDirectory() as temporary_dir:
    INTERFACES[job.settings.get("interface", "train")](temporary_dir)
job.write_result()
