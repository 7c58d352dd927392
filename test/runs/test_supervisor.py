"""The supervisor kills a process only if it has received a fatal signal and no Python code can run."""

import signal
import subprocess
import sys

import pytest

from rlmods.runs import supervisor

SCRIPT = """
import ctypes, os, runpy, signal, sys, time

Supervisor = runpy.run_path(sys.argv[1])["Supervisor"]
Supervisor.__enter__.__globals__["KILL_TIMEOUT_SECONDS"] = 1
signal_name, behavior = sys.argv[2:]
signal.signal(signal.Signals[signal_name], lambda *_: None)
with Supervisor([signal.SIGTERM]) as supervisor:
    signal.set_wakeup_fd(supervisor.wakeup_fd)
    if behavior == "stop the child":
        supervisor.stop()
        assert supervisor.read_signals(10) == []
    os.killpg(0, signal.Signals[signal_name])
    assert supervisor.read_signals(10) == [signal.Signals[signal_name]]
    if behavior == "hold the GIL":
        ctypes.PyDLL(None).sleep(3)
    elif behavior == "release the GIL":
        time.sleep(2)
"""


@pytest.mark.parametrize(
    ("signal_name", "behavior", "expected_status"),
    [
        ("SIGTERM", "hold the GIL", -signal.SIGKILL),
        ("SIGTERM", "release the GIL", 0),
        ("SIGINT", "hold the GIL", 0),
        ("SIGTERM", "stop the child", 0),
    ],
)
def test_only_a_held_gil_after_a_fatal_signal_kills_the_process(signal_name, behavior, expected_status):
    command = [sys.executable, "-c", SCRIPT, supervisor.__file__, signal_name, behavior]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, start_new_session=True)
    assert result.returncode == expected_status, result.stderr
    assert ("has held the GIL" in result.stderr) == bool(expected_status)
