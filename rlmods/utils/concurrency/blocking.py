"""Runs coroutines from synchronous code, on an event loop that persists for each thread."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property

from rlmods.utils.concurrency.event_loop import CANCEL_TIMEOUT_SECONDS, EventLoop


class _ThreadLoops(threading.local):
    """The event loops of a thread. They persist, since async clients stay bound to the loop that first used them."""

    def __init__(self) -> None:
        self._loops: dict[bool, EventLoop] = {}

    @cached_property
    def background_loop(self) -> BackgroundLoop:
        return BackgroundLoop()

    def get_loop(self) -> EventLoop:
        """Return this thread's loop, or a second one while a loop is running in this thread."""
        is_nested = _has_running_loop()
        if is_nested not in self._loops or self._loops[is_nested].failure.done():
            self._loops[is_nested] = EventLoop()
        return self._loops[is_nested]


_thread_loops = _ThreadLoops()


class BackgroundLoop:
    """A reentrant context manager that runs the calling thread's event loop in a background thread.

    While the instance from `get_thread_local` is active, `run_blocking` submits its coroutines to it.
    """

    def __init__(self) -> None:
        self._reference_count = 0

    @staticmethod
    def get_thread_local() -> BackgroundLoop:
        """Return the instance that belongs to the calling thread."""
        return _thread_loops.background_loop

    def __enter__(self) -> BackgroundLoop:
        if not self._reference_count:
            self._loop = _thread_loops.get_loop()
            self._thread = threading.Thread(target=self._loop.run_until_stopped, name="rlmods-collector", daemon=True)
            self._thread.start()
        self._reference_count += 1
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._reference_count -= 1
        if not self._reference_count:
            self._loop.call_soon_threadsafe(self._loop.stop)
            if not self.is_abandoned:
                self._thread.join()

    @property
    def is_active(self) -> bool:
        return bool(self._reference_count)

    @property
    def is_current_thread(self) -> bool:
        """Whether the caller is executing in the background thread."""
        return threading.current_thread() is self._thread

    @property
    def is_abandoned(self) -> bool:
        return self._loop.failure.done()

    def run[T](self, coroutine: Coroutine[object, None, T], timeout: float | None = None) -> T:
        """Return the coroutine's result. After `timeout` seconds, abandon the loop and raise `TimeoutError`."""
        future = self._submit(coroutine)
        try:
            return self._loop.wait_for(future, timeout)
        finally:
            future.cancel()

    async def run_async[T](self, coroutine: Coroutine[object, None, T]) -> T:
        """Return the coroutine's result to a caller in another event loop."""
        future = asyncio.wrap_future(self._submit(coroutine))
        futures: list[asyncio.Future[T] | asyncio.Future[BaseException]] = [future, self._async_failure]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if self.is_abandoned:
                raise self._loop.failure.result()
            return future.result()
        finally:
            future.cancel()

    @cached_property
    def _async_failure(self) -> asyncio.Future[BaseException]:
        return asyncio.wrap_future(self._loop.failure)

    def _submit[T](self, coroutine: Coroutine[object, None, T]) -> Future[T]:
        if self.is_abandoned:
            coroutine.close()
            raise self._loop.failure.result()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)


def run_blocking[T](coroutine: Coroutine[object, None, T]) -> T:
    """Run a coroutine to completion, also from inside a running event loop such as a notebook's."""
    if _thread_loops.background_loop.is_active:
        return _thread_loops.background_loop.run(coroutine)
    loop = _thread_loops.get_loop()
    task = loop.create_task(coroutine)
    if not _has_running_loop():
        return loop.run_task(task)
    future = loop.nested_executor.submit(loop.run_task, task)
    try:
        return loop.wait_for(future)
    finally:
        if not future.done():
            loop.call_soon_threadsafe(task.cancel)
            with suppress(Exception, asyncio.CancelledError):
                loop.wait_for(future, CANCEL_TIMEOUT_SECONDS)


def _has_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
