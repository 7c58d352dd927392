"""`CodeReward`: code extraction, validation of tests, and grading in the sandboxes."""

import asyncio
import json
import time

import pytest

from rlmods import InputError
from rlmods.collectors import Collector
from rlmods.envs import ChatEnv, CodeReward, Transform
from rlmods.envs.rewards.code.extraction import extract_program, extract_solution
from rlmods.envs.sandbox.interpreter import Sandbox
from rlmods.testing import ScriptedSampler

CORRECT = "def solve(x):\n    return 2 * x\n"
WRONG = "def solve(x):\n    return 0\n"
ASSERTION = "assert solve(3) == 6"
CHECK = "import random\nrandom.seed(0)\ndef check(candidate):\n    assert candidate(3) == 6\n"
STDIO = {"inputs": ["2 5\n", "1 1\n"], "outputs": ["7\n", "2\n"]}
ADD_SOURCE = "print(sum(map(int, input().split())))"


@pytest.fixture(scope="module")
def reward():
    return CodeReward(timeout=60)


def score_completions(reward, completions, **row):
    return reward.score(completions=completions, **{name: [value] * len(completions) for name, value in row.items()})


def add_fence(code, language="python"):
    return f"```{language}\n{code}\n```\n"


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (f"<think>{add_fence(CORRECT)}</think>I do not know.", 0),
        (f"<think>\n{add_fence(CORRECT)}", 0),
        (f"<think>\n{add_fence(CORRECT)}</think>{add_fence(WRONG)}", 0),
        (f"<think>\n{add_fence(WRONG)}</think>{add_fence(CORRECT)}", 1),
        (f"Here it is: {add_fence(CORRECT)}", 1),
        (f"<answer>```python\n{CORRECT}```</answer>", 1),
        (f"<answer>```python\n{CORRECT.rstrip()}```</answer>", 1),
        (f"<code>\n{CORRECT}</code>", 1),
        (add_fence(CORRECT) + add_fence("def main():\n    print(solve(int(input())))\nmain()"), 1),
        (add_fence(CORRECT) + add_fence(">>> solve(3)\n6", "") + add_fence("def solve", "text"), 1),
        (add_fence(CORRECT) + add_fence("from doubling import solve\nassert solve(1) == 2"), 1),
        (add_fence(CORRECT) + add_fence("def solve(x) -> int", ""), 1),
        (add_fence(CORRECT) + add_fence("def solve(\n    x: int,\n) -> int:", ""), 1),
        (add_fence(CORRECT) + add_fence('def solve(x: int) -> int:\n    """Double x."""\n    ...  # As above'), 1),
        (add_fence(WRONG) + add_fence(CORRECT, ""), 1),
        (add_fence(CORRECT) + add_fence("def solve(x):\n    return (x", ""), 0),
        (
            add_fence("def scale(x): return 2 * x") + add_fence("solve = scale") + add_fence("def scale(x): ...", ""),
            1,
        ),
        (add_fence(WRONG) + "Corrected:\n" + add_fence(CORRECT, "Python3"), 1),
        (add_fence(CORRECT) + "Corrected:\n" + add_fence(WRONG), 0),
        (add_fence(CORRECT).replace("\n", "\r\n"), 1),
        ("1. Write:\n   ```py\n   def solve(x):\n       return 2 * x\n   ```", 1),
        (f"~~~python\n{CORRECT}~~~", 1),
        (f"```python\n{CORRECT}", 1),
        (add_fence("solve = lambda x: 2 * x") + add_fence("result = solve(3)"), 1),
        (add_fence(f"FENCE = '```'\n{CORRECT}"), 1),
        (f"FENCE = '```'\n{CORRECT}", 1),
        (f"Use a ```python block:\n{add_fence(CORRECT)}", 1),
        (
            add_fence("import operator as op\nFACTOR = 2\nprint(undefined)")
            + add_fence("from __future__ import annotations\ndef solve(x):\n    return scale(x)")
            + add_fence("def scale(x):\n    return op.mul(FACTOR, x)"),
            1,
        ),
    ],
)
def test_the_solution_block_is_found(reward, completion, expected):
    assert score_completions(reward, [completion], tests=ASSERTION) == [expected]


