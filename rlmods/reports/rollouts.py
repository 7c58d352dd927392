"""Selects the groups of episodes that the page displays: all of a run's, or a sample from evenly spaced steps."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from rlmods.reports.curves import select_evenly
from rlmods.reports.evaluations import Comparison, Evaluation, compare_evaluations, index_by_prompt, select_prompts
from rlmods.reports.groups import GroupView, build_group_view
from rlmods.reports.rollout_files import Rows, count_lines, count_page_tokens, read_groups, skip_if_corrupt
from rlmods.reports.token_decoder import TokenDecoder
from rlmods.runs.run_directory import RolloutFile, list_rollout_files

_MAX_TRAINING_FILES = 60
_MAX_EVALUATION_FILES = 5
_FILE_BYTES_PER_TOKEN = 8


class RolloutSample:
    """Complete groups from the `steps` of the run in `run_dir`, up to about `token_budget` tokens.

    Evaluations get half of the budget, and either split gets what the other does not need. `notes` are warnings.
    """

    def __init__(self, run_dir: Path, steps: range, token_budget: float) -> None:
        tokenizer_path = run_dir / "tokenizer.json"
        self._decoder = TokenDecoder(tokenizer_path) if tokenizer_path.is_file() else None
        self._token_budget = token_budget
        files = [file for file in list_rollout_files(run_dir) if file.step in steps]
        self.groups: list[GroupView] = []
        self.comparison: Comparison | None = None
        self.notes: list[str] = []
        self.sampled_row_count = 0
        self.total_row_count = sum(count_lines(file.path) for file in files)

        training_files = [file for file in files if file.prefix != "eval"]
        training_budget = min(token_budget / 2, _estimate_token_count(training_files))
        self._sample_evaluations([file for file in files if file.prefix == "eval"], token_budget - training_budget)
        self._sample_training_steps(training_files)
        self.groups.sort(key=lambda group: (group["step"], group["prefix"] == "eval", group["id"]))
        if self.groups and self._decoder is None:
            self.notes.append("Tokens cannot be coloured: the run has no tokenizer.json. See Run.save_tokenizer.")

    def _sample_evaluations(self, files: list[RolloutFile], token_budget: float) -> None:
        """Add the same prompts from the first, the last and evenly spaced other evaluations."""
        evaluations: dict[RolloutFile, Evaluation] = {}
        for file in _subsample_files(files, _MAX_EVALUATION_FILES, token_budget):
            with skip_if_corrupt(file.path, self.notes):
                evaluations[file] = index_by_prompt(read_groups(file.path))
        prompt_keys = select_prompts(list(evaluations.values()), token_budget)
        for file, evaluation in evaluations.items():
            with skip_if_corrupt(file.path, self.notes):
                for key in filter(evaluation.__contains__, prompt_keys):
                    self._add_group(file, evaluation[key])
        if len(evaluations) > 1:
            first, *_, last = evaluations
            sets = compare_evaluations(evaluations[first], evaluations[last])
            self.comparison = Comparison(first_step=first.step, last_step=last.step, sets=sets)

    def _sample_training_steps(self, files: list[RolloutFile]) -> None:
        """Divide the remaining budget evenly between steps, and add random groups of each."""
        files = _subsample_files(files, _MAX_TRAINING_FILES, self._token_budget)
        for file_index, file in enumerate(files):
            later_file_count = len(files) - file_index - 1
            reserved_budget = self._token_budget * later_file_count / (later_file_count + 1)
            with skip_if_corrupt(file.path, self.notes):
                groups = read_groups(file.path)
                Random(file.step).shuffle(groups)
                for group_index, rows in enumerate(groups):
                    is_required = later_file_count == 0 and group_index == 0  # The last step is always displayed.
                    if self._token_budget <= reserved_budget and not is_required:
                        break
                    self._add_group(file, rows)

    def _add_group(self, file: RolloutFile, rows: Rows) -> None:
        self.groups.append(build_group_view(file, rows, self._decoder))
        self.sampled_row_count += len(rows)
        self._token_budget -= count_page_tokens(rows)


def _estimate_token_count(files: Sequence[RolloutFile]) -> float:
    return sum(file.path.stat().st_size for file in files) / _FILE_BYTES_PER_TOKEN


def _subsample_files(files: list[RolloutFile], max_count: int, token_budget: float) -> list[RolloutFile]:
    """Return `max_count` evenly spaced files, with the first and the last, unless all fit in `token_budget`."""
    return files if _estimate_token_count(files) <= token_budget else select_evenly(files, max_count)
