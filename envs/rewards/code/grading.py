"""Runs a solution against a test suite in sandboxes, and counts the tests that pass."""

import marshal
import socket
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from rlmods.envs.rewards.code.analysis import PythonTest
from rlmods.envs.rewards.code.suite import PythonSuite, StdioSuite, Suite
from rlmods.envs.sandbox.interpreter import Sandbox, SandboxLimits
from rlmods.utils.concurrency import gather, run_in_thread

_MODULE_LOADER = """
import marshal, sys
sys.modules[{name!r}] = module = type(sys)({name!r})
exec(marshal.loads(bytes.fromhex({bytecode!r})), vars(module))
"""


async def compute_pass_fraction(source: str, suite: Suite, limits: SandboxLimits, stop_at_failure: bool) -> float:
    """Return the fraction of `suite` that `source` passes, or 0 at the first failure if `stop_at_failure`."""
    if isinstance(suite, StdioSuite):
        results = _run_stdio_cases(source, suite, limits)
    else:
        results = _run_python_tests(source, suite, limits)
    pass_count = 0
    async with aclosing(results):
        async for passed in results:
            if stop_at_failure and not passed:
                return 0.0
            pass_count += passed
    return pass_count / len(suite.tests)


async def _run_stdio_cases(source: str, suite: StdioSuite, limits: SandboxLimits) -> AsyncGenerator[bool]:
    limits = replace(
        limits,
        timeout=suite.time_limit or limits.timeout,
        max_output=max(limits.max_output, 2 * suite.max_output_bytes),
        max_processes=limits.max_processes + 1,  # The runner is a process too.
    )
    with closing(Sandbox(limits, _build_module_loader("program_runner"))) as sandbox:
        for case in suite.tests:
            result = await sandbox.run(f"module.run_program({source!r}, {case.input_text!r})", prints_exception=False)
            yield result.succeeded and await run_in_thread(partial(case.accepts_output, result.output))


async def _run_python_tests(source: str, suite: PythonSuite, limits: SandboxLimits) -> AsyncGenerator[bool]:
    """Yield each test's result. Yield no more once the solution fails to load."""
    limits = replace(limits, timeout=suite.time_limit or limits.timeout)
    with closing(_SandboxPair(limits)) as sandboxes:
        for test in suite.tests:
            if not sandboxes.is_running and not await sandboxes.start(source, suite):
                yield False
                return
            yield await sandboxes.run_test(test)


class _SandboxPair:
    """The solution's sandbox and the tests' sandbox. They share one socket, and no namespace or writable file."""

    def __init__(self, limits: SandboxLimits) -> None:
        self._limits = limits
        self._exit_stack = ExitStack()
        self.is_running = False

    async def start(self, source: str, suite: PythonSuite) -> bool:
        """Start both sandboxes, and return whether the solution and the suite's setup code ran without error."""
        solution_socket, test_socket = socket.socketpair()
        with solution_socket, test_socket:  # A process detects its peer's exit only once these copies are closed.
            solution_fd = solution_socket.fileno()
            test_fd = test_socket.fileno()
            self._solution_sandbox = self._create_sandbox(
                _build_module_loader("codec", "json_text", "connection", "solution_server")
                + f"server = module.SolutionServer({solution_fd})",
                solution_fd,
            )
            self._test_sandbox = self._create_sandbox(
                _build_module_loader(
                    "codec", "json_text", "connection", "proxy", "shared_state", "solution_client", "suite_runner"
                )
                + f"runner = module.SuiteRunner({test_fd}, {sorted(suite.solution_names)!r}, "
                f"{sorted(suite.class_names)!r}, {sorted(suite.record_classes)!r})",
                test_fd,
            )
            await gather([self._solution_sandbox.start(), self._test_sandbox.start()])
        self.is_running = True
        call = f"server.load_solution({source!r}, {suite.record_classes!r})"
        result = await self._solution_sandbox.run(call, prints_exception=False)
        if not result.succeeded:
            return False
        return not suite.setup_source or await self.run_test(PythonTest(suite.setup_source))

    async def run_test(self, test: PythonTest) -> bool:
        """Return whether `test` passes. If a limit stops either sandbox, close both."""
        call = f"runner.run_test({test.source!r}, {test.pytest_names!r}, {test.inspects_arguments})"
        results = await gather(
            [self._test_sandbox.run(call, prints_exception=False), self._solution_sandbox.run("server.serve_test()")]
        )
        if any(result.stop_reason for result in results):
            self.close()
        return all(result.succeeded for result in results)

    def close(self) -> None:
        self.is_running = False
        self._exit_stack.close()

    def _create_sandbox(self, startup_code: str, socket_fd: int) -> Sandbox:
        return self._exit_stack.enter_context(closing(Sandbox(self._limits, startup_code, pass_fds=[socket_fd])))


@cache
def _build_module_loader(*module_names: str) -> str:
    """Return code that loads these modules of this package from bytecode, and binds the last one to `module`."""
    paths = [Path(__file__).with_stem(name) for name in module_names]
    return "".join(
        _MODULE_LOADER.format(
            name=f"{__package__}.{path.stem}",
            bytecode=marshal.dumps(compile(path.read_bytes(), path.name, "exec")).hex(),
        )
        for path in paths
    )
