"""A reward for code that passes its tests."""

import os
from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import Unpack

from rlmods.envs.rewards.code.extraction import extract_program, extract_solution
from rlmods.envs.rewards.code.grading import compute_pass_fraction
from rlmods.envs.rewards.code.suite import SUITE_COLUMNS, StdioSuite, Suite, build_suite
from rlmods.envs.rewards.reward import Reward
from rlmods.envs.sandbox.interpreter import SandboxLimits, SandboxOptions, check_sandbox
from rlmods.utils.concurrency import PerLoopSemaphore, gather, run_in_thread
from rlmods.utils.errors import check_at_least

type Column = list[object] | None


class CodeReward(Reward):
    r"""Score 1 if the completion's code passes the row's tests, and 0 otherwise. Code that exceeds a limit fails.

    The solution and the tests run in separate sandboxes, and exchange only data. The column `tests` holds assertions
    or pytest tests, a list of those, or `{"inputs": [...], "outputs": [...]}` for a program's standard input and
    output. The columns of HumanEval, MBPP and APPS are read too.

    Args:
        partial: Return the fraction of the tests that pass.
        concurrency: The maximum number of completions that are graded at once. By default the number of CPU cores.
        weight: The factor of this reward in the total reward.
        name: The name of this reward in the batch and in the metrics.
        **limits: The fields of `SandboxLimits`: `timeout`, `memory_mb`, `max_processes`, `max_output` and `disk_mb`.

    Example:
        >>> from rlmods.envs import CodeReward
        >>> completions = ["def double(x):\n    return 2 * x", "def double(x):\n    return x"]
        >>> CodeReward().score(completions=completions, tests=["assert double(3) == 6"] * 2)
        [1.0, 0.0]
    """

    def __init__(
        self,
        *,
        partial: bool = False,
        concurrency: int | None = None,
        weight: float = 1.0,
        name: str = "code",
        **limits: Unpack[SandboxOptions],
    ) -> None:
        check_at_least(1, concurrency=concurrency)
        super().__init__(self._compute_rewards, weight=weight, name=name)
        self.partial = partial
        self.limits = SandboxLimits(**limits)
        self._semaphore = PerLoopSemaphore(concurrency or os.cpu_count() or 1)
        check_sandbox(self.limits)

    def check_row(self, info: Mapping[str, object]) -> None:
        if not any(info.get(name) is ... for name in SUITE_COLUMNS):  # An earlier transform will write that column.
            build_suite(info)

    async def _compute_rewards(
        self,
        final_responses: list[str],
        prompts: Column = None,
        tests: Column = None,
        test: Column = None,
        entry_point: Column = None,
        test_list: Column = None,
        test_imports: Column = None,
        test_setup_code: Column = None,
        input_output: Column = None,
        time_limit: Column = None,
    ) -> list[float]:
        columns = {
            "prompt": prompts,
            "tests": tests,
            "test": test,
            "entry_point": entry_point,
            "test_list": test_list,
            "test_imports": test_imports,
            "test_setup_code": test_setup_code,
            "input_output": input_output,
            "time_limit": time_limit,
        }
        rows = [
            {name: column[index] for name, column in columns.items() if column} for index in range(len(final_responses))
        ]
        suites = await run_in_thread(partial(_build_suites, rows))
        return await gather(map(self._score_response, final_responses, suites, strict=True))

    async def _score_response(self, response: str, suite: Suite) -> float:
        async with self._semaphore.acquire():
            source = await run_in_thread(partial(_extract_source, response, suite))
            return await compute_pass_fraction(source, suite, self.limits, stop_at_failure=not self.partial)


def _build_suites(rows: list[dict[str, object]]) -> list[Suite]:
    """Return each row's suite. Consecutive equal rows, such as those of a group, share one."""
    suites: list[Suite] = []
    for row, equal_rows in groupby(rows):
        suites += [build_suite(row, str(row.get("prompt", "")))] * len(list(equal_rows))
    return suites


def _extract_source(response: str, suite: Suite) -> str:
    if isinstance(suite, StdioSuite):
        return extract_program(response)
    return extract_solution(response, suite.solution_names, suite.starter_code)
