"""A timeout over any number of waits, which excludes the time that other work blocks the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_MIN_INTERVAL = 0.001
_INTERVAL_FRACTION = 1 / 8
"""The timer interval as a fraction of the time counted in a wait so far, so that a long wait needs few callbacks."""
_RESOLUTION = 1 / 20
"""The fraction of the timeout that limits a timer interval, and the time counted for one delay of the event loop."""
_RESUME_ITERATIONS = 4
"""The event loop iterations within which a task resumes once its result is ready."""


class CumulativeTimeout:
    """Limits the total duration of the `measure` blocks to `seconds`. With None there is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._elapsed = 0.0

    @property
    def expired(self) -> bool:
        return self._seconds is not None and self._elapsed >= self._seconds

    @asynccontextmanager
    async def measure(self) -> AsyncIterator[None]:
        """Count the block's duration. When the timeout expires, the block is cancelled and no error is raised."""
        if self._seconds is None:
            yield
            return

        def add_elapsed(seconds: float) -> None:
            self._elapsed += seconds
            if self.expired and timeout.when() is None:
                timeout.reschedule(0)

        try:
            async with asyncio.timeout(None) as timeout:
                timer = _WaitTimer(add_elapsed, self._seconds * _RESOLUTION)
                try:
                    yield
                finally:
                    self._elapsed += timer.stop()
        except TimeoutError:
            if not timeout.expired():
                raise


class _WaitTimer:
    """Reports the duration of one wait to `on_increment`, in increments, from a repeating timer.

    A timer callback is delayed when other work, such as sampling, blocks the event loop. The awaited result may have
    been ready throughout that delay, so it counts only if the wait outlasts it by `_RESUME_ITERATIONS` callbacks.
    """

    def __init__(self, on_increment: Callable[[float], None], max_increment: float) -> None:
        self._on_increment = on_increment
        self._max_increment = max_increment
        self._loop = asyncio.get_running_loop()
        self._delays: deque[float] = deque()
        self._counted_seconds = 0.0
        self._schedule_timer()

    def stop(self) -> float:
        """Cancel the timer, and return the seconds of its current interval that have passed."""
        self._handle.cancel()
        return min(self._loop.time() - self._start, self._interval)

    def _schedule_timer(self) -> None:
        self._start = self._loop.time()
        self._interval = min(max(self._counted_seconds * _INTERVAL_FRACTION, _MIN_INTERVAL), self._max_increment)
        self._handle = self._loop.call_later(self._interval, self._report_increment)

    def _report_increment(self) -> None:
        self._delays.append(min(self._loop.time() - self._start - self._interval, self._max_increment))
        increment = self._interval + (self._delays.popleft() if len(self._delays) > _RESUME_ITERATIONS else 0)
        self._counted_seconds += increment
        self._schedule_timer()
        self._on_increment(increment)
