"""Times the report of a large run, made by repeating the steps of a real one, and takes the manual's screenshots."""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from rlmods.reports.page import write_report
from rlmods.runs.run_directory import list_rollout_files, read_metrics


def repeat_run(run_dir: Path, output_dir: Path, rollout_count: int) -> None:
    """Write a run that repeats the steps of `run_dir`, with their evaluations, up to `rollout_count` rollouts."""
    files = list_rollout_files(run_dir)
    records = {record["step"]: record for record in read_metrics(run_dir)}
    steps = sorted({file.step for file in files if file.prefix == "step"} & records.keys())
    if not steps:
        raise SystemExit(f"{run_dir} has no training rollouts.")
    (output_dir / "rollouts").mkdir(parents=True)
    for path in filter(Path.is_file, run_dir.iterdir()):
        shutil.copy(path, output_dir)
    with (output_dir / "metrics.jsonl").open("w", encoding="utf-8") as metrics_file:
        for step, source_step in enumerate(cycle(steps), start=1):
            metrics_file.write(json.dumps(records[source_step] | {"step": step}) + "\n")
            for file in (file for file in files if file.step == source_step):
                content = file.path.read_bytes()
                (output_dir / "rollouts" / f"{file.prefix}-{step:06d}.jsonl").write_bytes(content)
                rollout_count -= content.count(b"\n")
            if rollout_count <= 0:
                return


def open_report(page: Page, path: Path) -> None:
    page.goto(path.as_uri())
    page.wait_for_selector(".chart .trace", state="attached")  # The line of a constant metric has no height.


def time_report(page: Page, run_dir: Path, output_path: Path) -> None:
    start_time = time.perf_counter()
    write_report([str(run_dir)], str(output_path))
    written_time = time.perf_counter()
    open_report(page, output_path)
    open_seconds = time.perf_counter() - written_time
    megabytes = output_path.stat().st_size / 1e6
    print(f"Written in {written_time - start_time:.1f} s, {megabytes:.0f} MB, open in {open_seconds:.1f} s.")
    print(page.inner_text("#sample"))


def save_screenshots(page: Page, run_dirs: Sequence[str], output_path: Path, screenshot_dir: Path) -> None:
    open_report(page, write_report(run_dirs, str(output_path)))
    page.fill("#smoothing", "0.6")
    page.locator("#smoothing").blur()
    page.wait_for_function("() => [...document.querySelectorAll('.chart > div')].slice(0, 16).every(plot => plot.data)")
    page.screenshot(path=screenshot_dir / "report-curves.png")
    page.add_style_tag(content="header { position: static; } #rollouts { min-height: 0; }")
    if page.locator("#comparison").count():
        page.select_option("#comparison [name=order]", label="most improved first")
        page.locator("#comparison").screenshot(path=screenshot_dir / "report-comparison.png")
    page.select_option("[name=split]", label="training")
    page.check("[name=signal]")
    page.select_option("[name=colour]", label="log-prob")
    page.locator("#rollouts").screenshot(path=screenshot_dir / "report-rollouts.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="run directories, the first of which is repeated")
    parser.add_argument("--rollouts", type=int, default=100_000, help="the size of the timed run")
    parser.add_argument("--screenshots", type=Path, help="the directory for screenshots of the unmodified runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_dir, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        large_run_dir = Path(temporary_dir, "large")
        repeat_run(Path(options.runs[0]), large_run_dir, options.rollouts)
        time_report(page, large_run_dir, Path(temporary_dir, "large.html"))
        if options.screenshots:
            save_screenshots(page, options.runs, Path(temporary_dir, "report.html"), options.screenshots)


if __name__ == "__main__":
    main()
