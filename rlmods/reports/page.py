"""Renders the report of one or more runs as a self-contained HTML page."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from rlmods.reports.configs import compare_configs
from rlmods.reports.summary import RunSummary, summarize_run
from rlmods.utils.atomic_files import write_atomically
from rlmods.utils.errors import InputError, require_extra
from rlmods.utils.terminal import print_sanitized

_MAX_RUNS = 200


def write_report(runs: Sequence[str], output: str = "report.html", steps: str = ":", size: str = "0.5") -> Path:
    """Write the page, print its notes and findings, and return its path. The arguments are command-line strings.

    Args:
        runs: Run directories, or directories whose subdirectories are runs.
        output: The path of the page.
        steps: The steps whose rollouts are included: one step, or an inclusive range FIRST:LAST.
        size: The approximate limit on the rollout tokens of all runs, in millions.
    """
    with require_extra("report"):
        from plotly.offline import get_plotlyjs
    step_range = _parse_step_range(steps)
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", size):
        raise InputError(f"size must be a number of million tokens, not {size!r}.")
    output_path = Path(output).expanduser()
    if output_path.suffix.lower() != ".html":
        raise InputError(f"output must end in .html, not {output!r}.")

    run_dirs = list(dict.fromkeys(path.resolve() for run in runs for path in _find_run_dirs(Path(run).expanduser())))
    if not 0 < len(run_dirs) <= _MAX_RUNS:
        raise InputError(f"A report takes 1 to {_MAX_RUNS} runs, not {len(run_dirs)}. Usage: rlmods report RUN...")
    common_parent = Path(os.path.commonpath([run_dir.parent for run_dir in run_dirs]))
    token_budget = float(size) * 1e6 / len(run_dirs)
    summaries = [
        summarize_run(run_dir, str(run_dir.relative_to(common_parent)), step_range, token_budget)
        for run_dir in run_dirs
    ]
    for summary in summaries:
        for text in [*summary["notes"], *(finding["text"] for finding in summary["findings"])]:
            print_sanitized(f"{summary['name']}: {text}", to_stderr=True)

    page = _render_page(summaries, get_plotlyjs())
    try:
        write_atomically(output_path, page)
    except OSError as error:
        raise InputError(f"Cannot write {output_path}: {error}") from error
    return output_path


def _parse_step_range(steps: str) -> range:
    match = re.fullmatch(r"(\d*)(:?)(\d*)", steps)
    if not match:
        raise InputError(f"steps must be a step or FIRST:LAST, not {steps!r}.")
    first, colon, last = match.groups()
    if not colon:
        last = first
    return range(int(first or 0), int(last) + 1 if last else sys.maxsize)


def _find_run_dirs(directory: Path) -> list[Path]:
    """Return `directory` if it is a run, or else its subdirectories that are runs."""
    if not directory.is_dir():
        raise InputError(f"The directory {directory} does not exist.")
    if _has_complete_record(directory):
        return [directory]
    if run_dirs := [child for child in sorted(directory.iterdir()) if child.is_dir() and _has_complete_record(child)]:
        return run_dirs
    raise InputError(
        f"{directory} has no record in metrics.jsonl. It is not a run, or has not finished its first step."
    )


def _has_complete_record(directory: Path) -> bool:
    path = directory / "metrics.jsonl"
    return path.is_file() and b"\n" in path.read_bytes()


def _render_page(summaries: Sequence[RunSummary], plotly_source: str) -> str:
    environment = Environment(loader=PackageLoader("rlmods.reports", "assets"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template = environment.get_template("page.html")
    tasks = sorted({task for summary in summaries for task in summary["tasks"]})
    options = compare_configs([summary["config"] for summary in summaries])
    return template.render(runs=summaries, tasks=tasks, options=options, plotly=plotly_source)
