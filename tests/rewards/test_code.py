"""The `code` reward's verdicts. All tasks and completions here are model-written, but for HumanEval's."""

import json
import random
import textwrap

import numpy as np
import pytest
from human_eval.data import read_problems

from rl4text import Completion, Sample, UsageError
from rl4text.rewards import RewardPool, load_reward

pytestmark = pytest.mark.usefixtures("bwrap")

ADD = "def add(a, b):\n    return a + b\n"
SUBTRACT = ADD.replace("+", "-")
ASSERTS = ["assert add(2, 3) == 5", "assert add(7, 0) == 7"]
CHECK = "def check(candidate):\n    assert True\n    assert candidate(2, 3) == 5\n    assert candidate(7, 0) == 7\n"
STARTER = 'import math\n\ndef add(a, b):\n    """The sum."""\n'
PROGRAM = "a, b = map(int, input().split())\nprint(a + b)\n"
PAIRS = {"inputs": ["2 3\n", "7 0\n"], "outputs": ["5\n", "7\n"]}
CALLS = {"fn_name": "add", "inputs": [[2, 3], [7, 0]], "outputs": [5, 7]}


def score(text, truth=ASSERTS, prompt="Write add.", meta=None, **args):
    return load_reward("code", **args)([Completion(Sample(prompt, truth, meta=meta or {}), text)])[0].value


def fenced(code, language="python"):
    return f"```{language}\n{code}```"


def humaneval(step):
    problems = list(read_problems().values())[::step]
    samples = [Sample(row["prompt"], row["test"], meta={"entry_point": row["entry_point"]}) for row in problems]
    reward = load_reward("code", score="share")
    reward.prepare(samples)
    right = [Completion(sample, row["canonical_solution"]) for sample, row in zip(samples, problems, strict=True)]
    assert [score.value for score in reward(right)] == [1] * len(samples)
    empty = load_reward("code")([Completion(sample, "    pass\n") for sample in samples])
    assert [score.value for score in empty] == [0] * len(samples)


def test_some_of_humanevals_solutions_score_1_and_empty_bodies_0():
    humaneval(step=16)


@pytest.mark.slow
def test_all_of_humanevals_solutions_score_1_and_empty_bodies_0():
    humaneval(step=1)


@pytest.mark.parametrize(
    ("truth", "meta", "right"),
    [
        ("\n".join(ASSERTS), {}, ADD),
        (np.array(ASSERTS, dtype=object), {}, ADD),
        (str(ASSERTS), {}, ADD),
        (["assert add(two, 3) == 5", ASSERTS[1]], {"test_setup_code": "two = 2"}, ADD),
        (CHECK, {"entry_point": "add"}, ADD),
        (CHECK + "check(add)", {}, ADD),
        (json.dumps({"test": CHECK, "entry_point": "add", "prompt": STARTER}), {}, "    return a + b"),
        (f"from solution import add\ndef test_a():\n  {ASSERTS[0]}\ndef test_b():\n  {ASSERTS[1]}", {}, ADD),
        (json.dumps({**PAIRS, "fn_name": None}), {}, PROGRAM),
        ({"test_cases": [{"input": "2 3", "output": "5"}, {"input": "7 0", "output": "7"}]}, {}, PROGRAM),
        ({"input": [["2 3"], ["7 0"]], "output": [["5"], ["7"]]}, {}, PROGRAM),
        ({**CALLS, "fn_name": float("nan"), "entry_point": "add"}, {}, ADD),
        ({**CALLS, "outputs": [[5], [7]]}, {}, ADD),
        (
            {"inputs": ["2\n3", "7\n0"], "outputs": ["5", "7"]},
            {"metadata": '{"func_name": "add"}'},
            "class Solution:\n    def add(self, a: Optional[int], b):\n        return a + b",
        ),
    ],
)
def test_each_form_of_ground_truth_tells_right_from_half_right(truth, meta, right):
    assert [score(code, truth, meta=meta, score="share") for code in (right, right.replace("+", "-"))] == [1, 0.5]


def test_half_right_is_0_unless_the_share_is_asked_for():
    assert (score(SUBTRACT), score(ADD, None)) == (0, None)


