"""Times the command's start-up, saving and resuming, and the scaling with ten times the work."""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_seconds(function, *arguments, **options) -> float:
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def print_command_times() -> None:
    for argv in ["--help"], ["train", "--help"], ["train", "grpo", "stpes=1"]:
        command = [sys.executable, "-m", "rlmods", *argv]
        duration = median(measure_seconds(subprocess.run, command, capture_output=True, check=False) for _ in range(5))
        print(f"| `rlmods {' '.join(argv)}` | {duration:.2f} s | |")


def print_checkpoint_times(directory: Path) -> None:
    import torch

    from rlmods import Learner, Run, TransformersWrapper, make_batch
    from rlmods.objectives import SFTLoss

    learner = Learner(TransformersWrapper.from_pretrained(MODEL), SFTLoss(), partial(torch.optim.AdamW, fused=True))
    learner.step(make_batch([[1]], [[2]]))

    def save_with_torch() -> None:
        torch.save([learner.policy.state_dict(), learner.optimizer.state_dict()], directory / "plain.pt")
        with (directory / "plain.pt").open("rb") as file:
            os.fsync(file.fileno())

    def load_with_torch() -> None:
        for component, state in zip(
            [learner.policy, learner.optimizer], torch.load(directory / "plain.pt"), strict=True
        ):
            component.load_state_dict(state)

    with Run(directory / "run") as run:
        for title, function, baseline in (
            ("Saving", run.save, save_with_torch),
            ("Resuming", run.resume, load_with_torch),
        ):
            times = [(measure_seconds(function, learner=learner), measure_seconds(baseline)) for _ in range(3)]
            duration, baseline_duration = map(median, zip(*times, strict=True))
            print(f"| {title} 135M weights and AdamW | {duration:.2f} s | {baseline_duration:.2f} s with torch alone |")


def measure_tiny_run(directory: Path, rows: int = 1000, steps: int = 4, group_size: int = 8) -> tuple[float, float]:
    import rlmods.training.builder
    from rlmods.testing import tiny_model, tiny_tokenizer

    with (directory / "rows.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"prompt": f"Say {index}. " * 8, "answer": index}) + "\n" for index in range(rows))
    sizes = {"steps": steps, "group_size": group_size, "prompts_per_step": 4, "max_new_tokens": 16}
    components = {"tokenizer": tiny_tokenizer(), "reward_fn": lambda completions: list(map(len, completions))}
    duration = measure_seconds(
        rlmods.train,
        tiny_model(),
        file.name,
        output_dir=tempfile.mkdtemp(dir=directory),
        progress=False,
        **components,
        **sizes,
    )
    return duration, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def print_scaling(directory: Path) -> None:
    for name, size in {"rows": 100_000, "steps": 15, "group_size": 16}.items():
        with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
            small, large = (pool.apply(measure_tiny_run, [directory], {name: value}) for value in (size, 10 * size))
        duration = f"{small[0]:.1f} to {large[0]:.1f} s: {large[0] / small[0]:.1f}x"
        print(
            f"| Tiny run, `{name}` from {size:,} to {10 * size:,} | {duration} | {small[1]:.0f} to {large[1]:.0f} MB |"
        )


def measure_episode_seconds(turn_count: int, uses_tools: bool) -> float:
    """Return the controller's CPU time for 8 episodes under the model's chat template, with a free sampler."""
    from transformers import AutoTokenizer

    from rlmods.collectors import Collector
    from rlmods.core.sampler import Reply, Sampler
    from rlmods.envs import ChatEnv, Dialogue, Tools

    class ConstantSampler(Sampler):
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        end_tokens = frozenset([tokenizer.eos_token_id])
        text = '<tool_call>{"name": "search", "arguments": {"query": "a"}}</tool_call>'
        tokens = (*tokenizer.encode(text), tokenizer.eos_token_id)

        async def sample(self, prompt, sampling):
            return Reply(list(self.tokens), [0.0] * len(self.tokens), [0] * len(self.tokens), False)

    async def search(query: str) -> str:
        return "A result. " * 20

    def repeat_forever(episode):
        while True:
            yield "A result. " * 20

    env = ChatEnv(["Go"], [Tools([search]) if uses_tools else Dialogue(repeat_forever)], max_turns=turn_count)
    sampler = ConstantSampler()
    return min(timeit.repeat(lambda: list(Collector(env, sampler)), timer=time.process_time, number=1, repeat=5))


def print_turn_growth() -> None:
    for name, uses_tools in ("Tools", True), ("Dialogue", False):
        short, long = (measure_episode_seconds(turn_count, uses_tools) for turn_count in (16, 100))
        print(f"| 8 `{name}` episodes, from 16 to 100 turns | {short:.2f} to {long:.2f} s: {long / short:.1f}x | |")


if __name__ == "__main__":
    print("| Work | Time | Baseline, or peak memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_dir:
        print_command_times()
        print_scaling(Path(temporary_dir))
        print_turn_growth()
        print_checkpoint_times(Path(temporary_dir))
