"""Runs in the tests' sandbox: executes tests in a namespace whose undefined names resolve to the solution's."""

import builtins
import os
import sys
from types import ModuleType

from rlmods.envs.rewards.code.solution_client import SolutionClient

TYPE_CHECKING = False
if TYPE_CHECKING:
    import pytest


class _Builtins(dict[str, object]):
    """Python's builtins, with the solution's globals as the fallback."""

    def __init__(self, client: SolutionClient, excluded_names: list[str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in excluded_names})
        self._client = client

    def __missing__(self, name: str) -> object:
        if name.startswith("__"):
            raise KeyError(name)
        return self._client.get_global(name)


class _SolutionModule(ModuleType):
    """The target of `import solution`."""

    def __init__(self, client: SolutionClient) -> None:
        super().__init__("solution")
        self.__client = client

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.__client.get_global(name)


class _PassCounter:
    """A pytest plugin that counts passed tests, since pytest's exit code is also 0 if every test is skipped."""

    pass_count = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.pass_count += report.when == "call" and report.passed


class SuiteRunner:
    """Runs the tests of one suite. `solution_names` resolve to the solution's globals even if they are builtins."""

    def __init__(
        self, socket_fd: int, solution_names: list[str], class_names: list[str], record_class_names: list[str]
    ) -> None:
        self._client = SolutionClient(socket_fd, class_names, record_class_names)
        self._module = sys.modules["__main__"] = ModuleType("__main__")
        vars(self._module)["__builtins__"] = _Builtins(self._client, solution_names)
        sys.modules["solution"] = _SolutionModule(self._client)
        self._pytest_run_count = 0

    def run_test(self, source: str, pytest_names: list[str], inspects_arguments: bool) -> None:
        """Execute `source`, then run pytest on the definitions `pytest_names`, if any. Raise on failure."""
        self._client.inspects_arguments = inspects_arguments
        try:
            if "seed" in source:
                self._track_seeds(uses_numpy="numpy" in source or "numpy" in sys.modules)
            exec(compile(source, "<tests>", "exec"), vars(self._module))
            if pytest_names:
                self._run_pytest(pytest_names)
        finally:
            self._client.send_message("result", None)

    def _track_seeds(self, uses_numpy: bool) -> None:
        import random

        self._client.shared_state.track_seeds(random, random.getstate)
        if uses_numpy:
            import numpy as np

            self._client.shared_state.track_seeds(np.random, np.random.get_state)

    def _run_pytest(self, names: list[str]) -> None:
        from pathlib import Path

        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        import pytest

        self._pytest_run_count += 1
        path = Path(f"test_{self._pytest_run_count}.py")
        counter = _PassCounter()
        path.write_text(f"from __main__ import {', '.join(names)}")
        options = ["--exitfirst", "--quiet", "--capture=no", "--assert=plain", "--tb=no", "-p", "no:cacheprovider"]
        exit_code = pytest.main([*options, str(path)], plugins=[counter])
        if exit_code or not counter.pass_count:
            raise AssertionError(f"pytest returned exit_code={exit_code} with pass_count={counter.pass_count}.")
