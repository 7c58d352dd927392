"""Kills runs of a tiny model at random moments, resumes them, and compares them with an uninterrupted run."""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import torch

import rlmods
from rlmods.runs.run_directory import read_metrics
from rlmods.testing import tiny_model, tiny_tokenizer

STEPS = 12
ROWS = [{"prompt": f"Say {index}.", "chosen": "abc" * (index % 3 + 1), "rejected": str(index)} for index in range(10)]


def compute_noisy_length(completions):
    return [len(text) + random.random() for text in completions]


ONLINE = {
    "reward_fn": compute_noisy_length,
    "prompts_per_step": 3,
    "group_size": 4,
    "max_new_tokens": 6,
    "kl_coef": 0.1,
}
RECIPES = {
    "online": {"recipe": "ppo", "minibatch_size": 4, "algorithm": {"kl_target": 0.1}, **ONLINE},
    "offline": {"recipe": "dpo", "batch_size": 3},
    "async": {"recipe": "grpo", "max_staleness": 2, **ONLINE},
}


def train(model: Path, directory: Path, recipe_name: str, started) -> None:
    torch.set_num_threads(1)
    started.set()
    options = {"optimizer": {"lr": 1e-3, "schedule": "cosine"}, "save_every": 1, "logger": "csv", "progress": False}
    rlmods.train(model, ROWS, steps=STEPS, output_dir=directory, resume=True, **options, **RECIPES[recipe_name])


def run_until_killed(model: Path, directory: Path, recipe_name: str, seconds: float | None) -> bool:
    """Return whether the run finished within `seconds`, after which it is killed."""
    process = CONTEXT.Process(target=train, args=(model, directory, recipe_name, started := CONTEXT.Event()))
    process.start()
    started.wait(300)
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), f"A run in {directory} failed."
    return process.exitcode == 0


def read_outputs(directory: Path, recipe_name: str) -> tuple:
    """Return what runs must agree on. An asynchronous run's batches depend on timing, so only its steps count."""
    records = [
        {name: value for name, value in record.items() if not name.startswith(("time/", "perf/"))}
        for record in read_metrics(directory)
    ]
    steps = [row.partition(",")[0] for row in (directory / "metrics.csv").read_text(encoding="utf-8").splitlines()]
    files = [
        (path.name, path.read_bytes())
        for path in sorted([*directory.glob("model/*.safetensors"), *directory.glob("rollouts/*l")])
    ]
    if recipe_name == "async":
        return steps, [record["step"] for record in records], [name for name, _ in files]
    return steps, records, files


def check_resume_after_kills(model: Path, temporary_dir: Path, recipe_name: str, kills: int, rng: random.Random) -> str:
    run_until_killed(model, temporary_dir / "warm", recipe_name, None)
    started = time.perf_counter()
    run_until_killed(model, temporary_dir / "uninterrupted", recipe_name, None)
    duration = time.perf_counter() - started
    killed = save_kill_count = runs = 0
    while killed < kills:
        directory = temporary_dir / f"run-{runs}"
        runs += 1
        while not run_until_killed(model, directory, recipe_name, rng.uniform(0, duration) if killed < kills else None):
            killed += 1
            save_kill_count += any(directory.glob("checkpoints/.step-*"))
        assert read_outputs(directory, recipe_name) == read_outputs(temporary_dir / "uninterrupted", recipe_name), (
            f"{recipe_name}: run {runs} ended differently."
        )
    return f"{recipe_name}: {killed} kills, {save_kill_count} of them in a save, over {runs} runs. All outputs match."


CONTEXT = multiprocessing.get_context("forkserver")
if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each recipe")
    count = parser.parse_args().kills
    CONTEXT.set_forkserver_preload(
        ["rlmods.training.builder", "rlmods.testing", "transformers.models.llama.modeling_llama"]
    )
    with tempfile.TemporaryDirectory() as root:
        tiny_model().save_pretrained(Path(root, "model"))
        tiny_tokenizer().save_pretrained(Path(root, "model"))
        for name in RECIPES:
            print(
                check_resume_after_kills(Path(root, "model"), Path(root, name), name, count, random.Random(0)),
                flush=True,
            )
