"""The output of a run in a terminal, a log file or a notebook."""

import sys
from collections.abc import Sequence
from typing import Self

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from rlmods.runs import progress
from rlmods.runs.run_directory import MetricsRecord
from rlmods.runs.samples import EpisodeSample, shorten_text
from rlmods.runs.time_estimate import TimeEstimator, format_duration
from rlmods.utils.closeable import Closeable
from rlmods.utils.terminal import sanitize_text

_INDENT = "  "
_QUOTE_PREFIX = "  | "
"""Starts each line of a sample, so that no model output can be mistaken for a line of metrics."""
_PROMPT_LINE_COUNTS = (0, 3)
"""The lines shown from the start and from the end. A prompt often starts with a system message that never changes."""
_COMPLETION_LINE_COUNTS = (4, 4)


class RunConsole(Closeable):
    """Prints the metrics of each step. In a terminal it also shows a progress bar, and elsewhere only plain text.

    Args:
        records: The records of the steps that are already complete.
        eval_every: The number of steps between evaluations.
        enabled: If false, nothing is printed.
    """

    def __init__(self, records: Sequence[MetricsRecord], eval_every: int | None = None, enabled: bool = True) -> None:
        self._enabled = enabled
        self._estimator = TimeEstimator(eval_every, records)
        self._shown_step = records[-1]["step"] if records else 0
        self._has_shown_evaluation = False
        self._sample_count = 0
        # A notebook highlights standard error as a failure, and sets FORCE_COLOR although it cannot move a cursor.
        is_notebook = Console().is_jupyter
        is_terminal = enabled and not is_notebook and sys.stderr.isatty()
        self._console = Console(stderr=not is_notebook, force_terminal=is_terminal, force_jupyter=False)
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=1,
            redirect_stdout=False,
            disable=not self._console.is_interactive,
        )
        self._bar_task = self._bar.add_task("", total=None, completed=self._shown_step)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show_record(self, record: MetricsRecord, total_steps: int | None) -> None:
        """Print `record`. Of a step that has been shown before, only the evaluation is printed."""
        if not self._enabled:
            return
        step = record["step"]
        title = f"step {step}/{total_steps}" if total_steps else f"step {step}"
        evaluation_lines = progress.format_evaluation_lines(record, names_pass_reward=not self._has_shown_evaluation)
        self._has_shown_evaluation |= bool(evaluation_lines)
        if step > self._shown_step:
            self._estimator.add_step(record)
            lines = [*self._format_step(title, record, total_steps), *progress.format_task_lines(record)]
        else:
            self._estimator.add_evaluation(record)
            lines = [[title, *(evaluation_lines.pop(0) if evaluation_lines else [])]]
        self._shown_step = step
        first_line, *other_lines = [*lines, *evaluation_lines]
        rows = self._wrap_fields(first_line, "")
        self._print_lines(rows + [row for fields in other_lines for row in self._wrap_fields(fields, _INDENT)])
        self._bar.update(self._bar_task, completed=step, total=total_steps)

    def show_sample(self, samples: Sequence[EpisodeSample]) -> None:
        """Print one of `samples`. Successive calls select different positions, and so different tasks of a mix."""
        if not (self._enabled and samples):
            return
        sample = samples[self._sample_count * 7 % len(samples)]
        self._sample_count += 1
        reward = "missing" if sample.reward is None else progress.format_number(sample.reward)
        details = f"reward {reward}, {sample.length} tokens{', truncated' if sample.truncated else ''}"
        self._print_lines(
            [
                f"{_INDENT}sample prompt{f' ({sample.task})' if sample.task else ''}:",
                *self._quote_text(sample.prompt, *_PROMPT_LINE_COUNTS),
                f"{_INDENT}completion ({details}):",
                *self._quote_text(sample.completion, *_COMPLETION_LINE_COUNTS),
            ]
        )

    def show_note(self, message: str) -> None:
        """Print `message`, wrapped to the console's width."""
        if self._enabled:
            self._print_lines([_INDENT + line for line in self._wrap_text(f"Note: {message}", len(_INDENT))])

    def _format_step(self, title: str, record: MetricsRecord, total_steps: int | None) -> list[list[str]]:
        """Return the fields of the step's main line, and those of its second line if it samples episodes."""
        timing = progress.format_throughput_fields(record)
        if total_steps:
            timing.append(f"left {format_duration(self._estimator.estimate_seconds(record['step'], total_steps))}")
        update_fields = progress.format_update_fields(record)
        if "rows" in record:
            return [[title, *update_fields, *timing]]
        details = [*progress.format_reward_fields(record), *update_fields]
        if "time/step" in record:
            details.append(f"seconds {progress.format_number(record['time/step'])}")
        return [[title, *progress.format_episode_fields(record), *timing], details]

    def _wrap_fields(self, fields: Sequence[str], indent: str) -> list[str]:
        """Join `fields` into lines of the console's width. A line breaks only between fields."""
        lines: list[str] = []
        for field in fields:
            text = sanitize_text(field).replace("\n", r"\n")
            if lines and cell_len(f"{lines[-1]}  {text}") <= self._console.width:
                lines[-1] += f"  {text}"
            else:
                lines.append((indent + _INDENT if lines else indent) + text)
        return lines

    def _quote_text(self, text: str, head_count: int, tail_count: int) -> list[str]:
        """Return the first and the last lines of `text`, in which control characters are escaped."""
        max_line_count = head_count + 1 + tail_count
        lines = self._wrap_text(shorten_text(text, 2 * max_line_count * self._console.width), len(_QUOTE_PREFIX))
        if len(lines) > max_line_count:
            lines = [*lines[:head_count], "[...]", *lines[-tail_count:]]
        return [(_QUOTE_PREFIX + line).rstrip() for line in lines]

    def _wrap_text(self, text: str, indent_width: int) -> list[str]:
        # `splitlines` also splits at the Unicode separators, at which some viewers break a line.
        plain_text = Text("\n".join(sanitize_text(text).strip().splitlines()))
        width = max(self._console.width - indent_width, 20)
        return [line.plain.rstrip() for line in plain_text.wrap(self._console, width, tab_size=4)]

    def _print_lines(self, lines: Sequence[str]) -> None:
        self._console.print(Text("\n".join(lines)), soft_wrap=True)
