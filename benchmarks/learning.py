"""Trains real models with each recipe, and prints the held-out figures of docs/results.md.

The SST-2 classifier gives every label, so all preferences and rewards here are model-labelled.
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path

import rlmods
from rlmods.envs import ModelReward

TOPICS = [
    *("movie", "book", "hotel", "meal", "concert", "game", "story", "trip", "play", "album", "show", "service"),
    *("ending", "plot", "room", "phone"),
]
PROMPT_TEMPLATES = ["The {} was", "I thought the {} was", "Overall, this {} is", "My friends found the {}"]
PROMPTS = [template.format(topic) for topic in TOPICS for template in PROMPT_TEMPLATES]
TRAINING, HELD_OUT = PROMPTS[:48], PROMPTS[48:]  # The last four topics never occur in training.
QUESTIONS = [f"Write a short review of a {topic}." for topic in TOPICS]
SAMPLING = {"max_new_tokens": 12}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="where the stages are saved; those already there are kept")
root = parser.parse_args().directory
sentiment = ModelReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", template="{prompt}{completion}")


def run_stage(name, recipe, model, rows, held_out, metric_names, **options):
    if not (root / name / "model").exists():
        run = rlmods.train(
            model, rows, recipe=recipe, eval_dataset=held_out, output_dir=root / name, save_every=0, **options
        )
        first, last = run.metrics[0], run.metrics[-1]
        for metric_name in metric_names:
            before, after = first[f"eval/{metric_name}"], last[f"eval/{metric_name}"]
            print(f"| {name} | {last['step']} | `{metric_name}` | {before:.2f} | {after:.2f} |", flush=True)
    return root / name / "model"


def sample_labelled_rows(model, prompts, samples):
    batch = rlmods.TransformersWrapper.from_pretrained(model).generate(
        prompts, samples=samples, seed=0, top_k=20, **SAMPLING
    )
    chats = batch["history"]
    rows = zip(chats, sentiment.score(histories=chats), strict=True)
    return [{"prompt": chat.prompt, "completion": chat.completion, "reward": reward} for chat, reward in rows]


def build_preference_pairs(rows):
    """Pair each prompt's best completions with its worst, where the rewards differ by more than 0.5."""
    pairs = []
    for prompt in dict.fromkeys(row["prompt"] for row in rows):
        ranked = sorted((row for row in rows if row["prompt"] == prompt), key=lambda row: row["reward"])
        for bad, good in zip(ranked, reversed(ranked), strict=True):
            if good["reward"] - bad["reward"] > 0.5:
                pairs.append({"prompt": prompt, "chosen": good["completion"], "rejected": bad["completion"]})
    return pairs


print("| Stage | Steps | Held-out measure | Before | After |\n" + "|---" * 5 + "|")
texts, held_out_texts = (
    sample_labelled_rows("distilbert/distilgpt2", TRAINING, 24),
    sample_labelled_rows("distilbert/distilgpt2", HELD_OUT, 8),
)
sft_rows = random.Random(0).sample([row for row in texts if row["completion"].strip()], 160)
tuned = run_stage(
    "sft",
    "sft",
    "distilbert/distilgpt2",
    sft_rows,
    [row for row in held_out_texts if row["completion"].strip()],
    ["loss"],
)

sampled_token_counts = {"eval_samples": 16, **SAMPLING}
online = {"steps": 12, "optimizer": {"lr": 5e-5}, **sampled_token_counts}
ppo = {"reward_fn": sentiment, "prompts_per_step": 48, "minibatch_size": 24, "passes": 1, "kl_coef": 0.02}
run_stage("ppo", "ppo", tuned, TRAINING, HELD_OUT, ["reward/mean"], **ppo, **online)
guided = {"eval_reward": sentiment, "epochs": 1, "algorithm": {"guidance": 10}, **sampled_token_counts}
run_stage("ilql", "ilql", tuned, sample_labelled_rows(tuned, TRAINING, 64), HELD_OUT, ["reward/mean"], **guided)
run_stage(
    "dpo",
    "dpo",
    tuned,
    build_preference_pairs(texts),
    build_preference_pairs(held_out_texts),
    ["accuracy"],
    optimizer={"lr": 3e-5},
)
scorer = run_stage(
    "reward_model",
    "reward_model",
    tuned,
    build_preference_pairs(texts),
    build_preference_pairs(held_out_texts),
    ["accuracy"],
    epochs=2,
)

command = [sys.executable, "-m", "rlmods", "serve-reward", str(scorer), "port=0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        url = server.stdout.readline().split()[-1]
        rewards = {"reward_fn": url, "eval_reward": [url, sentiment]}
        run_stage(
            "online_dpo",
            "online_dpo",
            tuned,
            TRAINING,
            HELD_OUT,
            ["rewards/remote", "rewards/model"],
            **rewards,
            **online,
        )
    finally:
        server.terminate()

completion_sentiment = ModelReward(sentiment.classifier, template="{completion}")
options = ppo | online | {"reward_fn": completion_sentiment, "eval_samples": 64, "optimizer": {"lr": 3e-4}}
run_stage("ppo_t5", "ppo", "google/flan-t5-small", QUESTIONS[:12], QUESTIONS[12:], ["reward/mean"], **options)
