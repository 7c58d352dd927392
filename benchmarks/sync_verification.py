"""Measures the share of a GRPO step that the verification of a weight sync takes.

The arguments are options of `rlmods train`, and must select a separate sampler:

    python benchmarks/sync_verification.py sampler=vllm lora.rank=16
"""

import sys
import tempfile
import time
from collections import defaultdict
from functools import wraps
from statistics import median

import yaml
from job import GROUP_SIZE, LEARNING_RATE, PROMPTS_PER_STEP, compute_hash_reward

import rlmods
from rlmods.weight_sync import verification
from rlmods.weight_sync.verification import SyncVerifier

DEFAULTS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "steps": 4,
    "prompts_per_step": PROMPTS_PER_STEP,
    "group_size": GROUP_SIZE,
    "max_new_tokens": 64,
    "optimizer.lr": LEARNING_RATE,
    "progress": False,
}
PROMPTS = [f"A farmer has {count} sheep and sells a third of them. Explain how many remain." for count in range(30, 90)]


def compute_rewards(completions: list[str]) -> list[float]:
    return list(map(compute_hash_reward, completions))


def main() -> None:
    durations = defaultdict(list)

    def time_calls(owner: object, name: str) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def call_timed(*arguments):
            start_time = time.perf_counter()
            result = function(*arguments)
            durations[name].append(time.perf_counter() - start_time)
            return result

        setattr(owner, name, call_timed)

    time_calls(verification, "compute_learner_checksums")
    for name in "__init__", "verify_sampler", "_check_checksums":
        time_calls(SyncVerifier, name)
    overrides = dict(argument.split("=", 1) for argument in sys.argv[1:])
    options = DEFAULTS | {name: yaml.safe_load(value) for name, value in overrides.items()}
    with tempfile.TemporaryDirectory() as output_directory:
        model = options.pop("model")
        metrics = rlmods.train(
            model, PROMPTS, reward_fn=compute_rewards, output_dir=output_directory, **options
        ).metrics
    if not durations:
        sys.exit("No sync was verified. Pass sampler=vllm, replicas=1 or workers=1.")

    # The first step warms up, and one sync precedes it.
    seconds = {name: median(values[2:]) for name, values in durations.items()}
    step_seconds = median(record["time/step"] for record in metrics[1:])
    rows = {
        "Step": step_seconds,
        "Sync, including verification": median(record["time/sync"] for record in metrics[1:]),
        "Verification": seconds["__init__"] + seconds["verify_sampler"],
        "Checksums on the learner": seconds["compute_learner_checksums"],
        "Checksums on the sampler": seconds["_check_checksums"],
    }
    print("| Phase | Median | Share of the step |\n|---|---|---|")
    for title, duration in rows.items():
        print(f"| {title} | {duration:.3f} s | {duration / step_seconds:.1%} |")


if __name__ == "__main__":
    main()
