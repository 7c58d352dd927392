"""TRL's GRPOTrainer with no gradient checkpointing and the job's settings."""

import tempfile

import tool_episodes
import torch
from datasets import Dataset
from job import LEARNING_RATE, Job, compute_hash_reward, get_reasoning_lengths
from peft import LoraConfig
from transformers import LogitsProcessorList, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

job = Job.from_command_line()
sampled_token_counts: list[int] = []
trainer_arguments = {"model": job.model}
settings = {"model_init_kwargs": {"dtype": job.dtype}, "max_completion_length": job.max_new_tokens}
if job.tool_turns:
    model, tokenizer = tool_episodes.load_model(job.model, job.max_new_tokens, job.dtype)
    trainer_arguments = {"model": model, "processing_class": tokenizer, "tools": [tool_episodes.search]}
    settings = {"max_completion_length": 2048, "max_tool_calling_iterations": job.tool_turns - 1}
if job.lora_rank:
    trainer_arguments["peft_config"] = LoraConfig(r=job.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")


def compute_rewards(completions, completion_ids, **_):
    sampled_token_counts.append(
        sum(tool_episodes.sampled_token_counts) - sum(sampled_token_counts)
        if job.tool_turns
        else sum(map(len, completion_ids))
    )
    return [compute_hash_reward(str(completion)) for completion in completions]


def end_at_reasoning_lengths(trainer):
    lengths = get_reasoning_lengths(job.rows_per_step * job.group_size)
    if trainer.use_vllm:
        llm = trainer.vllm_generation.llm
        generate = llm.generate

        def generate_with_vllm(prompts, sampling_params, **options):
            all_params = [sampling_params.clone() for _ in prompts]
            for params, length in zip(all_params, lengths, strict=True):
                params.max_tokens = length
            return generate(prompts, sampling_params=all_params, **options)

        llm.generate = generate_with_vllm
        return
    model, end_token = trainer.model, trainer.processing_class.eos_token_id
    generate = model.generate

    def generate_with_transformers(input_ids, **options):
        last_positions = input_ids.shape[1] + torch.tensor(lengths, device=input_ids.device) - 1

        def force_end(tokens, scores):
            scores[:, end_token] += 1e4 * (tokens.shape[1] >= last_positions)
            return scores

        return generate(input_ids=input_ids, logits_processor=LogitsProcessorList([force_end]), **options)

    model.generate = generate_with_transformers


class StepTimer(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        job.start()

    def on_step_end(self, *args, **kwargs):
        job.end_step(sampled_token_counts[-1])


with tempfile.TemporaryDirectory() as directory:
    config = GRPOConfig(
        output_dir=directory,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        gradient_accumulation_steps=job.rows_per_step * job.group_size // job.settings["per_device_train_batch_size"],
        num_generations=job.group_size,
        learning_rate=LEARNING_RATE,
        beta=job.kl_coef,
        max_steps=job.steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **settings | job.settings,
    )
    data = (
        Dataset.from_json(job.rows, cache_dir=directory) if isinstance(job.rows, str) else Dataset.from_list(job.rows)
    )
    trainer = GRPOTrainer(
        reward_funcs=compute_rewards, args=config, train_dataset=data, callbacks=[StepTimer()], **trainer_arguments
    )
    if job.has_reasoning_lengths:
        end_at_reasoning_lengths(trainer)
    trainer.train()
job.write_result()
