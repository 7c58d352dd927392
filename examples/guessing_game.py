"""A multi-turn game with per-turn rewards: guess a number from hints."""

import re

import rlmods
from rlmods.envs import Dialogue


def parse_guess(response):
    """Return the last number in the response, or 0 if there is none."""
    numbers = re.findall(r"\d{1,3}", response)
    return int(numbers[-1]) if numbers else 0


def run_game(episode):
    secret = episode["info"]["secret"]
    low, high = 1, 9
    response = yield
    while (guess := parse_guess(response)) != secret:
        is_possible = low <= guess <= high
        episode["token_rewards"][-1] += 0.2 if is_possible else -0.2
        if is_possible:
            low, high = (guess + 1, high) if guess < secret else (low, guess - 1)
        response = yield f"No. Pick a number from {low} to {high}."
    episode["reward"] += 1


games = [{"prompt": "Pick a number from 1 to 9.", "secret": secret} for secret in range(1, 10)]
trainer = rlmods.train(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    games,
    transforms=[Dialogue(run_game)],
    eval_dataset=games,
    eval_samples=8,
    steps=15,
    prompts_per_step=4,
    max_turns=4,
    max_new_tokens=12,
    stop=[".", "\n"],
    optimizer={"lr": 2e-5},
)
print("Mean return, before and after:", [round(trainer.metrics[step]["eval/reward/mean"], 2) for step in (0, -1)])