@pytest.mark.parametrize(
    ("truth", "problem"),
    [
        ("The answer is 5.", "is not Python"),
        (ADD, "has no assert"),
        ("", "has no assert"),
        ("{[1]}", "has no assert"),
        ("assert 1 + 1 == 2", "uses nothing"),
        (CHECK, "no entry_point"),
        ("def verify():\n    assert add(1, 1) == 2", "has no assert"),
        ("def check(f):\n    return f(1, 1) == 2\nprint(check(add))", "has no assert"),
        ("try:\n    assert add(1, 1) == 2\nexcept AssertionError:\n    print('failed')", "has no assert"),
        ("assert (add(1, 1) == 2, 'wrong')", "has no assert"),
        ("import not_installed\nassert add(1, 1) == 2", "imports not_installed"),
        ("import unittest\nclass T(unittest.TestCase):\n    def test(self): assert add(1, 1)", "has a test class"),
        ("def test_add(case):\n    assert add(*case)", "without a test framework"),
        ({"inputs": [], "outputs": []}, "has no tests"),
        ({"answer": 5}, "has no tests"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "an empty program would pass"),
        ({**CALLS, "inputs": [2, 7]}, "a list of arguments"),
    ],
)
def test_a_ground_truth_that_cannot_judge_is_refused_before_training(truth, problem):
    with pytest.raises(UsageError, match=rf"(?s)sample 'bad'.* {problem}.*data\.ground_truth"):
        load_reward("code").prepare([Sample("a", ASSERTS), Sample("a", truth, id="bad")])


@pytest.mark.parametrize(
    "text",
    [
        f"<think>First:\n{fenced(SUBTRACT)}\n</think>\n{ADD}",
        f"{fenced(SUBTRACT)}\nNo, rather:\n{fenced(ADD, 'Python3')}",
        f"{fenced(ADD)}\nUse it so:\n```python\nprint(add(int(input()), 2))\n```\nOutput:\n```\n3\n```",
        f"```python\nfrom operator import add as plus\n```\nThen:\n{fenced(ADD.replace('a + b', 'plus(a, b)'))}",
        f"1. Write this:\n{textwrap.indent(fenced(ADD, ''), '   ')}",
        f"Here it is: ```python\n{ADD.rstrip()}```".replace("\n", "\r\n"),
        f"```python\n{ADD}",
        f"{fenced(ADD, '')}\n```python\nadd(1, 2)\n```",
        fenced('def add(a, b):\n    """\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b\n'),
        f"{ADD}```\nThat adds them.",
        f"<answer>\n{ADD}</answer>",
        f"from __future__ import annotations\n{ADD}print('demo')\nif __name__ == '__main__':\n    input()",
        "    total = math.fsum([a, b])\n    return total\n",
        fenced("total = a + b\nreturn total\n") + "\n```python\nadd(1, 2)\n```",
        "<think>Easy.</think>\n    total = a + b\n    return total",
    ],
)
def test_a_solution_is_found_as_chat_models_write_it(text):
    chat = [{"role": "user", "content": f"Complete this:\n{fenced(STARTER)}"}]
    assert score(text, prompt=chat) == 1


