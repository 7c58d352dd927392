"""The threads that run synchronous tools."""

import asyncio
import threading
import time
from collections.abc import Callable

from rlmods.utils.concurrency import run_in_thread
from rlmods.utils.errors import InputError

MAX_ABANDONED_THREADS = 32
MAX_SATURATED_SECONDS = 300.0
_POLL_INTERVAL = 0.02


class ToolThreads:
    """Runs each call of one tool in a new thread, and bounds the threads that outlive their calls.

    A thread cannot be killed, so a call that times out or is cancelled abandons it. While `MAX_ABANDONED_THREADS` of
    those are running, a new call waits for one of them to return, within its timeout.
    """

    def __init__(self, tool_name: str) -> None:
        self._tool_name = tool_name
        self._abandoned: set[threading.Event] = set()
        """One event for each abandoned thread, which is set when its function returns."""
        self._last_abandoned_time = 0.0

    def __reduce__(self) -> tuple[type[ToolThreads], tuple[str]]:
        return ToolThreads, (self._tool_name,)

    async def run[T](self, function: Callable[[], T]) -> T:
        await self._wait_for_capacity()
        returned = threading.Event()

        def call() -> T:
            try:
                return function()
            finally:
                returned.set()

        try:
            return await run_in_thread(call)
        except asyncio.CancelledError:
            self._abandoned.add(returned)
            self._last_abandoned_time = time.monotonic()
            raise

    async def _wait_for_capacity(self) -> None:
        while self._count_abandoned() >= MAX_ABANDONED_THREADS:
            # Otherwise every later call would time out, and the policy would learn to avoid the tool.
            if time.monotonic() - self._last_abandoned_time > MAX_SATURATED_SECONDS:
                raise InputError(
                    f"The tool {self._tool_name!r} has {len(self._abandoned)} calls that are still running "
                    f"{MAX_SATURATED_SECONDS:g} s after they timed out, and their threads cannot be killed. "
                    "Add a timeout to the operation that blocks, or make the tool async so that it can be cancelled."
                )
            await asyncio.sleep(_POLL_INTERVAL)

    def _count_abandoned(self) -> int:
        self._abandoned -= {returned for returned in self._abandoned.copy() if returned.is_set()}
        return len(self._abandoned)
