"""Train a Bradley-Terry reward model that prefers polite responses, and use it as a reward."""

import rlmods
from rlmods.envs import ModelReward

items = ["the salt", "a pen", "some water", "the keys", "a map", "the bill", "a towel", "your phone"]
pairs = [("Of course, here you are.", "Get it yourself."), ("Gladly.", "No way."), ("Sure, one moment.", "Go away.")]
rows = [
    {"prompt": f"May I have {item}?", "chosen": chosen, "rejected": rejected}
    for item in items
    for chosen, rejected in pairs
]

trainer = rlmods.train(
    "distilbert/distilgpt2", rows[:18], recipe="reward_model", eval_dataset=rows[18:], batch_size=6, epochs=3
)

reward = ModelReward(trainer.run.folder / "model")
print(reward.score(prompts=["May I have a cup?"] * 2, completions=["Of course.", "Go and get it."]))
