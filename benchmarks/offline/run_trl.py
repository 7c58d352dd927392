"""TRL's offline trainers, with no gradient checkpointing and the job's settings."""

import math
import tempfile
from importlib import import_module

import torch
from datasets import Dataset
from job import LEARNING_RATE, Job
from peft import LoraConfig
from transformers import TrainerCallback

job = Job.from_command_line()
module_name, name = {
    "sft": ("trl", "SFT"),
    "dpo": ("trl", "DPO"),
    "kto": ("trl", "KTO"),
    "orpo": ("trl.experimental.orpo", "ORPO"),
    "simpo": ("trl.experimental.cpo", "CPO"),
    "reward_model": ("trl", "Reward"),
}[job.recipe]
module = import_module(module_name)
loss_settings = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0} if job.recipe == "simpo" else {}
rows = job.rows
if job.recipe == "reward_model":  # The transcripts that rlmods reads, which are shorter than the chat template's text.
    columns = ("chosen", "rejected")
    rows = [
        {column: f"{row['prompt'][0]['content']}\n\n{row[column][0]['content']}" for column in columns} for row in rows
    ]


class StepTimer(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        job.start()

    def on_step_end(self, *args, **kwargs):
        job.end_step(trainer._total_train_tokens - sum(job.tokens))


def count_tokens(trainer) -> None:
    """Count the tokens of both completions with their prompts, as the trainers outside `trl.experimental` do."""
    training_step = trainer.training_step
    trainer._total_train_tokens = 0

    def run_counted_step(model, inputs, *args):
        trainer._total_train_tokens += sum(
            int(inputs[f"{side}_attention_mask"].sum()) for side in ("chosen", "rejected")
        )
        return training_step(model, inputs, *args)

    trainer.training_step = run_counted_step


with tempfile.TemporaryDirectory() as directory:
    config = getattr(module, f"{name}Config")(
        output_dir=directory,
        model_init_kwargs={"dtype": job.dtype},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        learning_rate=LEARNING_RATE,
        max_steps=job.steps,
        save_strategy="no",
        report_to="none",
        **loss_settings,
        **job.settings,
    )
    data = Dataset.from_list(rows)
    lora = LoraConfig(r=job.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM") if job.lora_rank else None
    trainer_class = getattr(module, f"{name}Trainer")
    trainer = trainer_class(job.model, args=config, train_dataset=data, callbacks=[StepTimer()], peft_config=lora)
    # Packing changes the number of rows, so a step is a fixed fraction of the data.
    micro_batches = len(trainer.train_dataset) / config.per_device_train_batch_size
    config.gradient_accumulation_steps = math.ceil(micro_batches / job.steps)
    if module_name != "trl":
        count_tokens(trainer)
    trainer.train()
job.write_result()