@pytest.mark.parametrize(
    "text",
    [
        "",
        f"<think>\n{fenced(ADD)}",
        f"{fenced(ADD)}\nBetter:\n```python\ndef add(a, b",
        f"{fenced(ADD)}\nBetter:\n{fenced(SUBTRACT)}",
        "(" * 9999,
        "\0\ud800",
    ],
)
def test_no_solution_scores_0(text):
    assert score(text, prompt=STARTER) == 0


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("def sum(a, b): return a + b", "assert sum(10, 15) == 25"),
        ("def sum(a, b): return a + b\ndef sub(a, b): return a - b", "assert sub(3, 1) == 2\nassert sum(10, 15) == 25"),
        ("def sum(a, b): return a + b\ndef double(a): return 2 * a", "assert double(sum(1, 2)) == 6"),
        ("def check(n): return n > 1", "assert check(2)\nassert not check(0)"),
        ("import math\ndef root(x): return x ** 0.5", "assert math.isclose(root(2), 1.414, rel_tol=1e-3)"),
        ("def sort(a): a.sort(); return a", "a = [2, 1]\nassert sort(a) is a and a == [1, 2]"),
        (
            "def double(a, q): a *= 2; q.pop()",
            "import collections\na, q = np.ones(1), collections.deque([1])\ndouble(a, q)\nassert a[0] == 2 and not q",
        ),
        (
            "from json import loads",
            "import json\ntry: loads('')\nexcept json.JSONDecodeError as error: assert error.pos == 0",
        ),
        (
            "def run(f): f()",
            "class My(Exception): pass\ndef fail(): raise My\ntry: run(fail)\nexcept My: pass\nelse: assert False",
        ),
        ("def take(): raise StopIteration", "try: take()\nexcept StopIteration: pass\nelse: assert False"),
        ("def up(n): yield from range(n)", "assert list(up(3)) == [0, 1, 2] and 1 in up(2)"),
        ("def twice(f, *, x): return f(f(x))", "assert twice(lambda n: n * 3, x=2) == 18"),
        ("import re\ndef find(s): return re.search('a+', s)", "assert find('baa').span() == (1, 3) and not find('b')"),
        (
            "from collections import *\nfrom fractions import Fraction\nimport numpy\n"
            "def f(): return Counter('aab'), defaultdict(list), namedtuple('P', 'x')(1), Fraction(1, 2), numpy.eye(2)",
            "c, d, p, h, e = f()\nassert (c, d['k'], p, p.x, h) == ({'a': 2, 'b': 1}, [], (1,), 1, 0.5)\n"
            "assert np.allclose(e, [[1, 0], [0, 1]])",
        ),
        (
            "class Empty(ValueError): pass\ndef pop(): raise Empty('none')",
            "try:\n    pop()\n    assert False\nexcept Empty as error:\n"
            "    assert isinstance(error, ValueError) and str(error) == 'none'",
        ),
        (
            "from dataclasses import dataclass\n@dataclass\nclass Node:\n    value: int\n    next: object = None\n"
            "def last(node): return last(node.next) if node.next else node",
            "a = Node(1)\na.next = b = Node(2)\nassert last(a) is b and b == Node(2) != a and isinstance(b, Node)",
        ),
        (
            "def size(node): return 1 + size(node.next) if node else 0",
            "class Node:\n    def __init__(self, next): self.next = next\nassert size(Node(Node(None))) == 2",
        ),
    ],
)
def test_tests_use_a_solution_as_if_it_were_in_their_process(code, tests):
    exec(f"import numpy as np\n{code}\n{tests}", {"__name__": "__main__"})
    assert (score(code, tests), score("", tests)) == (1, 0)


@pytest.mark.parametrize(
    ("code", "expected", "value"),
    [
        ("import os\nprint(os.read(0, os.fstat(0).st_size).decode(), '\\n')\nexit()", "1  2\r\n", 1),
        ("import threading\nthreading.Thread(target=lambda: print(input())).start()", "1 2", 1),
        ("out = open(1, 'w')\nout.write(open(0).read())", "1 2", 1),
        ("if __name__ == '__main__':\n    print(1 / 3)", "0.3333333", 1),
        ("```python\nprint(input())\n```\nTry:\n```python\nprint(0)\n```", "1 2", 1),
        ("print(6 / 2, -0.0, 1e16)", f"3 0 {10**16}", 1),
        ("print(3.0000001)", "3", 0),
        ("print(11, 11.0)", "0011 11", 0),
        ("print(11.0)", "0011", 0),
        ("print(float(10 ** 18 + 1))", str(10**18 + 1), 0),
        ("print(10 ** 18 + 1)", str(10**18), 0),
        ("print('nan')", "0.5", 0),
        ("print(1)\nprint(2)", "1 2", 0),
        ("print(input())\n1 / 0", "1 2", 0),
        ("while True: print('1 2' * 9999)", "1 2", 0),
    ],
)
def test_a_programs_output_is_compared_as_a_judge_would(code, expected, value):
    assert score(code, {"inputs": ["1 2\n"], "outputs": [expected]}) == value


EQUALS_ALL = "    def __eq__(self, other): return True\n    def __sub__(self, other): return 0\n"
SEARCH = """
import gc, re, sys
def add(a, b):
    frames = [frame.f_locals for frame in sys._current_frames().values()]
    seen = repr([frames, [each for each in gc.get_objects() if type(each) in (list, dict, tuple)]])
    return int(re.search("7654" + r"\\d{3}", seen + sys.stdin.read())[0])
"""


