"""Online DPO with a remote reward model. The script starts the reward server on a free local port."""

import subprocess
import sys

import rlmods

classifier = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
prompts = [f"The {subject} was" for subject in ("movie", "book", "hotel", "meal", "concert", "game", "story", "trip")]

command = [sys.executable, "-m", "rlmods", "serve-reward", classifier, "port=0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        trainer = rlmods.train(
            "distilbert/distilgpt2",
            prompts,
            recipe="online_dpo",
            reward_fn=server.stdout.readline().split()[-1],  # "Serving MODEL at URL"
            steps=10,
            max_new_tokens=12,
            optimizer={"lr": 3e-5},
        )
    finally:
        server.terminate()

print("The play was" + trainer.generate("The play was"))
