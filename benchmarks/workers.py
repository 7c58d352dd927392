"""Compares a GRPO update in one process with the same update on Ray workers, and their times to load and to save."""

import argparse
import random
import time
from contextlib import ExitStack
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import torch

from rlmods import Learner, RayLearner, TransformersWrapper, make_batch
from rlmods.learners.usage import get_peak_bytes
from rlmods.objectives import GRPOLoss

ADAMW = partial(torch.optim.AdamW, lr=1e-6, fused=True)
GROUP_SIZE = 8


def build_batch(arguments, seed):
    """Return groups of random completions. All prompts start with the same three quarters, as few-shot prompts do."""
    draw_tokens = partial(random.Random(seed).choices, range(3, 250))
    shared_tokens = draw_tokens(k=3 * arguments.prompt_tokens // 4)
    prompts = [shared_tokens + draw_tokens(k=arguments.prompt_tokens // 4) for _ in range(arguments.prompts)]
    rows = [(prompt, draw_tokens(k=arguments.new_tokens)) for prompt in prompts for _ in range(GROUP_SIZE)]
    batch = make_batch(*zip(*rows, strict=True))
    advantages = torch.randn(len(rows), 1, generator=torch.Generator().manual_seed(seed))
    batch["advantage"] = advantages * batch["action_mask"]
    return batch


def get_usage(learner):
    return learner.policy.backend.trained_token_count, get_peak_bytes(learner.device)


def measure_placement(arguments, placement):
    """Return the figures of a placement: a number of workers, with the suffix "r" for `reshard_layers=True`."""
    worker_count = int(placement.removesuffix("r"))
    with ExitStack() as exit_stack:
        started = time.perf_counter()
        if worker_count:
            options = {"workers": worker_count, "reshard_layers": placement.endswith("r")}
            learner = exit_stack.enter_context(RayLearner(arguments.model, GRPOLoss(), ADAMW, **options))
        else:
            learner = Learner(TransformersWrapper.from_pretrained(arguments.model), GRPOLoss(), ADAMW)
        start_seconds = time.perf_counter() - started
        step_seconds = []
        for step in range(1 + arguments.steps):  # The first step is a warmup.
            batch = build_batch(arguments, step)
            batch["sample_log_probs"] = learner.log_probs(batch)
            started = time.perf_counter()
            metrics = learner.step(learner.score(batch, updates=1))
            step_seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
        learner.policy.save_pretrained(exit_stack.enter_context(TemporaryDirectory()))
        save_seconds = time.perf_counter() - started
        token_counts, peak_sizes = zip(*learner.run_on_workers(get_usage), strict=True)
    return {
        "step (s)": median(step_seconds[1:]),
        "tokens a step": sum(token_counts) / len(step_seconds),
        "last grad_norm": metrics["grad_norm"],
        "start (s)": start_seconds,
        "save (s)": save_seconds,
        "peak GB a process": max(peak_sizes) / 1e9,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--placements", nargs="+", default=["0", "1", "2", "2r"], help=measure_placement.__doc__)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=600)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    for placement in arguments.placements:
        figures = measure_placement(arguments, placement)
        print(f"workers={placement}:", ", ".join(f"{name} {value:.5g}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
