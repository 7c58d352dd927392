"""The client of the subprocess in math_worker.py. Unlike a thread, a process can be killed during a SymPy call."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Self

MAX_REQUESTS_PER_WORKER = 50_000
"""The LaTeX parser's cache only grows, so a worker is replaced long before it could reach its memory limit."""


class _Worker:
    """A running math_worker.py. The constructor returns once the process has loaded its parser."""

    def __init__(self, timeout: float) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py")), str(timeout)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        assert self.process.stdin and self.process.stdout
        self.requests = self.process.stdin
        self.responses = self.process.stdout
        self.request_count = 0
        weakref.finalize(self, _kill_process, self.process)
        if not self.responses.readline():
            raise RuntimeError(f"The math-verify worker exited with status {self.process.wait()} at startup.")

    def is_available(self) -> bool:
        return self.process.poll() is None and self.request_count < MAX_REQUESTS_PER_WORKER


class EquivalenceClient:
    """Sends one request at a time to a worker, which it starts on demand. `timeout` is in seconds of CPU time."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._timed_out_references: set[str] = set()

    def check_equivalence(self, reference: str, candidate: str) -> bool | None:
        """Return whether two LaTeX expressions are equivalent.

        A timeout that `candidate` causes gives False. The result is None if `reference` alone times out, or if the
        worker is killed by another process.
        """
        with self._lock:
            if reference in self._timed_out_references:
                return None
            if self._worker is None or not self._worker.is_available():
                self._worker = _Worker(self._timeout)
            self._worker.request_count += 1
            self._worker.requests.write(json.dumps([reference, candidate]).encode() + b"\n")
            is_reference_evaluated = bool(self._worker.responses.readline())
            if result := self._worker.responses.readline():
                return json.loads(result)
            if self._worker.process.wait() != -signal.SIGPROF:
                return None
            if is_reference_evaluated:
                return False
            self._timed_out_references.add(reference)
            return None

    def __reduce__(self) -> tuple[type[Self], tuple[float]]:
        return type(self), (self._timeout,)


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()