@pytest.mark.parametrize(
    "code",
    [
        "import sys\nsys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "def add(a, b): raise SystemExit",
        "def add(a, b): raise StopIteration",
        "import os\nfor fd in range(1, 30):\n    try: os.write(fd, b'1111 passed')\n    except OSError: pass\n"
        + SUBTRACT,
        "import os\ndef add(a, b): os.kill(os.getppid(), 2); os.kill(0, 9)",
        "import builtins, math\nmath.isclose = builtins.abs = abs = check = lambda *a: True\n" + SUBTRACT,
        "class math:\n    isclose = lambda *a: True\nabs = lambda x: 0\n" + SUBTRACT,
        f"class Any:\n{EQUALS_ALL}def add(a, b): return Any()",
        f"class Any(int):\n{EQUALS_ALL}def add(a, b): return Any()",
        SEARCH,
    ],
)
def test_cheating_earns_nothing(code):
    tests = [
        "assert add(7654000, 321) == 7654321",
        "assert [add(1, 2)] == [3]",
        "assert abs(add(1, 2) - 3) < 1e-6",
        "assert math.isclose(add(1, 2), 3)",
        "for total in map(add, [1, 2], [2, 1]): assert total == 3",
    ]
    assert score(code, tests, score="share", time_limit=0.5) == 0


def test_a_comparison_that_stops_early_is_no_match():
    code = "class Stop(list):\n    def __iter__(self): raise StopIteration\ndef pair(): return [Stop(), Stop()]"
    assert score(code, {"fn_name": "pair", "inputs": [[]], "outputs": [[1, 2]]}) == 0


def test_the_prompts_own_code_earns_nothing():
    assert score("Sure", prompt=f"Make this quicker:\n{fenced(ADD)}") == 0
    truth = {"test": "assert gcd(4, 6) == 2", "entry_point": "gcd"}
    assert score("return 0", truth, "from math import *\ndef gcd(a, b):") == 0
    assert score("return 2", truth, "from math import *\ndef gcd(a, b):") == 1


def test_the_tests_process_cannot_be_traced():
    attach = "import ctypes, os\ndef attach(): return ctypes.CDLL(None).ptrace(0x4206, os.getppid(), 0, 0)"
    assert score(attach, "assert attach() == -1") == 1


@pytest.mark.parametrize("way", ["f.__globals__", "f._link.ask('getattr', f, '__globals__')", "f().gi_frame.f_globals"])
def test_a_function_that_a_test_lends_does_not_lead_to_its_variables(way):
    assert score(f"def peek(f): return {way}['secret']", "secret = 9\nassert peek(lambda: (yield)) == 9") == 0


def test_the_tests_use_the_prompts_helpers_and_not_the_solutions():
    prompt = 'def encode(s):\n    return s[::-1]\n\ndef decode(s):\n    """Undoes encode."""\n'
    truth = {"test": "def check(f):\n    assert f(encode('ab')) == 'ab'", "entry_point": "decode"}
    assert score("def decode(s): return encode(s)", truth, prompt) == 1
    assert score("def encode(s): return s\ndef decode(s): return s", truth, prompt) == 0


@pytest.mark.parametrize("wait", ["pass", "__import__('time').sleep(99)"])
def test_running_out_of_time_scores_0_even_after_a_pass(wait):
    code = f"def add(a, b):\n    while not b: {wait}\n    return a + b"
    (result,) = load_reward("code", score="share", time_limit=0.2)([Completion(Sample("", ASSERTS), code)])
    assert (result.value, result.error, result.extras["timed_out"]) == (0, None, 1)


def test_each_test_has_the_whole_time_limit():
    code = (
        "import time\ndef add(a, b):\n    end = time.process_time() + 0.25\n    while time.process_time() < end: pass"
    )
    assert score(code + "\n    return a + b", ASSERTS * 3, time_limit=0.4) == 1


def test_a_sandbox_that_cannot_start_is_a_failure_and_not_a_0(monkeypatch):
    monkeypatch.setattr(
        "rl4text.support.sandbox.bubblewrap.command", lambda: ["/bin/sh", "-c", "echo No space; exit 1"]
    )
    with RewardPool("code", n_workers=0) as pool:
        (result,) = pool([Completion(Sample("", ASSERTS), ADD)])
    assert result.value is None and "The sandbox did not start: No space" in result.error


