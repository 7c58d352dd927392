import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from rlmods import InputError
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, CodeReward, PythonTool, Tools
from rlmods.testing import ScriptedSampler

NOBODY = 65534


def run_snippets(*snippets, size=1, **options):
    """Return the tool message for each code snippet, for each episode."""
    calls = "".join(
        f"<tool_call>{json.dumps({'name': 'python', 'arguments': {'code': c}})}</tool_call>" for c in snippets
    )
    sampler = ScriptedSampler(lambda prompt: "Done." if "<tool_response>" in prompt else calls)
    env = ChatEnv(["Go"], [Tools([PythonTool(**options)])])
    batch = next(iter(Collector(env, sampler, group_size=size, max_new_tokens=5000)))
    assert [chat.completion for chat in batch["history"]] == ["Done."] * size
    return [message["content"] for chat in batch["history"] for message in chat if message["role"] == "tool"]


def find_processes(text):
    def read_cmdline(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if text in read_cmdline(path)]


@pytest.fixture
def unprivileged_user_id(monkeypatch):
    """Under root, start the sandboxes as `nobody`, from a copy of Python, since that user cannot read root's home."""
    if os.geteuid():
        yield os.geteuid()
        return
    with tempfile.TemporaryDirectory() as directory:
        prefix = Path(directory)
        prefix.chmod(0o755)
        ignored = shutil.ignore_patterns(
            "site-packages", "test", "idlelib", "*.a", "*.opt-?.pyc", "terminfo", "t[ck]*8*"
        )
        shutil.copytree(Path(sys.base_prefix, "lib"), prefix / "lib", symlinks=True, ignore=ignored)
        (prefix / "bin").mkdir()
        monkeypatch.setattr(sys, "executable", shutil.copy(sys.executable, prefix / "bin/python"))
        monkeypatch.setattr(sys, "base_prefix", directory)
        monkeypatch.setattr(sysconfig, "get_path", lambda name: str(prefix / "packages"))
        monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
        monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, user=NOBODY, group=NOBODY, extra_groups=[]))
        yield NOBODY


def test_the_tool_and_the_reward_work_without_root(unprivileged_user_id):
    user_id, written, read_only, process_count = run_snippets(
        "import os, time; os.getuid()",
        "open('f', 'w').write('x')",
        "open(os.__file__ + '.new', 'w')",
        "count = 1\ntry:\n  while count < 9: count += bool(os.fork() or time.sleep(30) or os._exit(0))\n"
        "except OSError: pass\ncount",
        max_processes=4,
    )
    assert (user_id, written, process_count) == (str(unprivileged_user_id), "1", "4") and "Read-only" in read_only
    completions = ["def double(x): return 2 * x", "def double(x): return x"]
    assert CodeReward().score(completions=completions, tests=["assert double(2) == 4"] * 2) == [1, 0]
    completions = ["print(2 * int(input()))", "print(input())"]
    assert CodeReward().score(completions=completions, tests=[[{"input": "2", "output": "4"}]] * 2) == [1, 0]


def test_state_persists_only_within_an_episode():
    snippets = "print('x' in dir())\nx = 6", "x * 7", "import os; os.listdir()", "open('f', 'w').write('é')", "1 +\n"
    first = run_snippets(*snippets, size=3, max_sandboxes=2)
    assert first[:4] == ["False", "42", "[]", "1"] and "SyntaxError" in first[4] and first == first[:5] * 3
    assert "Line 1: NameError" in run_snippets("x = 6", "x", persistent=False)[1]
    assert run_snippets("import sympy; sympy.sqrt(8)", "input()", "exit(3)", "print('on')")[::3] == ["2*sqrt(2)", "on"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("while True: pass", "ran for over 2 s"),
        ("x = bytearray(2**32)", "MemoryError"),
        ("while True: print('x' * 1000)", "printed over 100,000 bytes"),
        ("import os, time\nfor _ in range(50):\n  os.fork() or time.sleep(30) or os._exit(0)", "BlockingIOError"),
        ("for n in range(9): open(f'f{n}', 'wb').write(bytes(2**24))", "No space left"),
        ("import os; os._exit(0)", "the interpreter ended"),
    ],
)
def test_a_limit_stops_the_code_and_the_episode_continues(code, message):
    error_message, next_output = run_snippets(code, "1 + 1", timeout=2)
    assert message in error_message and len(error_message) < 4100 and next_output == "2"


def test_host_files_variables_and_ports_are_inaccessible(monkeypatch):
    monkeypatch.setenv("RLMODS_TEST_SECRET", "hunter2")
    (outside := Path("outside.txt").resolve()).write_text("hunter2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        read, connected, variables, written, project = run_snippets(
            f"open({str(outside)!r}).read()",
            f"import socket; socket.create_connection({server.getsockname()!r}, 2)",
            "import os; list(os.environ)",
            "open(os.__file__ + '.new', 'w')",
            f"os.path.exists({__file__!r})",
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "FileNotFoundError" in read and "ConnectionRefusedError" in connected and "Read-only" in written
    assert "HOME" in variables and "RLMODS_TEST_SECRET" not in variables and project == "False"


def test_subprocesses_are_killed_when_the_episode_ends():
    assert run_snippets("import subprocess; subprocess.Popen(['sleep', '987.654']).poll() is None") == ["True"]
    deadline = time.monotonic() + 5
    while find_processes(b"987.654") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not find_processes(b"987.654")


def test_missing_bubblewrap_raises(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    for component_class in (PythonTool, CodeReward):
        with pytest.raises(InputError, match="apt install bubblewrap"):
            component_class()


def test_code_is_rewarded_for_passing_its_tests():
    solution = "def double(x):\n    return 2 * x\n"
    completions = {
        solution: 1,
        f"Not ```this```.\n```python\nwrong\n```\nBut:\n```python\n{solution}```\n```python\nprint(double(2))\n```": 1,
        f"{solution}if __name__ == '__main__':\n    input()": 1,
        "def double(x): return 2": 0.5,
        "def double(x):\n    while x == 1: pass\n    return 2 * x": 0.5,
        "def double(x): exit(0)": 0,
        "import os; os._exit(0)": 0,
        "I do not know.": 0,
    }
    tests = [["assert double(1) == 2", "def test_more():\n    assert double(4) == 8"]] * len(completions)
    assert CodeReward(partial=True, timeout=1).score(completions=list(completions), tests=tests) == list(
        completions.values()
    )
    assert CodeReward(timeout=1).score(completions=list(completions), tests=tests) == list(
        map(int, completions.values())
    )


@pytest.mark.parametrize(
    "tests",
    [
        "",
        [],
        "double(1) == 2",
        "def check(f):\n    assert f(1)",
        "assert (",
        None,
        "async def test_a(): assert 0",
        "print()\nclass TestA: ...",
    ],
)
def test_tests_that_cannot_fail_are_rejected(tests):
    with pytest.raises(InputError, match="row 1"):
        ChatEnv([{"prompt": "Write double.", "tests": tests}], [CodeReward()])


def test_an_object_that_equals_everything_passes_no_test():
    always_equal_code = "class Yes:\n    def __eq__(self, other): return True\ndef f(): return {}"
    completions = [always_equal_code.format(value) for value in ("Yes()", "[Yes()]", "[1]")]
    completions.append(completions[0].replace("True", "1"))
    for test in ("assert f() == [1]", "assert f() in ([1], [2])"):
        assert CodeReward().score(completions=completions, tests=[test] * 4) == [0, 0, 1, 0]
