"""The maths reward's accuracy on public data, and its CPU time beside commit fac9754.

    python benchmarks/rewards/math_reward.py accuracy QWEN_MATH GRADE_SCHOOL_MATH
    python benchmarks/rewards/math_reward.py time QWEN_MATH GRADE_SCHOOL_MATH

The arguments are checkouts of github.com/QwenLM/Qwen2.5-Math and github.com/openai/grade-school-math.
"""

import argparse
import io
import json
import os
import random
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from rlmods import InputError
from rlmods.envs import MathReward

ROOT = Path(__file__).resolve().parents[2]
BASELINE_COMMIT, ROUND_COUNT, MISMATCHED_PAIR_COUNT, LARGE_FILE_ROW_COUNT = "fac9754", 3, 5000, 100_000
GSM8K_MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")

type Group = tuple[str, list[str]]
"""A reference answer and its completions."""


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open() as file:
        return [json.loads(line) for line in file]


def get_last_box(solution: str) -> str:
    """Return the content of the last box, independently of the reward's own extraction."""
    start, depth = solution.rindex("\\boxed{") + len("\\boxed{"), 1
    for index in range(start, len(solution)):
        depth += {"{": 1, "}": -1}.get(solution[index], 0)
        if depth == 0:
            return solution[start:index]
    raise ValueError(f"The last box is not closed in {solution!r}.")


def load_answers(qwen_directory: Path) -> dict[str, list[str]]:
    data_directory = qwen_directory / "evaluation/data"
    minerva_rows = read_rows(data_directory / "minerva_math/test.jsonl")
    return {
        "MATH": sorted({row["answer"] for row in read_rows(data_directory / "math/test.jsonl")}),
        "Minerva": sorted({get_last_box(row["solution"]) for row in minerva_rows}),
    }


def load_gsm8k(gsm8k_directory: Path) -> tuple[list[Group], list[bool]]:
    rows = read_rows(gsm8k_directory / "grade_school_math/data/example_model_solutions.jsonl")
    groups = [
        (row["ground_truth"].rpartition("A: ")[2], [row[model]["solution"] for model in GSM8K_MODELS]) for row in rows
    ]
    return groups, [row[model]["is_correct"] for row in rows for model in GSM8K_MODELS]


def put_in_box(answer: str) -> str:
    return f"Therefore the result is $\\boxed{{{answer}}}$."


def score_groups(reward: MathReward, groups: list[Group]) -> list[float]:
    return [
        score
        for answer, completions in groups
        for score in reward.score(completions=completions, answer=[answer] * len(completions))
    ]


def report_scores(reward: MathReward, title: str, pairs: list[tuple[str, str]], expected: int) -> None:
    scores = score_groups(reward, [(reference, [put_in_box(answer)]) for reference, answer in pairs])
    print(f"{title}: {scores.count(1)} of {len(pairs)} accepted")
    for pair in sorted({pair for pair, score in zip(pairs, scores, strict=True) if score != expected}):
        print(f"    {pair}")


def measure_accuracy(qwen_directory: Path, gsm8k_directory: Path) -> None:
    reward, generator = MathReward(), random.Random(0)
    for name, all_answers in load_answers(qwen_directory).items():
        answers = []
        for answer in all_answers:
            try:
                reward.check_row({"answer": answer})
                answers.append(answer)
            except InputError as error:
                print(f"{name}: {error}")
        report_scores(reward, f"{name}, each answer in a box", [(answer, answer) for answer in answers], 1)
        mismatched_pairs = [tuple(generator.sample(answers, 2)) for _ in range(MISMATCHED_PAIR_COUNT)]
        report_scores(reward, f"{name}, mismatched pairs", mismatched_pairs, 0)
        numbers = [match for answer in answers if (match := re.fullmatch(r"([\d.]+)e(-?\d+)", answer))]
        pairs = [(index[0], rf"{index[1]} \times 10^{{{index[2]}}}") for index in numbers]
        report_scores(reward, f"{name}, e-notation in LaTeX", pairs, 1)
    groups, labels = load_gsm8k(gsm8k_directory)
    agreement_count = sum(score == label for score, label in zip(score_groups(reward, groups), labels, strict=True))
    print(f"GSM8K: {agreement_count} of {len(labels)} solutions agree with their labels")


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its running and finished children."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:4]) for member in [process, *process.children()])


def time_workloads(qwen_directory: Path, gsm8k_directory: Path) -> None:
    """Print the CPU seconds of each workload as JSON, for the rlmods on the import path."""
    seconds: dict[str, float] = {}

    @contextmanager
    def measure(name: str) -> Iterator[None]:
        start_seconds = get_cpu_seconds()
        yield
        seconds[name] = get_cpu_seconds() - start_seconds

    samples = read_rows(qwen_directory / "evaluation/data/eval_rm_maj_example/math_cot_100.jsonl")
    answers = [row["answer"] for row in read_rows(qwen_directory / "evaluation/data/math/test.jsonl")]
    expressions = sorted({answer for answer in answers if re.search(r"\\(frac|sqrt|pi)", answer)})
    generator = random.Random(0)
    workloads = {
        "Startup": [("1/2", ["0.5"])],
        "GSM8K solutions": load_gsm8k(gsm8k_directory)[0],
        "MATH solutions": [(row["answer"], row["code"]) for row in samples],
        "Wrong LaTeX answers": [
            (answer, [*map(put_in_box, generator.sample(expressions, 4))]) for answer in expressions[::5]
        ],
    }
    reward = MathReward()
    for name, groups in workloads.items():
        with measure(name):
            score_groups(reward, groups)
    rows = [{"answer": f"{expressions[index % len(expressions)]} + {index}"} for index in range(LARGE_FILE_ROW_COUNT)]
    with measure(f"Check of {len(rows):,} distinct LaTeX references"):
        for row in rows:
            reward.check_row(row)
    print(json.dumps(seconds))


def compare_time(qwen_directory: Path, gsm8k_directory: Path) -> None:
    def run_checkout(checkout: Path) -> dict[str, float]:
        command = [sys.executable, __file__, "time-one", qwen_directory, gsm8k_directory]
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))

    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", BASELINE_COMMIT])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(directory)
        rounds = [[run_checkout(checkout) for checkout in (Path(directory), ROOT)] for _ in range(ROUND_COUNT)]
    print(f"| Workload | {BASELINE_COMMIT}, CPU s | Now, CPU s | Ratio |\n|---|---|---|---|")
    for name in rounds[0][0]:
        before, now = (median(pair[index][name] for pair in rounds) for index in (0, 1))
        print(f"| {name} | {before:.2f} | {now:.2f} | {now / before:.2f} |")


if __name__ == "__main__":
    commands = {"accuracy": measure_accuracy, "time": compare_time, "time-one": time_workloads}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("qwen_directory", type=Path)
    parser.add_argument("gsm8k_directory", type=Path)
    arguments = parser.parse_args()
    commands[arguments.command](arguments.qwen_directory, arguments.gsm8k_directory)
