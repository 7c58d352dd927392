"""The timeout of reward functions, for both executing and suspended calls."""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import coroutine
from typing import Any
from weakref import WeakKeyDictionary

from rlmods.envs.rewards.errors import RewardError
from rlmods.envs.transform import Transform
from rlmods.utils.concurrency import CANCEL_TIMEOUT_SECONDS, maybe_await
from rlmods.utils.system_exit import convert_system_exit
from rlmods.utils.watchdog import WatchedCall

DEFAULT_REWARD_TIMEOUT = 900.0
_TICK_SECONDS = 0.05

_reward_timeout: ContextVar[float | None] = ContextVar("reward_timeout", default=DEFAULT_REWARD_TIMEOUT)
_pending_calls: dict[tuple[asyncio.AbstractEventLoop, int], _PendingCalls] = {}
"""The async calls in flight, by event loop and `id` of the reward."""
_recent_timeouts: WeakKeyDictionary[asyncio.Task[object], tuple[float, str]] = WeakKeyDictionary()
"""The time and the message of the last timeout, for each other task that existed at that time."""


@contextmanager
def use_reward_timeout(seconds: float | None) -> Iterator[None]:
    """Set the timeout of the rewards that are called within the block, also through other transforms."""
    token = _reward_timeout.set(seconds)
    try:
        yield
    finally:
        _reward_timeout.reset(token)


async def call_with_timeout[T](reward: Transform, function: Callable[[], T | Awaitable[T]], group_count: int = 1) -> T:
    """Return the result of a synchronous or async `function`, which scores `group_count` groups for `reward`.

    Raises:
        RewardError: The call took longer than `group_count` times the timeout, or raised `SystemExit`.
    """
    task = asyncio.current_task()
    if task and task in _recent_timeouts:
        expiry_time, message = _recent_timeouts[task]
        # Fail immediately. Otherwise each group that is ready would block the loop for another full timeout.
        if time.monotonic() < expiry_time + CANCEL_TIMEOUT_SECONDS:
            raise RewardError(message)
    seconds = _reward_timeout.get()
    call = WatchedCall(group_count * (seconds or math.inf), partial(_build_timeout_error, reward, seconds))
    try:
        with call.watch(), convert_system_exit(repr(reward), error_type=RewardError):
            result = function()
            return await _wait_for_result(reward, result, call) if inspect.isawaitable(result) else result
    except RewardError as error:
        if call.expired:
            other_tasks = asyncio.all_tasks() - {task}
            _recent_timeouts.update(dict.fromkeys(other_tasks, (time.monotonic(), str(error))))
        raise


async def _wait_for_result[T](reward: Transform, awaitable: Awaitable[T], call: WatchedCall) -> T:
    """Await `awaitable` in a separate task, which can be abandoned if it ignores its cancellation."""
    key = asyncio.get_running_loop(), id(reward)
    if key not in _pending_calls:
        _pending_calls[key] = _PendingCalls()
    pending = _pending_calls[key]

    async def await_tracked() -> T:
        with convert_system_exit(repr(reward), error_type=RewardError):
            return await pending.track(awaitable)

    pending.calls.add(call)
    task = None
    try:
        task = asyncio.create_task(await_tracked(), eager_start=True)
        if not task.done():
            futures: list[asyncio.Future[Any]] = [task, pending.expiry]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        call.expired = True
        raise TimeoutError  # `call.watch()` converts it to the RewardError.
    finally:
        pending.calls.remove(call)
        if not pending.calls:
            _pending_calls.pop(key).timer.cancel()
        if task and not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=CANCEL_TIMEOUT_SECONDS / 2)


def _build_timeout_error(reward: Transform, seconds: float | None) -> RewardError:
    return RewardError(
        f"{reward!r} timed out: it did not score a group within reward_timeout={seconds:g} seconds. "
        "If it needs longer, raise reward_timeout or set it to null."
    )


class _PendingCalls:
    """Times out the suspended calls of one async reward on one event loop.

    The calls may be queued behind each other. They therefore expire only if none resumes within the timeout, or if
    none returns within the timeout multiplied by the number of calls. Time in which the loop is busy does not count.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.calls: set[WatchedCall] = set()
        self.expiry: asyncio.Future[None] = self._loop.create_future()
        self._seconds_since_resume = 0.0
        self._seconds_per_call_since_return = 0.0
        self._schedule_tick()

    @coroutine
    def track[T](self, awaitable: Awaitable[T]) -> Generator[object, None, T]:
        """Await `awaitable`, and record each time that it resumes."""
        wrapped: Awaitable[T] = maybe_await(awaitable)
        iterator = wrapped.__await__()
        resume = partial(iterator.send, None)
        while True:
            self._seconds_since_resume = 0.0
            try:
                future = resume()
            except StopIteration as stop:
                self._seconds_per_call_since_return = 0.0
                return stop.value
            try:
                resume = partial(iterator.send, (yield future))
            except BaseException as error:
                resume = partial(iterator.throw, error)

    def _schedule_tick(self) -> None:
        self.timer = self._loop.call_later(_TICK_SECONDS, self._on_tick, time.thread_time())

    def _on_tick(self, cpu_start: float) -> None:
        delay = self._loop.time() - self.timer.when()
        cpu_seconds = time.thread_time() - cpu_start
        idle_seconds = max(0.0, _TICK_SECONDS - delay - cpu_seconds)
        self._seconds_since_resume += idle_seconds
        self._seconds_per_call_since_return += idle_seconds / len(self.calls)
        elapsed = max(self._seconds_since_resume, self._seconds_per_call_since_return)
        if any(call.expired for call in self.calls) or all(elapsed >= call.seconds for call in self.calls):
            self.expiry.set_result(None)
        else:
            self._schedule_tick()
