"""Interrupts user code that executes on an event loop's thread for longer than its timeout."""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rlmods.utils.concurrency import EventLoop

_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 0.25
"""The most that one poll of the watchdog counts, so that a suspended process does not time out."""
_INTERRUPT_INTERVAL = 0.5
_MAX_TIMER_SECONDS = 3600.0


class _CallInterrupt(BaseException):
    """Raised inside a call whose timeout has expired. `except Exception` in that call does not catch it."""


class WatchedCall:
    """Limits how long a call, with the tasks that it starts, may execute on the running loop's thread.

    The call stays on that thread, so it keeps its order among other calls and can use signals and thread-bound
    objects. A watchdog thread samples which task is executing, and interrupts the call after `seconds`. If that fails
    outside the main thread, it abandons the loop.
    """

    def __init__(self, seconds: float, build_error: Callable[[], Exception]) -> None:
        self.seconds = seconds
        self.build_error = build_error
        self.expired = False
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self.is_on_main_thread = threading.current_thread() is threading.main_thread()
        self._executed_seconds = 0.0
        self._next_interrupt = seconds
        self._is_interrupt_pending = False

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Once the timeout has expired, the block raises the error of `build_error`, even if it then returns."""
        token = _CURRENT_CALL.set(self)
        try:
            try:
                watchdog.add(self)
                yield
            finally:
                _CURRENT_CALL.reset(token)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if self.expired:
                raise self.build_error() from error
            raise
        finally:
            watchdog.remove(self)
        if self.expired:
            raise self.build_error()

    def record_sample(self, elapsed: float) -> None:
        """Count `elapsed` seconds if the call is executing. The watchdog thread calls this."""
        task = asyncio.current_task(self._loop)
        if task is None or task.get_context().get(_CURRENT_CALL) is not self:
            return
        self._executed_seconds += elapsed
        if self._executed_seconds < self._next_interrupt:
            return
        self.expired = True
        self._next_interrupt = self._executed_seconds + _INTERRUPT_INTERVAL
        if self.is_on_main_thread:
            self._is_interrupt_pending = True
            signal.pthread_kill(self._thread_id, signal.SIGVTALRM)
            return
        # Unlike a signal, this takes effect only once a blocking system call has returned.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread_id), ctypes.py_object(_CallInterrupt))
        if isinstance(self._loop, EventLoop) and self._executed_seconds >= self.seconds + _INTERRUPT_INTERVAL:
            self._loop.abandon(self.build_error())

    @staticmethod
    def handle_signal(*_: object) -> None:
        if (call := _CURRENT_CALL.get()) and call._is_interrupt_pending:
            call._is_interrupt_pending = False
            raise _CallInterrupt
        time.sleep(sys.getswitchinterval())  # Let the watchdog take the GIL.


_CURRENT_CALL: ContextVar[WatchedCall | None] = ContextVar("current_call", default=None)


class _Watchdog:
    """A thread that samples the watched calls, for as long as there are any.

    A regular expression or a large integer power holds the GIL, and only runs signal handlers. So a CPU timer
    signals the main thread during long calls. SIGALRM is left to user code.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._calls: set[WatchedCall] = set()
        self._main_thread_calls: set[WatchedCall] = set()
        self._lock = threading.RLock()
        self._is_running = False

    def add(self, call: WatchedCall) -> None:
        with self._lock:
            self._calls.add(call)
            if not self._is_running:
                threading.Thread(target=self._poll, name="rlmods-watchdog", daemon=True).start()
                self._is_running = True
        if call.is_on_main_thread:
            if not self._main_thread_calls:
                first_expiry = min(max(call.seconds / 20, _POLL_SECONDS), _MAX_TIMER_SECONDS)
                signal.signal(signal.SIGVTALRM, WatchedCall.handle_signal)
                signal.setitimer(signal.ITIMER_VIRTUAL, first_expiry, _POLL_SECONDS)
            self._main_thread_calls.add(call)

    def remove(self, call: WatchedCall) -> None:
        with self._lock:
            self._calls.discard(call)
        if call.is_on_main_thread:
            self._main_thread_calls.discard(call)
            if not self._main_thread_calls:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def find_main_thread_timeout(self) -> Exception | None:
        """Return the error of a call on the main thread that is still running after its timeout."""
        return next((call.build_error() for call in self._main_thread_calls.copy() if call.expired), None)

    def _poll(self) -> None:
        while True:
            start = time.monotonic()
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if not self._calls:
                    self._is_running = False
                    return
                elapsed = min(time.monotonic() - start, _MAX_POLL_SECONDS)
                for call in self._calls:
                    call.record_sample(elapsed)


watchdog = _Watchdog()
os.register_at_fork(after_in_child=watchdog.reset)
