"""Times a one-step run with each feature, through Python and through the command, on a small and a large input."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from uuid import uuid4

import yaml
from inputs import SIZES, InputSize, build_feature_options, save_data, save_models

import rlmods

type Call = Callable[[], object]


def run_command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "rlmods", *arguments], check=True, stdout=sys.stderr)


def create_output_name() -> str:
    return f"output-{uuid4().hex}"


def train_in_python(options: dict) -> None:
    rlmods.train(**options, output_dir=create_output_name())


def train_with_command(options: dict) -> None:
    Path("options.yaml").write_text(yaml.safe_dump(options), encoding="utf-8")
    run_command("train", "options.yaml", f"output_dir={create_output_name()}")


def build_calls(size: InputSize) -> dict[str, tuple[Call | None, Call]]:
    """Return each feature's call through Python, or None if it has no Python interface, and through the command."""
    calls = {
        name: (partial(train_in_python, options), partial(train_with_command, options))
        for name, options in build_feature_options(size).items()
    }
    return calls | {
        "export": (
            lambda: rlmods.export_checkpoint("source", create_output_name()),
            lambda: run_command("export", "source", create_output_name()),
        ),
        "plan": (None, partial(run_command, "plan", "grpo", "model=qwen3")),
        "report": (None, partial(run_command, "report", "source")),
    }


def measure_cell(call: Call | None, directory: Path) -> str:
    if call is None:
        return ""
    with chdir(directory), redirect_stdout(sys.stderr):
        start_time = time.perf_counter()
        call()
        return f"{time.perf_counter() - start_time:.1f}"


def main() -> None:
    feature_names = list(build_calls(SIZES["small"]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", default=feature_names, choices=feature_names)
    parser.add_argument("--interfaces", nargs="+", default=["python", "command"], choices=["python", "command"])
    options = parser.parse_args()
    columns = [(interface, size_name) for interface in options.interfaces for size_name in SIZES]
    print("| Feature |", " | ".join(f"{interface}, {size_name}" for interface, size_name in columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    with tempfile.TemporaryDirectory() as temporary_dir:
        for size_name, size in SIZES.items():
            directory = Path(temporary_dir, size_name)
            save_models(size, directory)
            save_data(size, directory)
            with chdir(directory), redirect_stdout(sys.stderr):  # This run also imports the modules of training.
                rlmods.train(**build_feature_options(size)["grpo"], output_dir="source")
        for name in options.features:
            cells = [
                measure_cell(
                    build_calls(SIZES[size_name])[name][interface == "command"], Path(temporary_dir, size_name)
                )
                for interface, size_name in columns
            ]
            print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