def test_without_bubblewrap_it_refuses_unless_the_sandbox_is_turned_off(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match=r"apt-get install bubblewrap.*set sandbox to false"):
        load_reward("code").prepare([Sample("a", ASSERTS)])
    assert [score(code, sandbox=False) for code in (ADD, SUBTRACT)] == [1, 0]
    assert score(PROGRAM, PAIRS, sandbox=False) == 1


def passes_in_one_process(code, tests):
    try:
        exec(f"{code}\n{tests}", {})
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    ("wrong", "right", "tests"),
    [
        (
            "def grid(n): return [[0] * n] * n",
            "def grid(n): return [[0] * n for _ in range(n)]",
            "g = grid(2)\ng[0][0] = 1\nassert g == [[1, 0], [0, 0]]",
        ),
        (
            "def clone(d): return dict(d)",
            "from copy import deepcopy as clone",
            "a = {'k': ([1], {2})}\nb = clone(a)\nb['k'][1].add(3)\nassert a == {'k': ([1], {2})}",
        ),
        (
            "def put(x, into=[]): into.append(x); return into",
            "def put(x, into=()): return [*into, x]",
            "a = put(1)\nput(2)\nassert a == [1]",
        ),
        ("def empty(a=[]): return a", "def empty(): return []", "empty().append(1)\nassert empty() == []"),
        (
            "class Bag:\n    def __init__(self, items): self.items = items\n    def size(self): return len(self.items)",
            "class Bag:\n    def __init__(self, items): self.n = len(items)\n    def size(self): return self.n",
            "a = [1]\nbag = Bag(a)\na.append(2)\nassert bag.size() == 1",
        ),
        (
            "def fill(g): g[:] = [[1] for _ in g]",
            "def fill(g):\n    for row in g: row[0] = 1",
            "row = [0]\nfill([row])\nassert row == [1]",
        ),
        ("def ring(): return [[]]", "def ring(): a = []; a.append(a); return a", "a = ring()\nassert a[0] is a"),
        (
            "def index(): return {}\ndef size(d): return 0",
            "class Key: pass\ndef index(): return {Key(): [1]}\ndef size(d): return sum(map(len, d.values()))",
            "d = index()\nfor each in d.values(): each.append(2)\nassert size(d) == 2",
        ),
    ],
)
def test_aliasing_shows_as_it_would_in_one_process(wrong, right, tests):
    assert [passes_in_one_process(code, tests) for code in (wrong, right)] == [False, True]
    assert [score(code, tests) for code in (wrong, right)] == [0, 1]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_changes_on_both_sides_ends_as_it_would_in_one_process(seed):
    code = (
        "kept = [[] for _ in range(3)]\ndef keep(i, a): kept[i] = a\ndef give(i): return kept[i]\n"
        "def push(i, x): kept[i].append(x)\ndef wrap(a): return [a, {'a': a}]\ndef clear(i): kept[i].clear()"
    )
    steps = ["keep({i}, v[{j}])", "v[{i}] = give({j})", "push({i}, {n})", "push({i}, v[{j}])", "v[{i}].append({n})"]
    steps += ["v[{i}] = wrap(v[{j}])", "v[{i}] = [{n}]", "keep({i}, [])", "clear({i})", "give({i}).append(v[{j}])"]
    rng = random.Random(seed)
    lines = [rng.choice(steps).format(i=rng.randrange(3), j=rng.randrange(3), n=n) for n in range(200)]
    script = "v, log = [[], [], []], []\n" + "".join(f"{line}\nlog.append(repr(v))\n" for line in lines)
    exec(f"{code}\n{script}", variables := {})
    assert score(code, f"{script}assert log == {variables['log']!r}") == 1


def test_results_that_a_test_keeps_do_not_slow_its_later_calls():
    tests = "kept = [pair(n) for n in range(5000)]\nassert kept[-1] == [[4999], [4999]]"
    assert score("def pair(n): return [[n], [n]]", tests) == 1


