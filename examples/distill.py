"""On-policy distillation: distilgpt2 samples completions and minimizes its KL divergence to GPT-2."""

import rlmods

prompts = [f"The {subject} was" for subject in ("movie", "book", "hotel", "meal", "concert", "game", "story", "trip")]

trainer = rlmods.train(
    "distilbert/distilgpt2",
    prompts,
    recipe="distill",
    teacher="openai-community/gpt2",
    eval_dataset=["The play was", "The song was"],
    eval_samples=32,
    steps=10,
    prompts_per_step=8,
    max_new_tokens=12,
    algorithm={"exact": True},
    optimizer={"lr": 3e-5},
)
print(f"KL to the teacher: {trainer.metrics[0]['eval/kl']:.3f} before, {trainer.metrics[-1]['eval/kl']:.3f} after")
