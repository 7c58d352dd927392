"""SFT and then GRPO on images: SmolVLM learns arbitrary names for colors."""

import random

from PIL import Image, ImageDraw

import rlmods

TEAM_NAMES = {"red": "ruby", "green": "moss", "blue": "ocean"}
rng = random.Random(0)


def make_row():
    color = rng.choice(list(TEAM_NAMES))
    left, top = rng.randrange(64), rng.randrange(64)
    image = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).ellipse([left, top, left + 60, top + 60], color)
    return {"prompt": "Which team is this?", "image": image, "completion": f"Team {TEAM_NAMES[color]}."}


def score_name(completions, completion):
    """Return 1 for each sampled completion that equals the dataset's `completion` column."""
    return [text.strip() == expected for text, expected in zip(completions, completion, strict=True)]


rows = [make_row() for _ in range(24)]
eval_rows = [make_row() for _ in range(12)]
options = {
    "eval_dataset": eval_rows,
    "eval_samples": 4,
    "max_new_tokens": 8,
    "optimizer": {"lr": 3e-5},
    "save_every": 0,
}
sft = rlmods.train(
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    rows,
    recipe="sft",
    image_size=512,  # One tile per image instead of the default 17.
    steps=8,
    batch_size=6,
    eval_reward=score_name,
    **options,
)
trainer = rlmods.train(sft.policy, rows, reward_fn=score_name, steps=10, prompts_per_step=6, **options)
evaluations = [sft.metrics[0], trainer.metrics[0], trainer.metrics[-1]]
print("Accuracy initially, after SFT and after GRPO:", [round(metrics["eval/pass@1"], 2) for metrics in evaluations])
