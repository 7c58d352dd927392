"""Runs in the solution's sandbox: executes a program on one input. The expected output never enters the sandbox."""

import os
import subprocess
import sys
from pathlib import Path


def run_program(source: str, input_text: str) -> None:
    """Run `source` in a new interpreter that inherits the standard output. Raise if its exit status is not 0."""
    program_path = Path("/tmp/program.py")
    input_path = Path("/tmp/stdin.txt")
    program_path.write_text(source)
    input_path.write_text(input_text)  # A file and not a pipe, since programs read `os.fstat(0).st_size` bytes.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with input_path.open() as stdin:
        command = [sys.executable, "-X", "utf8", str(program_path)]
        subprocess.run(command, stdin=stdin, stderr=subprocess.DEVNULL, env=environment, check=True)
