"""The baseline where no peer runs: transformers' `generate` and forward pass in a minimal policy-gradient loop."""

import torch
import transformers
from job import LEARNING_RATE, Job, compute_hash_reward

from rlmods import Image

MICRO_BATCH = 4
job = Job.from_command_line()
config = transformers.AutoConfig.from_pretrained(job.model)
reads_images = hasattr(config, "vision_config")
has_encoder = config.is_encoder_decoder
task = "ImageTextToText" if reads_images else "Seq2SeqLM" if has_encoder else "CausalLM"
model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(job.model, dtype=job.dtype)
processor = transformers.AutoProcessor.from_pretrained(job.model, padding_side="left")
tokenizer = getattr(processor, "tokenizer", processor)
if reads_images:  # As in rlmods.
    model.model.vision_model.requires_grad_(False)
    processor.image_processor.size["longest_edge"] = 512
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def encode_rows(rows):
    if has_encoder:
        return processor([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    chats = [row["prompt"] for row in rows]
    if reads_images:
        contents = (
            [{"type": "image", "image": Image(row["image"]).open()}, {"type": "text", "text": row["prompt"]}]
            for row in rows
        )
        chats = [[{"role": "user", "content": content}] for content in contents]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(chats, padding=True, **options)


def compute_log_probs(inputs, completions):
    if has_encoder:
        logits = model(**inputs, labels=completions.contiguous()).logits
    else:
        suffixes = {"input_ids": completions, "attention_mask": torch.ones_like(completions)}
        inputs |= {name: torch.cat([inputs[name], suffix], 1) for name, suffix in suffixes.items()}
        logits = model(**inputs, logits_to_keep=completions.shape[1] + 1, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(2, completions[..., None])[..., 0]


job.start()
for step in range(job.steps):
    rows = job.rows[step * job.rows_per_step :][: job.rows_per_step]
    inputs = encode_rows([row for row in rows for _ in range(job.group_size)])
    output = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=job.max_new_tokens)
    completions = output[:, 1 if has_encoder else inputs["input_ids"].shape[1] :]
    ends = completions == tokenizer.eos_token_id
    mask = ends.cumsum(1) - ends.long() == 0
    rewards = torch.tensor([compute_hash_reward(text) for text in tokenizer.batch_decode(completions)])
    for indices in torch.arange(len(completions)).split(MICRO_BATCH):
        log_probs = compute_log_probs({name: value[indices] for name, value in inputs.items()}, completions[indices])
        (-(log_probs * mask[indices] * (rewards - rewards.mean())[indices, None]).sum() / mask.sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    job.end_step(int(mask.sum()))
job.write_result()
