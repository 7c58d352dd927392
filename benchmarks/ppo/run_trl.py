"""The PPOTrainer of TRL 1.12.0, the last release that has one, with no gradient checkpointing."""

import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from job import LEARNING_RATE, Job
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

sys.path.insert(0, str(Path(sys.prefix, "trl-with-ppo")))  # `make benchmark` installs it there.
from trl.experimental.ppo import PPOConfig, PPOTrainer

job = Job.from_command_line()
# TRL masks by the pad id, so that must differ from the end token.
tokenizer = AutoTokenizer.from_pretrained(job.model, pad_token="<|endoftext|>", padding_side="left")
prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in job.rows]
critic, scorer = (
    AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1, dtype=job.dtype) for _ in range(2)
)
policy = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
sampled_token_counts = []


def generate(input_ids, original_generate=policy.generate, **options):
    output = original_generate(input_ids=input_ids, **options)
    sampled_token_counts.append(int((output.sequences[:, input_ids.shape[1] :] != tokenizer.pad_token_id).sum()))
    return output


class StepTimer(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        policy.generate = generate
        job.start()

    def on_step_end(self, *args, **kwargs):
        job.end_step(sum(sampled_token_counts) - sum(job.tokens))


with tempfile.TemporaryDirectory() as directory:
    config = PPOConfig(
        output_dir=directory,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        gradient_accumulation_steps=job.rows_per_step // job.settings["per_device_train_batch_size"],
        total_episodes=job.steps * job.rows_per_step,
        num_ppo_epochs=1,
        response_length=job.max_new_tokens,
        temperature=1.0,
        stop_token="eos",
        learning_rate=LEARNING_RATE,
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
        **job.settings,
    )
    data = Dataset.from_dict({"input_ids": prompts})
    PPOTrainer(
        config, tokenizer, policy, None, scorer, data, critic, eval_dataset=data, callbacks=[StepTimer()]
    ).train()
job.write_result()