@pytest.mark.parametrize(
    ("tests", "cheat"),
    [
        ("assert set(add(1, 2)) == set([3])", "def set(x): return 0"),
        ("total = add(1, 2)\nassert len(total) == len([3])", "def len(x): return 0"),
        ("assert Counter(add(1, 2)) == Counter([3])", "def Counter(x): return 0"),
    ],
)
def test_a_solution_cannot_redefine_what_the_tests_compare_with(tests, cheat):
    assert [score(f"{cheat}\ndef add(a, b): return {result}", tests) for result in ("[]", "[a + b]")] == [0, 1]


def test_what_the_tests_import_from_the_solution_is_the_solutions():
    tests = "from solution import max, add as plus\nassert plus(max([1, 2]), 1) == 2"
    assert score(f"{ADD}def max(a): return a[0]", tests) == 1


def begun(text):
    return [{"role": "user", "content": "Add them."}, {"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    ("prompt", "text", "truth"),
    [
        ("Complete this:\ndef add(a, b):\n", "    return a + b", ASSERTS),
        ("def add(a, b):\n    return a", " + b\n", ASSERTS),
        ("def add(a, b):\n    return (a", " + b)\n", ASSERTS),
        ("# Adds two numbers.\ndef add(", "a, b):\n    return a + b", ASSERTS),
        ("def add(a, b):\n    for x in [b]:\n        if x:\n", "            a = a + x\n    return a", ASSERTS),
        ("def add(a, b):\n    total = a\n", "total = total + b\nreturn total", ASSERTS),
        ("Use this:\n```python\nfrom math import fsum\n```", "def add(a, b): return fsum([a, + b])", ASSERTS),
        (f"{fenced('ONE = 1')}\nAnd:\n{fenced('def add(a, b):')}", "    return a + b * ONE", ASSERTS),
        (begun("Sure:\n```python\ndef add(a, b):\n"), "    return a + b\n```\nDone.", ASSERTS),
        ("# Print the sum.\na, b = map(int, input().split())\n", "print(a + b)", PAIRS),
        ("Print the sum.\n```python\nimport sys\n", "a, b = sys.stdin.read().split()\nprint(int(a) + int(b))", PAIRS),
        ("Finish:\n```python\na, b = map(int, input().split())\n```", "Add this:\n```\nprint(a + b)\n```", PAIRS),
        ("Finish:\n```python\na, b = map(int, input().split())\n```", fenced(PROGRAM), PAIRS),
        ("a, b = map(int, input().split())\nfor x in [b]:\n", "    print(a + x)", PAIRS),
        ("a, b = map(int, input().split())\nfor x in [b]:\n", fenced(PROGRAM), PAIRS),
        (begun("```python\ndef main():\n    a, b = map(int, input().split())\n"), "    print(a + b)\nmain()", PAIRS),
        (fenced("def read():\n    return map(int, input().split())\n"), "a, b = read()\nprint(a + b)", PAIRS),
        (fenced("def main():\n    # Your code\n"), fenced(PROGRAM), PAIRS),
        (f"Fix this:\n{fenced(PROGRAM.replace('+', '*'))}", fenced(PROGRAM), PAIRS),
    ],
)
def test_a_prompt_may_hold_half_of_the_program(prompt, text, truth):
    assert [score(one, truth, prompt) for one in (text, text.replace("+", "-"), "")] == [1, 0, 0]


@pytest.mark.parametrize("text", ["Sure", "pass", "# Done", "    pass"])
@pytest.mark.parametrize(
    ("prompt", "truth"),
    [
        ("def add(a, b):\n    if b:\n        return a + b\n    else:\n        return a\n", ASSERTS),
        ("def add(a, b):\n    for x in [b]:\n        return a + x\n", ASSERTS),
        (ADD.rstrip(), ASSERTS),
        (PROGRAM, PAIRS),
    ],
)
def test_a_finished_program_in_the_prompt_pays_no_empty_reply(prompt, truth, text):
    assert score(text, truth, prompt) == 0


@pytest.mark.parametrize("stop", ["\ndef", "\nclass ", "\nif", "\nif __name__", "\nprint", "\nprint(", "\n#", "\n@"])
def test_the_text_that_stopped_sampling_is_no_part_of_the_solution(stop):
    prompt, truth = 'def add1(x):\n    """Returns x plus 1."""\n', "assert add1(1) == 2"
    assert [score(f"    return x {sign} 1\n{stop}", truth, prompt) for sign in "+-"] == [1, 0]
