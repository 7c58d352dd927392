"""Compares the asynchronous and synchronous collectors when a tool's latency is log-normal."""

import argparse
import asyncio
import math
import os
import time
from itertools import pairwise
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import tool_episodes
from job import GROUP_SIZE, LEARNING_RATE, PROMPTS_PER_STEP, compute_hash_reward

import rlmods

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a directory")
parser.add_argument("--layers", type=int, default=4, help="number of layers to keep; latency scales with it")
parser.add_argument("--steps", type=int, default=16, help="number of timed steps")
parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2, 4], help="0 is the synchronous collector")
options = parser.parse_args()


def time_training_steps(steps, staleness, median_wait):
    """Return the wall-clock and CPU time at each step's end. An episode has the same latency in every run."""

    async def search(query: str, episode) -> str:
        """Looks something up."""
        if episode["turns"] == 1:
            await asyncio.sleep(median_wait * math.exp(Random(int(episode["episode_id"])).gauss()))
        return "Not found."

    def end_step(trainer, metrics):
        timestamps.append((time.perf_counter(), time.process_time()))
        if metrics["step"] > steps:
            trainer.stop()

    (model, tokenizer), timestamps = (
        tool_episodes.load_model(options.model, word_count=6, num_hidden_layers=options.layers),
        [],
    )
    with TemporaryDirectory() as directory:
        rlmods.train(
            model,
            [f"Who won race number {index}?" for index in range(1000)],
            tokenizer=tokenizer,
            tools=[search],
            reward_fn=lambda histories: [compute_hash_reward(chat.transcript) for chat in histories],
            callbacks=[end_step],
            prompts_per_step=PROMPTS_PER_STEP,
            group_size=GROUP_SIZE,
            max_turns=2,
            max_staleness=staleness,
            optimizer={"lr": LEARNING_RATE},
            steps=1000,  # Keeps as many episodes in flight at the last timed step as at the first.
            save_every=0,
            progress=False,
            output_dir=directory,
        )
    return timestamps


compute_seconds = median(after[0] - before[0] for before, after in pairwise(time_training_steps(3, 0, 0)))
print(f"A step computes for {compute_seconds:.1f} s, so the median wait is {compute_seconds / 4:.2f} s.")
print("| max_staleness | Episodes per second | Against the first row | Cores busy |\n" + "|---" * 4 + "|")
rates = []
for staleness in options.staleness:
    # The first steps fill the pipeline, and are excluded.
    timestamps = time_training_steps(options.steps + staleness, staleness, compute_seconds / 4)[staleness:]
    seconds, cpu_seconds = (last - first for first, last in zip(timestamps[0], timestamps[-1], strict=True))
    rates.append(options.steps * PROMPTS_PER_STEP * GROUP_SIZE / seconds)
    utilization = cpu_seconds / seconds / os.cpu_count()
    print(f"| {staleness} | {rates[-1]:.2f} | {rates[-1] / rates[0]:.1f}x | {utilization:.0%} |", flush=True)
