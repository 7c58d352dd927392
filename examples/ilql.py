"""ILQL on reviews, half of them negative. The model imitates all, and its Q heads guide sampling to positive ones."""

import rlmods

subjects = ["movie", "book", "hotel", "meal", "concert", "game", "story", "trip"]
word_rewards = {"wonderful": 1, "great": 1, "lovely": 1, "awful": 0, "dull": 0, "terrible": 0}
rows = [
    {"prompt": f"The {subject} was", "completion": f" {word}.", "reward": reward}
    for subject in subjects
    for word, reward in word_rewards.items()
]

trainer = rlmods.train("distilbert/distilgpt2", rows, recipe="ilql", steps=40, algorithm={"guidance": 4})

policy = rlmods.TransformersWrapper.from_pretrained(trainer.run.folder / "model")  # This also loads the ILQL heads.
print([chat.completion for chat in policy.generate("The play was", samples=8, max_new_tokens=4)["history"]])
