"""Times a whole training step of rlmods and of its peers, and prints the tables of docs/speed.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median

import torch
from gpu_workloads import build_gpu_workloads
from job import DTYPES, Job
from torch.nn.functional import linear
from workloads import (
    ABLATIONS,
    HYBRID_MODEL,
    OTHER_SHAPES,
    SHAPES,
    WORKLOADS,
    Workload,
    build_rows,
    save_hybrid_model,
    save_random_model,
)

from rlmods.kernels.matmul import matmul
from rlmods.models.device_defaults import get_default_device

PEERS = ["trl", "trl_vllm", "torchrl", "vllm", "plain", "rlmods"]
IS_GPU = torch.cuda.is_available()
BENCHMARKS_DIR = Path(__file__).resolve().parent


def run_library(script: Path, job: Job, directory: Path) -> dict:
    request, result = directory / "job.json", directory / "result.json"
    request.write_text(json.dumps(asdict(replace(job, launch_time=time.time()))), encoding="utf-8")
    vllm_python = BENCHMARKS_DIR.parent / (".venv-vllm-gpu" if IS_GPU else ".venv-vllm") / "bin/python"
    python = vllm_python if script.stem.endswith("vllm") else sys.executable
    paths = os.pathsep.join([str(BENCHMARKS_DIR), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment["RLMODS_MATMUL"] = job.settings.get("kernel", "auto")
    subprocess.run([python, script, request, result], env=environment, stdout=sys.stderr, check=True)
    measured = json.loads(result.read_text(encoding="utf-8"))
    if IS_GPU and job.steps > 1:  # Compilation and graph capture happen in the first step.
        measured["start_up"] += max(measured["steps"][0] - median(measured["steps"][1:]), 0)
    warmup_steps = int(job.steps > 1)
    return {name: value[warmup_steps:] if isinstance(value, list) else value for name, value in measured.items()}


def measure_peak_flops(precision: str) -> float:
    """Return the FLOP/s of the fastest matrix multiplication kernel on this machine."""
    options = {"dtype": getattr(torch, DTYPES[precision]), "device": get_default_device()}
    size = 8192 if options["device"].type == "cuda" else 2048
    x, weight = torch.randn(2, size, size, **options)
    timers = (partial(lambda kernel: float(kernel(x, weight)[0, 0]), kernel) for kernel in (linear, matmul))
    return 2 * size**3 / min(min(timeit.repeat(timer, number=1, repeat=8)) for timer in timers)


def measure_bandwidth() -> float:
    """Return the bytes per second that a large copy on the device reads and writes."""
    source = torch.ones(2**30 if IS_GPU else 2**25, device=get_default_device())
    return 2 * source.nbytes / min(timeit.repeat(lambda: float(source.clone()[0]), number=1, repeat=4))


def format_table_row(
    title: str, library: str, results: dict[str, dict], is_offline: bool, rate: float, bandwidth: float
) -> str:
    """Return a Markdown row. Offline, libraries sample different rows, so times are scaled to equal token counts."""
    rlmods_token_count = median(results["rlmods"]["tokens"])

    def compute_step_seconds(result: dict) -> float:
        steps = zip(result["steps"], result["tokens"], strict=True)
        return median(seconds * rlmods_token_count / tokens if is_offline else seconds for seconds, tokens in steps)

    result = results[library]
    seconds = compute_step_seconds(result)
    rlmods_seconds = compute_step_seconds(results["rlmods"])
    floors = [operations / rate + byte_count / bandwidth for operations, byte_count in result["floors"]]
    floor = f"{seconds / median(floors):.2f}x" if library == "rlmods" and floors else ""
    ratio = "" if library == "rlmods" else f"{seconds / rlmods_seconds:.1f}x"
    return (
        f"| {title} | {library} | {seconds:.2f} | {ratio} | {floor} "
        f"| {median(result['tokens']):,.0f} | {result['peak_gb']:.1f} | {result['start_up']:.0f} |"
    )


def build_job(
    workload: Workload, model: str, gsm8k: str | None, precision: str, steps: int, temporary_dir: Path
) -> Job:
    rows = build_rows(workload, gsm8k, steps)
    if workload.file_rows:
        with (temporary_dir / "rows.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(islice(cycle([json.dumps(row) + "\n" for row in rows]), workload.file_rows))
        rows = file.name
    sizes = workload.rows_per_step, workload.max_new_tokens, precision, steps, workload.tool_turns
    model = (
        save_hybrid_model(temporary_dir / HYBRID_MODEL) if workload.model == HYBRID_MODEL else workload.model or model
    )
    return Job(model, workload.recipe, rows, *sizes, **workload.options)


def main() -> None:
    gpu_names = list(build_gpu_workloads("1.5B"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    default_model = "1.5B" if IS_GPU else "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--model", default=default_model, help=f"a hub name, or one of the shapes {list(SHAPES)}")
    parser.add_argument("--gsm8k", default="openai/gsm8k:main", help="a file or a hub name; unused with a shape")
    cpu_names = [*WORKLOADS, *OTHER_SHAPES]
    parser.add_argument(
        "--workloads", nargs="+", default=gpu_names if IS_GPU else cpu_names, choices=cpu_names + gpu_names
    )
    parser.add_argument("--precisions", nargs="+", default=["bf16" if IS_GPU else "fp32"], choices=DTYPES)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 101), metavar="STEPS")
    parser.add_argument("--ablate", action="store_true", help="GRPO without our kernel, and without shared prefixes")
    options = parser.parse_args()
    is_shape = options.model in SHAPES
    workloads = WORKLOADS | OTHER_SHAPES | (build_gpu_workloads(options.model) if is_shape else {})
    if missing := [name for name in options.workloads if name not in workloads]:
        parser.error(f"{missing[0]} needs --model to be one of the shapes {list(SHAPES)}")
    bandwidth = measure_bandwidth()

    print("| Workload | Library | Step, s | Against rlmods | Over the floor | Tokens | Peak GB | Start-up, s |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary_dir:
        model = save_random_model(options.model, Path(temporary_dir, "model")) if is_shape else options.model
        for name, precision in product(options.workloads, options.precisions):
            workload = workloads[name]
            gsm8k = None if is_shape else options.gsm8k
            rate = measure_peak_flops(precision)
            job = build_job(workload, model, gsm8k, precision, options.steps, Path(temporary_dir))
            directory = BENCHMARKS_DIR / (workload.recipe if workload.max_new_tokens else "offline")
            peers = {
                library: settings
                for library, settings in workload.peers.items()
                if library.partition(",")[0] in options.peers
            }
            results = {}
            for library, settings in ({"rlmods": {}} | (ABLATIONS if options.ablate else {}) | peers).items():
                script = directory / f"run_{library.partition(',')[0]}.py"
                torch.cuda.empty_cache()
                try:
                    results[library] = run_library(script, replace(job, settings=settings), Path(temporary_dir))
                except subprocess.CalledProcessError:
                    if library == "rlmods":
                        raise
                    print(f"| {name}, {precision} | {library} | Failed: see the log above | | | | | |", flush=True)
                    continue
                if library == "rlmods":  # Transient load on a shared machine must not raise the floor.
                    rate = max(rate, measure_peak_flops(precision))
                print(
                    format_table_row(f"{name}, {precision}", library, results, not job.max_new_tokens, rate, bandwidth),
                    flush=True,
                )


if __name__ == "__main__":
    main()
