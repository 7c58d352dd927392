"""Train a process reward model to detect steps that guess instead of calculating, and use it as a reward."""

import random

import rlmods
from rlmods.envs import ModelReward

rng = random.Random(0)


def make_solution():
    a, b, c = rng.sample(range(2, 30), 3)
    steps = [f"{a} + {b} = {a + b}", f"{a + b} + {c} = {a + b + c}"]
    labels = [rng.random() < 0.6 for _ in range(2)]
    steps = [step if label else f"I guess {rng.randrange(90)}" for step, label in zip(steps, labels, strict=True)]
    return {"prompt": f"What is {a} + {b} + {c}?", "completions": steps, "labels": labels}


rows = [make_solution() for _ in range(192)]
trainer = rlmods.train("distilbert/distilgpt2", rows[:160], recipe="prm", eval_dataset=rows[160:])

completions = ["3 + 4 = 7\n7 + 5 = 12", "3 + 4 = 7\nI guess 40"]
print(ModelReward(trainer.policy).score(prompts=["What is 3 + 4 + 5?"] * 2, completions=completions))