@pytest.mark.parametrize(
    "repeated_text",
    [
        "`",
        "```\n",
        "```a ",
        "<code>",
        " ",
        "a",
        "a:",
        "@a\n",
        "def a\n",
        "```\nimport a\n",
        "'",
        '"""a',
        "(",
        "\n",
        "\\'",
    ],
)
def test_extraction_is_fast_on_repetitive_text(repeated_text):
    text = repeated_text * (300_000 // len(repeated_text))
    start_time = time.thread_time()
    extract_solution(text, {"solve", "a"})
    extract_program(text)
    assert time.thread_time() - start_time < 5


@pytest.mark.parametrize(
    "tests",
    [
        CHECK + "check(solve)",
        "def check(solve):\n    assert solve(3) == 6\nif __name__ == '__main__':\n    check(solve)",
        "from solution import solve\ndef test_solve():\n    assert solve(3) == 6",
        "from solution import *\ndef test_solve():\n    assert solve(3) == 6",
        "import solution\nassert solution.solve(3) == 6",
        "import pytest\n@pytest.mark.parametrize('x', [0, 3])\ndef test_solve(x):\n    assert solve(x) == 2 * x",
        "import pytest\n@pytest.fixture\ndef x(): return 3\ndef test_solve(x):\n    assert solve(x) == 6",
        "class TestSolve:\n    def test_solve(self):\n        assert solve(3) == 6",
        "import unittest\nclass Tests(unittest.TestCase):\n    def test_solve(self): self.assertEqual(solve(3), 6)\n"
        "if __name__ == '__main__':\n    unittest.main()",
        "if solve(3) != 6:\n    raise ValueError",
        f"assert solve(0) == 0\nif __name__ == '__main__':\n    {ASSERTION}\n    unittest.main()",
        f"import pytest, sys\nif len(sys.argv):\n    code = pytest.main()\n    {ASSERTION}\n    sys.exit(code)",
        "from unittest import TestCase, main\nif __name__ == '__main__':\n    class Tests(TestCase):\n"
        "        def test_solve(self): self.assertEqual(solve(3), 6)\n    main()",
        "def test_case(x, expected):\n    assert solve(x) == expected\ntest_case(3, 6)",
        "assert solve(3) == sqrt(36) < inf",
        "result = solve(3)\nassert Counter([result]) == {6: 1}",
        ["value = solve(3)\nassert value >= 0", "assert value == 6"],
        json.dumps([ASSERTION]),
    ],
)
def test_each_style_of_test_separates_correct_from_wrong(reward, tests):
    assert score_completions(reward, [CORRECT, WRONG], tests=tests) == [1, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tests": CHECK}, "entry_point"),
        ({"tests": "def test_a(): return solve(3) == 6"}, "test_a returns or discards"),
        (
            {"tests": f"def test_a():\n    solve(3) == 6\ndef test_b():\n    {ASSERTION}"},
            "test_a returns or discards",
        ),
        ({"tests": "solve(3)\nprint(solve(4) == 8)"}, "no assertion"),
        ({"tests": "solve(3)\nassert True"}, "no assertion"),
        ({"tests": "assert (solve(3) == 6, 'message')"}, "no assertion"),
        ({"tests": f"try:\n    {ASSERTION}\nexcept AssertionError:\n    print('failed')"}, "no assertion"),
        ({"tests": f"import pytest\n@pytest.mark.skip\ndef test_a():\n    {ASSERTION}"}, "no assertion"),
        ({"tests": f"if False:\n    {ASSERTION}"}, "no assertion"),
        ({"tests": CORRECT + ASSERTION}, "no name that the solution defines"),
        ({"tests": "from uninstalled_module import solve\n" + ASSERTION}, "'uninstalled_module'"),
        ({"tests": "class Child(Base): pass\nassert Child().value"}, "subclass"),
        ({"tests": f"{ASSERTION} or True"}, "no assertion"),
        ({"tests": "assert solve(2) == reference(2)"}, "only compare"),
        ({"tests": "assert gcd(4, 6) == sqrt(4)"}, "from solution import gcd"),
        ({"tests": "assert solve(Counter('a')) == 1"}, "from collections import Counter"),
        ({"tests": "open('a', 'w').write('x')\nassert solve('a') == 'x'"}, "shares files"),
        ({"tests": "from pathlib import Path\nsolve('a')\nassert Path('a').read_text()"}, "shares files"),
        ({"tests": "with tempfile.NamedTemporaryFile() as file:\n    assert solve(file.name)"}, "shares files"),
        ({"tests": "def test_a(tmp_path):\n    assert solve(tmp_path)"}, "shares files"),
        (
            {"tests": f"from unittest.mock import patch\nwith patch('time.time'):\n    {ASSERTION}"},
            "patches time.time",
        ),
        (
            {"tests": f"import os\ndef test_a(monkeypatch):\n    monkeypatch.setattr(os, 'sep', 1)\n    {ASSERTION}"},
            "patches os.sep",
        ),
        ({"tests": f"sys.stdin = io.StringIO('3')\n{ASSERTION}"}, "patches sys.stdin"),
        ({"tests": f"os.environ['FACTOR'] = '2'\n{ASSERTION}"}, "patches os.environ"),
        ({"tests": "file = io.StringIO('3')\nassert solve(file) == 6"}, "cannot be copied"),
        ({"tests": "assert solve({1: 2}.values()) == 2"}, "cannot be copied"),
        ({"tests": "with pytest.raises(SystemExit):\n    solve(3)"}, "expects SystemExit"),
        ({"tests": "assert isinstance(solve(3), types.GeneratorType)"}, "inspects"),
        ({"tests": "return\n" + ASSERTION}, "not valid Python"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs but 0 outputs"),
        ({"tests": {"inputs": ["1"], "outputs": ["\n"]}}, "expect no output"),
        ({"tests": {"inputs": [1], "outputs": [2]}}, "string or a list of lines"),
        ({"tests": STDIO | {"fn_name": "add"}}, "fn_name='add'"),
        ({"tests": STDIO, "time_limit": -1}, "time_limit"),
        ({"test": CHECK, "entry_point": 3}, "entry_point"),
        ({"tets": ASSERTION}, "needs the column 'tests'"),
    ],
)
@pytest.mark.filterwarnings("ignore:assertion is always true")
def test_invalid_tests_are_rejected_before_sampling(reward, row, message):
    with pytest.raises(InputError, match=f"row 2.*{message}"):
        ChatEnv([{"prompt": "a", "tests": ASSERTION}, {"prompt": "b", **row}], [reward])


def test_published_column_layouts_can_share_a_dataset(reward):
    starter_code = 'from typing import List\n\n\ndef solve(x: List) -> int:\n    """Double x."""\n'
    rows_and_completions = [
        ({"prompt": starter_code, "test": CHECK, "entry_point": "solve"}, "    return 2 * x\n"),
        (
            {"prompt": f"Complete:\n{add_fence(starter_code)}", "test": CHECK, "entry_point": "solve"},
            add_fence(CORRECT),
        ),
        (
            {"prompt": "a", "test": CHECK, "entry_point": "Solution().solve"},
            "class Solution:\n  solve = lambda _, x: 6",
        ),
        ({"prompt": "b", "test_list": ["assert solve(x) == 6"], "test_setup_code": "x = 3"}, CORRECT),
        ({"prompt": "c", "test_list": ["assert solve(pi) == tau"], "test_imports": ["from math import *"]}, CORRECT),
        ({"prompt": "d", "test_list": ["assert sum(2, 3) == 6"]}, "def sum(a, b): return a * b"),
        ({"prompt": "e", "input_output": json.dumps(STDIO), "time_limit": "60 seconds"}, ADD_SOURCE),
        ({"prompt": "f", "tests": [{"input": ["2 5"], "output": "7"}]}, ADD_SOURCE),
    ]
    for row, completion in rows_and_completions:
        (batch,) = Collector(ChatEnv([row], [reward]), ScriptedSampler(completion), group_size=1)
        assert batch["reward"].tolist() == [1], row
    rows = [row for row, _ in rows_and_completions]
    (batch,) = Collector(ChatEnv(rows, [reward]), ScriptedSampler("pass"), group_size=1, prompts_per_step=len(rows))
    assert batch["reward"].tolist() == [0] * len(rows)


def test_an_earlier_transform_may_write_the_tests(reward):
    class WriteTests(Transform):
        out_keys = (("info", "tests"),)

        def on_reset(self, episode):
            episode["info"]["tests"] = ASSERTION

    (batch,) = Collector(ChatEnv(["Double it."], [WriteTests(), reward]), ScriptedSampler(CORRECT), group_size=1)
    assert batch["reward"].tolist() == [1]


def test_data_keeps_its_type_and_value_across_the_sandboxes(reward):
    tests = """
import collections, datetime, decimal, fractions, numpy
values = [
    None, True, 10**5000, -0.0, float('inf'), 'é\\ud800', b'\\xff', bytearray(2), 1j, (1, [2]), {1}, frozenset({(1,)}),
    {(1, 2): {'record': 1}}, range(3), int, ValueError, collections.Counter('aab'), collections.OrderedDict(a=1),
    collections.defaultdict(list, a=[1]), collections.deque([1], 2), datetime.date(2020, 1, 2), datetime.timedelta(1),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), decimal.Decimal('1.10'), fractions.Fraction(1, 3),
    numpy.float32(1.5), numpy.bool_(True),
]
for value in values:
    result = identity(value)
    assert type(result) is type(value) and result == value
assert identity(collections.namedtuple('Point', 'x y')(1, 2)).y == 2
assert identity(numpy.eye(2, dtype='int8')).tobytes() == bytes([1, 0, 0, 1])
"""
    assert score_completions(reward, ["def identity(value): return value"], tests=tests) == [1]


VECTOR = """
class Vector:
    def __init__(self, *items): self.items = list(items)
    def __eq__(self, other): return self.items == other.items
    def __mul__(self, factor): return Vector(*(factor * item for item in self.items))
    def __contains__(self, item): return item in self.items
    def __len__(self): return len(self.items)
    def __getitem__(self, index): return self.items[index]
    def append(self, item):
        self.items.append(item)
        return self
"""
LINKED_LIST_TESTS = """
class Node:
    def __init__(self, value, next): self.value, self.next = value, next
head = None
for value in range(3000):
    head = Node(value, head)
last = reverse(head)
assert last.value == 0 and last.next.value == 1 and head.next is None and type(last) is Node
"""
GRAPH = "class Graph:\n    def __init__(self): self.d = {'b': []}\n    def get(self, key): return self.d[key]"
POP = "def pop(xs): return xs.pop()"
REVERSE = """
def reverse(node, previous=None):
    while node:
        node.next, previous, node = previous, node, node.next
    return previous
"""


@pytest.mark.parametrize(
    ("solution", "tests"),
    [
        (VECTOR, "v = Vector(1)\nassert v.append(2) is v and len(v) == 2 and v[1] == 2 and list(v) == [1, 2]"),
        (VECTOR, "v = Vector(1) * 2 * 3\nassert v == Vector(6) != Vector(1) and 6 in v and isinstance(v, Vector)"),
        (VECTOR, "v = Vector()\nv.items = [4]\nassert v[0] == 4"),
        (REVERSE, LINKED_LIST_TESTS),
        ("def count(n): yield from range(n)", "assert list(count(3)) == [0, 1, 2] and 2 in count(3)"),
        ("def apply(f, g, xs): return [g(f(x)) for x in xs]", "assert apply(lambda x: -x, abs, iter([1])) == [1]"),
        ("def sort(xs): xs.sort()", "xs = [2, 1]\nsort(xs)\nassert [1, 2] == xs"),
        ("def pop(xs): return xs.pop()", "xs = [2, 1]\nassert pop(xs) == 1\nassert xs == [2]"),
        (POP, "xs = [1, 1, 2]\nassert pop(xs) == 2\nassert len(xs) == 2"),
        (POP, ["xs = [1, 1, 2]\nassert pop(xs) == 2", "assert 2 not in xs"]),
        (POP, "xs = [1, 2]\nassert pop(xs) == 2\nassert pop(xs) == 1"),
        (POP, "xs = [1, 2]\ntop = pop(xs)\nassert sum(xs) == 1 and top not in xs"),
        (POP, "xs = [2, 1, 0, 2]\ncount = pop(xs)\nassert sorted(xs[:count]) == [1, 2]"),
        ("def same(xs): return xs", "xs = [1]\nassert same(xs) is xs"),
        (GRAPH, "g = Graph()\ng.d['a'] = 1\ng.d['b'].append(2)\nassert g.get('a') == 1 and g.get('b') == [2]"),
        (GRAPH, "g = Graph()\nd = g.d\nassert g.get('b') == []\nd['a'] = 1\nassert g.get('a') == 1"),
        ("CACHE = {}\ndef get(key): return CACHE[key]", "CACHE['a'] = 1\nassert get('a') == 1"),
        (
            "def greet(): print('Hi', input('Name?'))",
            "from unittest.mock import patch\n"
            "with patch('builtins.input', return_value='Al'), patch('builtins.print') as mock:\n    greet()\n"
            "mock.assert_called_once_with('Hi', 'Al')\ngreet_count = mock.call_count\nassert greet_count == 1",
        ),
        (
            "import random\ndef sample(): return random.random()",
            "from random import random, seed\nseed(0)\nvalues = [sample(), sample()]\nseed(0)\n"
            "assert values == [random(), random()]",
        ),
        (
            "import numpy\ndef sample(): return numpy.random.rand()",
            "np.random.seed(0)\nassert sample() == np.random.RandomState(0).rand()",
        ),
        (
            "def build(n): return Node(n, build(n - 1)) if n else None",
            "class Node:\n    def __init__(self, value: int = 0, next=None): self.value, self.next = value, next\n"
            "head = build(2)\nassert type(head) is Node and head.next.value == 1",
        ),
        (
            "def flip(p): return Point(p.y, p.x)",
            "from dataclasses import dataclass\n@dataclass\nclass Point:\n    x: int\n    y: int = 0\n"
            "assert flip(Point(2)) == Point(0, 2)",
        ),
        ("def get_suffix(path): return path.suffix", "assert get_suffix(pathlib.Path('a.txt')) == '.txt'"),
        ("def Area(r): return 3.1416 * r * r", "assert abs(Area(3) - 28.27) < 0.01"),
        ("class Even:\n    __contains__ = lambda self, x: x % 2 == 0", "assert 2 in Even() and 3 not in Even()"),
        ("def gcd(a, b): return 0\ndef one(): return 1", "value = gcd(4, 6)\nassert value == 0 and one() == 1"),
        ("def keys(d): return d.keys()", "assert keys({1: 2}) == {1}"),
        ("import enum\nclass Color(enum.IntEnum):\n    RED = 1", "assert Color(1) is Color.RED == 1"),
        ("async def fetch(x): return x", "import asyncio\nassert asyncio.run(fetch(1)) == 1"),
        ("total = 0\ndef add(x):\n    global total\n    total += x", "assert total == 0\nadd(2)\nassert total == 2"),
        (
            "def greet(): print('hi')",
            "def test_greet(capsys):\n    greet()\n    assert capsys.readouterr().out == 'hi\\n'",
        ),
        (
            "class Empty(KeyError): pass\ndef pop(): raise Empty('no items')",
            "import pytest\nfor cls in Empty, KeyError:\n    with pytest.raises(cls, match='no items'):\n        pop()",
        ),
    ],
)
def test_classes_callbacks_mutation_and_exceptions_work(reward, solution, tests):
    assert score_completions(reward, [solution, "pass"], tests=tests) == [1, 0]


def test_a_mutated_argument_fails_a_test_that_forbids_mutation(reward):
    tests = "xs = [2, 1]\nassert order(xs) == [1, 2]\nassert xs == [2, 1]"
    completions = ["def order(xs): return sorted(xs)", "def order(xs):\n    xs.sort()\n    return xs"]
    assert score_completions(reward, completions, tests=tests) == [1, 0]


def test_programs_are_graded_on_their_standard_output():
    expected_scores = {
        ADD_SOURCE: 1,
        add_fence(ADD_SOURCE) + add_fence("2 5", "") + add_fence("7", ""): 1,
        f"import sys\nif __name__ == '__main__':\n    print('debug', file=sys.stderr)\n    {ADD_SOURCE}\n    exit()": 1,
        f"import threading\nthreading.Thread(target=lambda: {ADD_SOURCE}).start()": 1,
        "import numpy\nprint(numpy.loadtxt(open(0), int).sum(), end=' ')": 1,
        "print(7)": 0.5,
        f"{ADD_SOURCE}\nraise ValueError": 0,
        "while True: print(7)": 0,
    }
    scores = score_completions(CodeReward(partial=True, timeout=60), list(expected_scores), tests=STDIO)
    assert scores == list(expected_scores.values())


@pytest.mark.parametrize(
    "trailing_block",
    [
        "input: 2 5\noutput: 7",
        "input: 5\nprint: 7",
        "python sol.py < input.txt",
        "$ python sol.py < /dev/stdin",
        ">>> print(input())\n2 5",
        "read a, b with input()\nprint(a + b)",
        "a, b = map(int, input().split())",
    ],
)
def test_an_example_after_a_program_is_not_selected(trailing_block):
    assert extract_program(add_fence(ADD_SOURCE) + add_fence(trailing_block, "")).strip() == ADD_SOURCE


def test_an_untagged_program_replaces_an_earlier_one():
    assert extract_program(add_fence("print(input())") + add_fence(ADD_SOURCE, "")).strip() == ADD_SOURCE


def test_a_signature_after_a_function_body_is_not_selected():
    response = add_fence("    return 2 * x") + add_fence("def solve(x) -> int", "")
    assert extract_solution(response, {"solve"}, "def solve(x):") == "def solve(x):\n    return 2 * x"


def test_an_expected_output_may_exceed_max_output(reward):
    text = "12345\n" * 100_000
    tests = {"inputs": [text], "outputs": [text]}
    assert score_completions(reward, ["print(open(0).read())"], tests=tests) == [1]


def test_exceeding_the_rows_time_limit_is_a_wrong_answer(reward):
    sleep = "import time\ntime.sleep(2)\n"
    assert score_completions(reward, [sleep + ADD_SOURCE], tests=STDIO | {"time_limit": 0.5}) == [0]
    completions = [sleep + CORRECT, "import time\ndef solve(x): return time.sleep(2) or 6"]
    assert score_completions(reward, completions, tests=ASSERTION, time_limit=0.5) == [0, 0]


def test_cancellation_ends_both_sandboxes(reward, monkeypatch):
    processes = []
    start_sandbox = Sandbox.start

    async def record_start(sandbox):
        await start_sandbox(sandbox)
        processes.append(sandbox._process)

    async def cancel_grading():
        task = asyncio.create_task(
            reward.call_function({"final_responses": ["while True: pass"], "tests": [ASSERTION]}, 1)
        )
        while len(processes) < 2 and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(Sandbox, "start", record_start)
    asyncio.run(cancel_grading())
    assert [process.poll() is not None for process in processes] == [True, True]
