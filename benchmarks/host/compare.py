"""With no GPU: the host's time for a `gpu_short` step beside commit fac9754, and the KV cache's efficiency."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import Future
from pathlib import Path
from statistics import median

import numpy as np

from rlmods import Sampling
from rlmods.core.stopping import StopConditions
from rlmods.inference.engine_pool import GPU_SCHEDULING
from rlmods.inference.request import Request
from rlmods.inference.scheduler import Scheduler, SchedulerConfig

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benchmarks"))
from job import get_reasoning_lengths  # noqa: E402

BASELINE_COMMIT, ROUND_COUNT = "fac9754", 3


def time_steps(checkout: Path) -> dict[str, list[float]]:
    command = [sys.executable, Path(__file__).with_name("step.py")]
    environment = os.environ | {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": ""}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def compare_host_time() -> None:
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", BASELINE_COMMIT])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(directory)
        rounds = [[time_steps(checkout) for checkout in (Path(directory), ROOT)] for _ in range(ROUND_COUNT)]
    print(f"| Phase | {BASELINE_COMMIT}, s | Now, s | Ratio |\n|---|---|---|---|")
    for phase in rounds[0][0]:
        before, now = (median(seconds for pair in rounds for seconds in pair[index][phase]) for index in (0, 1))
        print(f"| {phase} | {before:.3f} | {now:.3f} | {now / before:.2f} |")


def measure_cache_efficiency(prompt_count: int = 16, group_size: int = 8, prompt_length: int = 150) -> None:
    """Drive the scheduler as the engine does, reading tokens one schedule late. Completions end with an end token."""
    scheduler, lengths = Scheduler(SchedulerConfig(max_slots=700_000, **GPU_SCHEDULING)), {}
    sampling = Sampling(max_new_tokens=8192)
    for index, length in enumerate(get_reasoning_lengths(prompt_count * group_size)):
        prompt = np.full(prompt_length, index // group_size)
        request = Request(prompt, sampling, StopConditions(sampling, [0], None), Future())
        lengths[request] = length
        scheduler.add(request)
    real_counts, used_counts, previous = [], [], []
    while scheduler.has_unfinished():
        schedule = scheduler.schedule()
        for running, step_count in previous:
            if not (request := running.request).future.done():
                tokens = [int(len(request.completion.tokens) + i + 1 != lengths[request]) for i in range(step_count)]
                request.append_tokens(tokens, [0.0] * step_count, 0)
        previous = list(zip(schedule.decodes, schedule.step_counts, strict=True))
        unfinished = scheduler.get_unfinished()
        prompt_tokens = len({request.prompt[0] for request in unfinished}) * prompt_length
        real_counts.append(prompt_tokens + sum(len(request.completion.tokens) for request in unfinished))
        used_counts.append(scheduler.allocator.used_count)
    peak = int(np.argmax(used_counts))
    print(
        f"\ngpu_reasoning: real tokens fill {sum(real_counts) / sum(used_counts):.1%} of the allocated slots on "
        f"average, and {real_counts[peak] / used_counts[peak]:.1%} of the {used_counts[peak]:,} at the peak."
    )


if __name__ == "__main__":
    compare_host_time()
    measure_cache_efficiency()
