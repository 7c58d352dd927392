"""A child process that kills the run if, after SIGINT or SIGTERM, native code keeps holding the GIL.

No Python code can run in that state, but the interpreter's C signal handler still writes to the wakeup pipe. This file
is also the child's script, so it imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Self

KILL_TIMEOUT_SECONDS = 10.0
"""How long the GIL may be held continuously after a fatal signal."""
_HEARTBEAT_SECONDS = 0.25
_HEARTBEAT = b"\0"
_READ_SIZE = 4096


class Supervisor:
    """Within `with`, the child process reads `wakeup_fd`, which is meant for `signal.set_wakeup_fd`.

    A thread writes heartbeats to the same pipe. The child forwards the signal numbers to `read_signals`, and sends
    SIGKILL if it has received one of `fatal_signals` and the heartbeats have stopped.
    """

    def __init__(self, fatal_signals: Collection[int]) -> None:
        self._fatal_signals = fatal_signals
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._wakeup_reader, self.wakeup_fd = os.pipe()
            cleanup.callback(os.close, self._wakeup_reader)
            cleanup.callback(os.close, self.wakeup_fd)
            os.set_blocking(self.wakeup_fd, False)
            self._process = cleanup.enter_context(self._start_process())
            cleanup.callback(self.stop)
            assert self._process.stdout is not None
            self._signal_reader = self._process.stdout.fileno()
            heartbeat = threading.Thread(target=self._send_heartbeats, name="rlmods-heartbeat", daemon=True)
            heartbeat.start()
            cleanup.callback(heartbeat.join)
            cleanup.callback(self._stopped.set)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def read_signals(self, timeout: float) -> list[int]:
        """Return the numbers of the signals received since the last call, waiting up to `timeout` seconds for one."""
        if not select.select([self._signal_reader], [], [], timeout)[0]:
            return []
        data = os.read(self._signal_reader, _READ_SIZE)
        if not data:  # The child has exited, so nothing is forwarded.
            self._signal_reader = self._wakeup_reader
        return list(data.replace(_HEARTBEAT, b""))

    def stop(self) -> None:
        """End the child process, which makes a pending `read_signals` return."""
        self._process.kill()

    def _start_process(self) -> subprocess.Popen[bytes]:
        arguments = [os.getpid(), KILL_TIMEOUT_SECONDS, *map(int, self._fatal_signals)]
        # The child inherits this mask, so it survives a signal that is sent to the whole process group.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            command = [sys.executable, "-I", "-S", __file__, *map(str, arguments)]
            return subprocess.Popen(command, stdin=self._wakeup_reader, stdout=subprocess.PIPE)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _send_heartbeats(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_SECONDS):
            with suppress(BlockingIOError):
                os.write(self.wakeup_fd, _HEARTBEAT)


def _supervise_parent(parent_pid: int, kill_timeout: float, fatal_signals: set[int]) -> None:
    """Run the child's loop. Standard input is the wakeup pipe, and standard output forwards the signal numbers."""
    os.set_blocking(1, False)  # A parent that cannot run does not drain the pipe.
    is_signalled = False
    seconds_since_heartbeat = 0.0
    while os.getppid() == parent_pid:
        if seconds_since_heartbeat > kill_timeout:
            message = (
                f"rlmods: Native code has held the GIL for {kill_timeout:g} s after the interrupt, so no checkpoint "
                "can be saved. Killing the process. resume=true continues from the last checkpoint, if there is one.\n"
            )
            with suppress(OSError):
                os.write(2, message.encode())
            os.kill(parent_pid, signal.SIGKILL)
            return
        start = time.monotonic()
        data = b""
        if select.select([0], [], [], _HEARTBEAT_SECONDS)[0]:
            data = os.read(0, _READ_SIZE)
            if not data:  # The parent has closed the pipe.
                return
        if is_signalled:  # The increment is capped, so that the time in which the job is suspended does not count.
            seconds_since_heartbeat += min(time.monotonic() - start, 2 * _HEARTBEAT_SECONDS)
        if _HEARTBEAT in data:
            seconds_since_heartbeat = 0.0
        is_signalled |= not fatal_signals.isdisjoint(data)
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(1, data.replace(_HEARTBEAT, b""))


if __name__ == "__main__":
    _supervise_parent(int(sys.argv[1]), float(sys.argv[2]), set(map(int, sys.argv[3:])))
