"""The tool that runs a model's Python code."""

import os
from contextlib import closing
from typing import Unpack

from tensordict import TensorDict

from rlmods.envs.sandbox.interpreter import Sandbox, SandboxLimits, SandboxOptions, check_sandbox
from rlmods.envs.tools.tool import FunctionTool, ToolError
from rlmods.utils.concurrency import PerLoopSemaphore
from rlmods.utils.errors import check_at_least


class PythonTool(FunctionTool):
    """Runs code in one sandbox per episode, without access to the network, user files or environment variables.

    Args:
        name: The name by which the model calls the tool.
        persistent: Keep variables and files between the calls of an episode.
        concurrency: Maximum number of calls that run at once. Defaults to the number of CPU cores.
        max_sandboxes: Maximum number of open sandboxes. Other episodes wait, which does not count towards `timeout`.
        **limits: `timeout` (10 seconds per call), `memory_mb` (1024 per process), `max_processes` (8), `max_output`
            (100,000 bytes per call) and `disk_mb` (64).

    Example:
        >>> from rlmods.collectors import Collector
        >>> from rlmods.envs import ChatEnv, PythonTool, Tools
        >>> from rlmods.testing import ScriptedSampler
        >>> call = '<tool_call>{"name": "python", "arguments": {"code": "print(6 * 7)"}}</tool_call>'
        >>> env = ChatEnv(["What is 6 * 7?"], [Tools([PythonTool(timeout=5)])])
        >>> (batch,) = Collector(env, ScriptedSampler([call, "It is 42."]), group_size=1)
        >>> batch["history"][0][-2]["content"]
        '42'
    """

    has_timeout = True

    def __init__(
        self,
        *,
        name: str = "python",
        persistent: bool = True,
        concurrency: int | None = None,
        max_sandboxes: int = 256,
        **limits: Unpack[SandboxOptions],
    ) -> None:
        check_at_least(1, concurrency=concurrency, max_sandboxes=max_sandboxes)
        self.limits = SandboxLimits(**limits)
        self.persistent = persistent
        self._call_semaphore = PerLoopSemaphore(concurrency or os.cpu_count() or 1)
        self._sandbox_semaphore = PerLoopSemaphore(max_sandboxes)
        check_sandbox(self.limits)
        super().__init__(self._run_code, name)

    # This docstring is the tool description in the model's prompt.
    async def _run_code(self, code: str, episode: TensorDict) -> str:
        """Run Python code, and return what it prints.

        Args:
            code: The code.
        """
        sandbox = await self._get_sandbox(episode)
        async with self._call_semaphore.acquire():
            result = await sandbox.run(code)
        if not self.persistent:
            sandbox.close()
        if result.stop_reason:
            raise ToolError(
                f"Stopped, since {result.stop_reason}. Variables and files are lost.\n{result.output}".strip()
            )
        if not result.succeeded:
            raise ToolError(result.output.rstrip())
        return result.output.rstrip()

    async def _get_sandbox(self, episode: TensorDict) -> Sandbox:
        """Return the episode's sandbox. The first call creates it, and the end of the episode closes it."""
        state = episode["state"]
        if self not in state:
            await episode["resources"].enter_async_context(self._sandbox_semaphore.acquire())
            state[self] = episode["resources"].enter_context(closing(Sandbox(self.limits)))
        return state[self]
