"""A replacement for the `python` command that forks from a process in which torch and transformers are imported.

The tests start about a hundred Ray workers, each of which would otherwise spend 7 s on these imports.
"""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from importlib import import_module

PRELOADED_MODULES = ["tensordict", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama", "peft"]


@contextmanager
def start_fork_server():
    """Yield a command that runs a Python script in a fork of the server."""
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{directory}/socket")
        listener.listen()
        environment = os.environ | {
            "OMP_NUM_THREADS": "1"
        }  # As in a Ray worker. A thread pool does not survive a fork.
        with subprocess.Popen([sys.executable, __file__], stdin=listener, env=environment) as server:
            try:
                yield f"{sys.executable} -S {__file__} {directory}/socket"
            finally:
                server.kill()


def run_client(socket_path, *argv):
    """Send this process's arguments, environment and standard streams to the server, and wait for the fork to exit."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(socket_path)
        socket.send_fds(connection, [json.dumps([argv, dict(os.environ), os.getcwd()]).encode()], [0, 1, 2])  # noqa: PTH109
        connection.recv(1)


def run_server():
    for name in PRELOADED_MODULES:
        import_module(name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the forks.
    listener = socket.socket(fileno=os.dup(0))
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return run_script(connection)
        connection.close()


def run_script(connection):
    message, descriptors, _, _ = socket.recv_fds(connection, 2**20, 3)
    sys.argv, environment, working_directory = json.loads(message)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    import_module("torch").seed()
    import_module("numpy.random").seed()
    threading.Thread(target=exit_with_client, args=[connection], daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def exit_with_client(connection):
    with suppress(ConnectionError):
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run_client(*sys.argv[1:]) if sys.argv[1:] else run_server()
