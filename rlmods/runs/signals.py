"""Ctrl-C and SIGTERM end a run whatever user code is doing, with a checkpoint if any Python code can run."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Self

from rlmods.runs.supervisor import Supervisor
from rlmods.utils.system_exit import SigtermExit
from rlmods.utils.watchdog import watchdog

UNWIND_TIMEOUT_SECONDS = 5.0
"""How long the main thread may take to reach the checkpoint after an interrupt, before the monitor thread saves it."""
_POLL_SECONDS = 0.1
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
type _Handler = Callable[[int, FrameType | None], object] | int | None


class InterruptHandler:
    """Within `with`, SIGINT and SIGTERM raise `KeyboardInterrupt` in the main thread. SIGTERM ends as `SigtermExit`.

    User code may catch that exception, or stay in native code that never runs signal handlers. A monitor thread then
    calls `save` and ends the process. It does the same if such code outlives a reward's timeout. If that
    code also holds the GIL, no thread can save, and a `Supervisor` kills the process after the signal.

    Args:
        can_save: While it returns False, an interrupt stays pending until `raise_if_pending` or a second signal.
        save: Writes the checkpoint, from any thread.
    """

    def __init__(self, can_save: Callable[[], bool], save: Callable[[], None]) -> None:
        self._can_save = can_save
        self._save = save
        self._signal_number: int | None = None
        self._is_deferring = False
        self._has_deferred = False
        self._previous_handlers: dict[signal.Signals, _Handler] = {}
        self._forced_save_lock = threading.RLock()
        self._stopped = threading.Event()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # No other thread receives signals.
            return self
        fatal_signals = [signal.SIGTERM] if _is_interactive() else _SIGNALS
        supervisor = self._cleanup.enter_context(Supervisor(fatal_signals))
        monitor = threading.Thread(target=self._monitor_signals, args=[supervisor], name="rlmods-signals", daemon=True)
        monitor.start()
        self._cleanup.callback(monitor.join)
        self._cleanup.callback(supervisor.stop)
        self._cleanup.callback(self._stopped.set)
        # The interpreter writes to this pipe at once, also when the main thread cannot run the handler.
        self._previous_wakeup_fd = signal.set_wakeup_fd(supervisor.wakeup_fd, warn_on_full_buffer=False)
        self._previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in _SIGNALS
            if signal.getsignal(signal_number) != signal.SIG_IGN
        }
        _installed_handlers.append(self)
        self._cleanup.callback(self.uninstall)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._cleanup.close()
        if self._signal_number and (error_type is None or issubclass(error_type, KeyboardInterrupt)):
            if self._signal_number == signal.SIGTERM:
                raise SigtermExit(128 + signal.SIGTERM)
            if error_type is None:
                raise KeyboardInterrupt

    def uninstall(self) -> None:
        """Restore the previous signal handlers and wakeup file descriptor."""
        _installed_handlers.remove(self)
        signal.set_wakeup_fd(self._previous_wakeup_fd)
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def raise_if_pending(self) -> None:
        """Raise an interrupt that was deferred, or that user code has caught."""
        if self._signal_number:
            self._has_deferred = False
            raise KeyboardInterrupt

    @contextmanager
    def defer(self) -> Iterator[None]:
        """Keep a first signal pending during the block. A second one interrupts it."""
        with self._forced_save_lock:
            self._is_deferring = True
            try:
                yield
            finally:
                self._is_deferring = False

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        with self._forced_save_lock:  # The main thread waits here while the monitor thread reads the state.
            self._signal_number = self._signal_number or signal_number
        if self._has_deferred or (self._can_save() and not self._is_deferring):
            raise KeyboardInterrupt
        self._has_deferred = True
        _write_to_stderr("Stopping once the checkpoint is saved. Interrupt again to stop now.")

    def _monitor_signals(self, supervisor: Supervisor) -> None:
        deadline = time.monotonic() + UNWIND_TIMEOUT_SECONDS
        while not self._stopped.is_set():
            for signal_number in supervisor.read_signals(_POLL_SECONDS):
                if signal_number in self._previous_handlers:
                    self._signal_number = self._signal_number or signal_number
            timeout_error = watchdog.find_main_thread_timeout()
            if not (self._signal_number or timeout_error) or self._is_deferring or not self._can_save():
                deadline = time.monotonic() + UNWIND_TIMEOUT_SECONDS
            elif time.monotonic() > deadline and self._force_save(timeout_error):
                return

    def _force_save(self, timeout_error: Exception | None) -> bool:
        """Save, and exit unless that would end an interactive interpreter. Return False if it must be retried."""
        with self._forced_save_lock:
            exit_status = 128 + self._signal_number if self._signal_number else 1
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # Suspends it in the handler.
            if not self._can_save():
                return False
            _write_to_stderr(f"rlmods: {timeout_error or 'User code has not returned after the interrupt.'}")
            try:
                self._save()
            except BaseException:
                _write_to_stderr(traceback.format_exc())
            if _is_interactive() and self._signal_number != signal.SIGTERM:
                self._signal_number = signal.SIGINT
                return True
            os._exit(exit_status)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")


def _write_to_stderr(message: str) -> None:
    """Write to the file descriptor, since `sys.stderr` is not reentrant and the main thread may hold its lock."""
    with suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="replace"))


_installed_handlers: list[InterruptHandler] = []
_signal_masks: dict[int, set[int | signal.Signals]] = {}
"""The signal mask to restore after a fork, by the id of the forking thread."""


def _block_signals() -> None:
    if _installed_handlers:
        _signal_masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _restore_signal_mask() -> None:
    if (mask := _signal_masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _uninstall_in_child() -> None:
    """Remove the handlers in a forked child.

    It shares the wakeup pipe, so terminating a reward's process pool would otherwise stop the run.
    """
    while _installed_handlers:
        _installed_handlers[-1].uninstall()
    _restore_signal_mask()


os.register_at_fork(before=_block_signals, after_in_parent=_restore_signal_mask, after_in_child=_uninstall_in_child)
