"""Asyncio primitives that work on any event loop."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from weakref import WeakKeyDictionary


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Call `function` in a new daemon thread.

    With a thread pool, calls would wait for each other, and interpreter exit would wait for a call that hangs.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            future.set_result(function())
        except (StopIteration, SystemExit) as error:  # Either would break the event loop.
            future.set_exception(RuntimeError(repr(error)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, name="rlmods-call", daemon=True).start()
    return await asyncio.wrap_future(future)


async def gather[T](coroutines: Iterable[Coroutine[object, None, T]]) -> list[T]:
    """Run `coroutines` concurrently, and return their results in order.

    The first exception cancels the other coroutines, and is raised directly instead of in an `ExceptionGroup`.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first_error


async def maybe_await[T](result: T | Awaitable[T]) -> T:
    """Return the result of a call to a function that may be synchronous or async."""
    return await result if inspect.isawaitable(result) else result


class PerLoopSemaphore:
    """A picklable semaphore that allows `limit` concurrent holders on each event loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._semaphores: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()

    def acquire(self) -> asyncio.Semaphore:
        """Return the running loop's semaphore, for use as `async with semaphore.acquire():`."""
        return self._semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._limit))

    def __reduce__(self) -> tuple[type[PerLoopSemaphore], tuple[int]]:
        return PerLoopSemaphore, (self._limit,)


class AsyncBatcher[Item, Result]:
    """Concatenates the calls that arrive in one event loop iteration into one call of `process_batch`.

    Args:
        process_batch: A synchronous or async function that returns one result for each item of a list.
    """

    def __init__(self, process_batch: Callable[[list[Item]], list[Result] | Awaitable[list[Result]]]) -> None:
        self._process_batch = process_batch
        self._pending_items: list[Item] = []
        self._pending_task: asyncio.Task[list[Result]] | None = None

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        """Return the results of `items`."""
        if self._pending_task is None or self._pending_task.done():  # A task may be cancelled before it starts.
            self._pending_items = []
            self._pending_task = asyncio.create_task(self._run_batch())
        start = len(self._pending_items)
        self._pending_items += items
        results = await self._pending_task
        return results[start : start + len(items)]

    async def _run_batch(self) -> list[Result]:
        items = self._pending_items
        self._pending_items = []
        self._pending_task = None
        return await maybe_await(self._process_batch(items))
