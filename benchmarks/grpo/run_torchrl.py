"""TorchRL's TransformersWrapper and GRPOLoss at their fastest: padded token inputs, small micro-batches on a CPU."""

import torch
from job import GROUP_SIZE, LEARNING_RATE, PROMPTS_PER_STEP, Job, compute_hash_reward
from tensordict import TensorDict
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives.llm import GRPOLoss
from transformers import AutoModelForCausalLM, AutoTokenizer

MICRO_BATCH = 16 if torch.cuda.is_available() else 2
job = Job.from_command_line()
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
# TorchRL masks by the pad id, so that must differ from the end token.
tokenizer = AutoTokenizer.from_pretrained(job.model, pad_token="<|endoftext|>", padding_side="left")
sampling = {"max_new_tokens": job.max_new_tokens, "do_sample": True, "transformers_top_k": 0}
wrapper_options = {"tokenizer": tokenizer, "input_mode": "tokens", "pad_output": True}
sampler = TransformersWrapper(
    model.to(device),
    generate_kwargs={**sampling, "transformers_pad_token_id": tokenizer.pad_token_id},
    **wrapper_options,
)
loss = GRPOLoss(TransformersWrapper(model, generate=False, **wrapper_options), entropy_bonus=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
prompts = [row["prompt"] for row in job.rows]

job.start()
for step in range(job.steps):
    chats = [chat for chat in prompts[step * PROMPTS_PER_STEP :][:PROMPTS_PER_STEP] for _ in range(GROUP_SIZE)]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = ids["input_ids"].to(device)
    with torch.no_grad():
        batch = sampler(TensorDict({("tokens", "prompt"): ids}, batch_size=[len(ids)]))
    completions = batch["tokens", "response"]
    rewards = torch.tensor(
        [compute_hash_reward(text) for text in tokenizer.batch_decode(completions, skip_special_tokens=True)]
    )
    rewards = rewards.view(-1, GROUP_SIZE).to(device)
    advantage = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True).clamp(min=1e-6)
    batch["advantage"] = advantage.view(-1, 1, 1).expand(-1, batch["tokens", "full"].shape[1], 1)
    batch["log_probs", "full"] = torch.nn.functional.pad(batch["log_probs", "response"], (ids.shape[1], 0))
    for micro_batch in batch.split(MICRO_BATCH):
        (loss(micro_batch).loss_objective * MICRO_BATCH / len(batch)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    ends = completions == tokenizer.eos_token_id
    job.end_step(int((ends.cumsum(1) - ends.long() == 0).sum()))
job.write_result()
