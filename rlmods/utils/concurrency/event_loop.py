"""An asyncio event loop that can be abandoned when user code blocks it."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from rlmods.utils.system_exit import build_exit_error, convert_system_exit

CANCEL_TIMEOUT_SECONDS = 2.0
"""How long cancelled or interrupted user code may take to clean up, before it is abandoned."""
_POLL_SECONDS = 0.05


class _DaemonExecutor(ThreadPoolExecutor):
    """A thread pool that the interpreter does not join at exit, where a blocked call would hang it."""

    def __init__(self, thread_count: int) -> None:
        super().__init__(thread_count)
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._unstarted_threads = threading.Semaphore(thread_count)

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put(partial(self._execute_call, future, partial(function, *args, **kwargs)))
        if not self._idle_threads.acquire(blocking=False) and self._unstarted_threads.acquire(blocking=False):
            threading.Thread(target=self._process_calls, name="rlmods-executor", daemon=True).start()
        return future

    def _process_calls(self) -> None:
        while True:
            self._calls.get()()
            self._idle_threads.release()

    @staticmethod
    def _execute_call[T](future: Future[T], function: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


class EventLoop(asyncio.SelectorEventLoop):
    """An event loop that other threads stop waiting for, and that is replaced, after a call of `abandon`.

    Attributes:
        failure: Completes, with the exception as its result, when the loop is abandoned.
        nested_executor: Runs this loop on behalf of a thread that is already running another loop.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failure: Future[BaseException] = Future()
        self._failure_lock = threading.Lock()
        self.nested_executor = _DaemonExecutor(1)
        self.set_default_executor(_DaemonExecutor(min(32, (os.cpu_count() or 1) + 4)))
        atexit.register(self._close_if_stopped)

    def abandon(self, error: BaseException) -> None:
        """Raise `error` in the threads that wait for this loop, and cancel its tasks if it ever runs again."""
        with self._failure_lock:
            if not self.failure.done():
                self.failure.set_result(error)
                self.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(self)])

    def wait_for[T](self, future: Future[T], timeout: float | None = None) -> T:
        """Return the result of work on this loop, from another thread. Abandon the loop after `timeout` seconds."""
        futures: list[Future[Any]] = [future, self.failure]
        if not wait(futures, timeout, FIRST_COMPLETED).done:
            self.abandon(TimeoutError(f"User code has blocked the event loop for {timeout} s."))
        if self.failure.done():
            raise self.failure.result()
        return future.result()

    def run_task[T](self, task: asyncio.Task[T]) -> T:
        """Run the loop in this thread until `task` is done. An interrupt cancels the tasks that it has started."""
        existing_tasks = asyncio.all_tasks(self) - {task}
        with convert_system_exit():
            try:
                return self.run_until_complete(task)
            except KeyboardInterrupt, SystemExit:
                self._cancel_tasks({task, *asyncio.all_tasks(self)} - existing_tasks)
                raise

    def run_until_stopped(self) -> None:
        """Run the loop in this thread until `stop`. `KeyboardInterrupt` or `SystemExit` in a task abandons it."""
        try:
            self.run_forever()
        except (KeyboardInterrupt, SystemExit) as error:
            self.abandon(build_exit_error(error) if isinstance(error, SystemExit) else error)
        if self.failure.done():
            self._cancel_tasks(asyncio.all_tasks(self))

    def _cancel_tasks(self, tasks: Collection[asyncio.Task[object]]) -> None:
        """Cancel all `tasks` before running the loop, so that none of them starts another blocking call."""
        for task in tasks:
            task.cancel()
        deadline = self.time() + CANCEL_TIMEOUT_SECONDS
        while not all(task.done() for task in tasks) and self.time() < deadline:
            timer = self.call_later(_POLL_SECONDS, self.stop)
            with suppress(KeyboardInterrupt, SystemExit):  # Each task that awaited the interrupted one raises it again.
                self.run_forever()
            timer.cancel()
        for task in tasks:
            if not task.done():
                self.abandon(TimeoutError("A task has ignored its cancellation."))
            elif not task.cancelled():
                task.exception()  # Otherwise asyncio logs the exception as never retrieved.

    def _close_if_stopped(self) -> None:
        if not self.is_running():
            self.close()
