"""PPO through `train`, with the separate critic and the reward model that TRL needs, and one pass a step."""

import tempfile

from job import LEARNING_RATE, Job
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlmods
from rlmods.envs import ModelReward

job = Job.from_command_line()
scorer = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1)

with tempfile.TemporaryDirectory() as directory:
    rlmods.train(
        job.model,
        job.rows,
        recipe="ppo",
        critic=job.model,
        reward_fn=ModelReward(scorer, AutoTokenizer.from_pretrained(job.model)),
        callbacks=[job.record_step],
        prompts_per_step=job.rows_per_step,
        passes=1,
        max_new_tokens=job.max_new_tokens,
        optimizer={"lr": LEARNING_RATE},
        precision=job.precision,
        steps=job.steps,
        output_dir=directory,
    )
job.write_result()
