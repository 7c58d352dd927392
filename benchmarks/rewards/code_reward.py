"""The time of `CodeReward` beside a baseline checkout: `python benchmarks/rewards/code_reward.py BASELINE_DIR`."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from rlmods.envs import CodeReward

ROOT = Path(__file__).resolve().parents[2]
GROUP_SIZE, GROUP_COUNT = 8, 2

FUNCTION = "Double it.\n```python\ndef solve(x):\n    return 2 * x\n```"
COUNTER = "class Counter:\n    total = 0\n    def add(self, x):\n        self.total += x\n        return self.total"
ASSERTIONS = [f"assert solve({x}) == {2 * x}" for x in range(3)]
PYTEST_FUNCTION = "import pytest\ndef test_solve():\n    assert solve(0.1) == pytest.approx(0.2)"
WORKLOADS = {
    "3 assertions, correct": (FUNCTION, ASSERTIONS),
    "3 assertions, wrong": ("def solve(x): return 1", ASSERTIONS),
    "3 assertions, no code": ("I do not know.", ASSERTIONS),
    "100 calls": (FUNCTION, "for x in range(100):\n    assert solve(x) == 2 * x"),
    "A class": (COUNTER, "counter = Counter()\nassert counter.add(2) == 2\nassert counter.add(3) == 5"),
    "A test that imports pytest": (FUNCTION, PYTEST_FUNCTION),
    "1,000 calls": (FUNCTION, "for x in range(1000):\n    assert solve(x) == 2 * x"),
}


async def measure_workload(reward: CodeReward, completion: str, tests: str | list[str]) -> dict[str, float]:
    """Return the milliseconds for each completion, in total and of CPU time on the event loop's thread."""
    completions = [completion] * GROUP_SIZE
    columns = {"completions": completions, "final_responses": completions, "tests": [tests] * GROUP_SIZE}
    start_time, start_loop_time = time.perf_counter(), time.thread_time()
    call_function = reward.call if hasattr(reward, "call") else reward.call_function  # Version 0.1.0 has `call`.
    await asyncio.gather(*(call_function(columns, GROUP_SIZE) for _ in range(GROUP_COUNT)))
    scale = 1000 / (GROUP_SIZE * GROUP_COUNT)
    return {"total": (time.perf_counter() - start_time) * scale, "loop": (time.thread_time() - start_loop_time) * scale}


def serve_measurements() -> None:
    """Measure each workload that a line of the standard input names."""
    reward = CodeReward()
    for name in sys.stdin:
        print(json.dumps(asyncio.run(measure_workload(reward, *WORKLOADS[name.strip()]))), flush=True)


def start_worker(checkout: Path) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, __file__, str(checkout), "--worker"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def request_measurement(worker: subprocess.Popen[str], name: str) -> dict[str, float]:
    assert worker.stdin and worker.stdout
    print(name, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare_checkouts(baseline_dir: Path, round_count: int) -> None:
    print("| Workload | Baseline, ms | Now, ms | Ratio | Event loop: baseline, ms | Event loop: now, ms |")
    print("|---|---|---|---|---|---|")
    with start_worker(baseline_dir) as baseline_worker, start_worker(ROOT) as current_worker:
        workers = baseline_worker, current_worker
        for name in WORKLOADS:
            # The checkouts alternate, so that other load on the machine affects both.
            rounds = [[request_measurement(worker, name) for worker in workers] for _ in range(round_count)]
            baseline, current = (
                {key: median(result[key] for result in results) for key in ("total", "loop")}
                for results in zip(*rounds, strict=True)
            )
            print(
                f"| {name} | {baseline['total']:.0f} | {current['total']:.0f} "
                f"| {current['total'] / baseline['total']:.2f} | {baseline['loop']:.1f} | {current['loop']:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline_dir", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        serve_measurements()
    else:
        compare_checkouts(arguments.baseline_dir, arguments.rounds)
