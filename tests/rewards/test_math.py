import json
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl4text import Completion, Sample, Score, UsageError
from rl4text.rewards import RewardError, RewardPool, load_reward
from rl4text.rewards.builtin import _equality, _symbolic
from rl4text.rewards.builtin._answers import find_marked
from rl4text.rewards.builtin._numbers import read_number, undecorated

TOWER = r"\boxed{9^{9^{9^9}}}"
ENDLESS = Completion(Sample("Q", "(x+y+z+2)^{9999}"), r"\boxed{(x+y+z+1)^{9999}}")


def score(text, truth, tool_calls=0, **args):
    return load_reward("math", **args)([Completion(Sample("Q", truth), text, tool_calls=tool_calls)])[0]


@pytest.fixture
def no_math_verify(monkeypatch):
    monkeypatch.setattr(
        _equality, "equivalent", lambda *question, **_: pytest.fail(f"math-verify was asked {question}")
    )


def test_every_gsm8k_label_is_reproduced_without_math_verify(shared_data, no_math_verify):
    rows = [json.loads(line) for line in (shared_data / "gsm8k/model_solutions.jsonl").read_text().splitlines()]
    solutions = [(row, solution) for row in rows for solution in row.values() if isinstance(solution, dict)]
    completions = [Completion(Sample(row["question"], row["ground_truth"]), one["solution"]) for row, one in solutions]
    scores = load_reward("math", marker="A:")(completions)
    assert len(scores) == 2640
    assert [score.value for score in scores] == [solution["is_correct"] for _, solution in solutions]


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        (r"\boxed{12}, so \boxed{12}", 12),
        ("#### **73**", "73"),
        ("#### 1,200", 1200),
        ("#### $5.00", 5),
        ("#### 42\n" + "And 7 more. " * 40, 42),
        ("#### 42 " + "blah " * 80, 42),
        ("#### 42, then 400 more characters", 42),
        ("#### 42" + "x" * 400, 42),
        ("#### 42 " + "x " * 200, 42),
        ("#### 42 [SEP]", 42),
        ("#### 42 Question: Tom has 3 apples or 4", 42),
        ("#### 42. Job 7 is next", 42),
        ("#### 18 dollars a day.", 18.0),
        ("#### -$3", -3),
        ("#### 1.8 billion", "1,800,000,000"),
        ("#### 1e-7", 0.0000001),
        ("#### 50%", 0.5),
        ("#### 50", r"50\%"),
        ("#### 0", 0),
        ("<answer>\n The answer is 42.\n</answer>", 42),
        (r"<answer>1 + 1 = \boxed{2}</answer>", 2),
        (r"\boxed{1}, no: \boxed{2}, or \boxed{3", 2),
        (r"\boxed{1}" + "\n#### 2", 2),
        (r"\boxed{5}" + "\n#### Step 3: check\nFine.", 5),
        ("#### 5\n#### Explanation\nIt is 2 + 3.", 5),
        ("#### The answer is 5\nThanks", 5),
        (r"\boxed{-\dfrac{3}{4}}", "-0.75"),
        (r"\boxed{10{,}000 \text{ feet}}", "10000"),
        (r"\boxed{90^\circ}", 90),
        (r"\boxed{\text{Monday}}", "monday"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        ("#### 7", "3 + 4 = 7 in all.\n#### 7"),
        ("#### 7", r"We add 3 and 4 to get $\boxed{7}$."),
        ("#### 7", "We add 3 and 4, so there are 7 apples."),
        ("#### 7", ["6", "7"]),
    ],
)
def test_plain_answers_are_right_without_math_verify(text, truth, no_math_verify):
    assert score(text, truth) == Score(1.0, extras={"accuracy": 1.0})


@pytest.mark.parametrize(
    ("answer", "truth", "right"),
    [
        (r"\frac{\sqrt{2}}{2}", r"$\frac{1}{\sqrt2}$", True),
        ("(x+1)^2", "x^2+2x+1", True),
        ("x = 5", 5, True),
        ("1024", "2^{10}", True),
        ("5 cm", 5, True),
        (r"2\frac{1}{2}", 2.5, True),
        ("1/2^{99}", "2^{-99}", True),
        (r"\left(1, \frac12\right)", "(1, 0.5)", True),
        (r"[0, \infty)", r"\left[0,\infty\right)", True),
        ("1/2^{99}", "1/2^{98}", False),
        ("2", "\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}", False),
        ("1/2^{99}", 0, False),
        ("0.333333", "1/3", False),
        ("100000000000000000001", 10**20, False),
        ("0.5%", "50%", False),
        ("2x", 2, False),
        (r"2\pi", 2, False),
        ("2 pi", 2, False),
        ("1/0", 1, False),
        ("3 or 4", 3, False),
        ("3 or 4", 4, False),
        ("3 apples or maybe 4", 3, False),
        ("3 hours 20 minutes", 3, False),
        ("3, 4", 3, False),
        ("1 2", 3, False),
        ("1, 2, 3", 123, False),
        ("It is not 3", 3, False),
        ("listen", "silent", False),
        ("9" * 5000, "9" * 1000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_answers_are_compared_by_value(answer, truth, right):
    assert score(rf"\boxed{{{answer}}}", truth) == Score(right, extras={"accuracy": right})


def test_the_last_marker_counts_in_the_completion_and_the_ground_truth():
    assert score("Job A: 3 hours.\nA: 7", "Job A: 5 hours.\nA: 7", marker="A:").value == 1
    assert score("Job A: 3\nA: 7", "Job A: 3\nA: 8", marker="A:").value == 0
    assert score("**Answer:** 7", 7, marker="Answer:").value == 1


@pytest.mark.parametrize(
    "text", ["It was 5, then 6 and now 7", "7", "So we get $x = 7$ here.", "She has $5 and then $7."]
)
def test_an_unmarked_answer_counts_only_when_not_strict(text):
    assert (score(text, 7, missing=-1).value, score(text, 7, strict=False).value) == (-1, 1)


@pytest.mark.parametrize(
    ("text", "tool_calls", "value"),
    [
        (r"<answer>\boxed{7}</answer>", 3, 1),
        (r"<answer>\boxed{8}</answer>", 0, -0.5),
        (r"<answer>\boxed{8}</answer>", 2, -0.3),
        (r"<answer>\boxed{8}</answer>", 9, 0),
        (r"\boxed{7}", 0, -1),
        (r"<answer>\boxed{}</answer>", 0, -1),
    ],
)
def test_mindspeeds_settings(text, tool_calls, value):
    result = score(text, 7, tool_calls, wrong=-0.5, missing=-1, tool_bonus=0.1, require="<answer>.*</answer>")
    assert (result.value, result.extras) == (pytest.approx(value), {"accuracy": value == 1})


def test_a_markdown_heading_marks_no_answer():
    assert score("#### Adding the 2 numbers\nWe get 5.", 2, missing=-1).value == -1


def test_a_required_pattern_may_capture_the_answer():
    assert score("So.\nAnswer: 7", 7, require=r"Answer: *([^\n]+)").value == 1


def test_a_row_without_a_ground_truth_is_not_scored():
    assert score("#### 7", None) == Score(None)


def test_python_code_in_an_answer_is_not_run(tmp_path):
    assert score(f"#### __import__('os').mkdir('{tmp_path}/ran')", "x").value == 0
    assert not (tmp_path / "ran").exists()


def test_a_tower_of_powers_is_wrong_off_the_main_thread_without_waiting_for_the_limit():
    with ThreadPoolExecutor(2) as threads:
        scores = list(threads.map(lambda truth: score(TOWER, truth), [7, r"\sqrt2"]))
    assert scores == [Score(0.0, extras={"accuracy": 0.0})] * 2


def test_a_tower_of_powers_is_wrong_in_a_daemon_process():
    with multiprocessing.get_context("spawn").Pool(1) as daemons:
        assert daemons.apply(load_reward("math"), ([Completion(Sample("Q", 7), TOWER)],))[0].value == 0


def test_a_comparison_that_never_ends_is_wrong_and_the_next_one_works():
    [slow] = load_reward("math", time_limit=0.2)([ENDLESS])
    assert slow == Score(0.0, extras={"accuracy": 0.0, "timed_out": 1.0})
    assert score(r"\boxed{x+x}", "2x").value == 1


@pytest.fixture
def comparing():
    """The process that compares expressions."""
    _symbolic.warm_up()
    [process] = psutil.Process(_symbolic._helper(os.getpid())._process.pid).children()
    return process


def test_time_that_a_comparison_spends_without_the_cpu_does_not_count(comparing):
    done = threading.Event()

    def starve():
        while not done.wait(0.02):
            comparing.suspend()
            done.wait(0.5)
            comparing.resume()

    with ThreadPoolExecutor(1) as threads:
        threads.submit(starve)
        result = score(r"\boxed{(x+1)^2}", "x^2+2x+1", time_limit=0.4)
        done.set()
    assert result == Score(1.0, extras={"accuracy": 1.0})


def test_a_comparison_that_is_killed_fails_aloud(comparing):
    threading.Timer(0.2, comparing.kill).start()
    with pytest.raises(RewardError, match="killed"):
        load_reward("math", time_limit=60)([ENDLESS])


def test_the_pools_deadline_fails_aloud_and_leaves_out_the_warm_up():
    with RewardPool(load_reward("math", time_limit=60), n_workers=1, timeout=2) as pool:
        right, late = pool([Completion(Sample("Q", "2x"), r"\boxed{x+x}"), ENDLESS])
    assert (right.value, late.value) == (1, None) and "timed out" in late.error


def test_formulas_without_math_verify_are_refused_before_training(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    load_reward("math").prepare([Sample("Q", "#### 7")])
    with pytest.raises(UsageError, match="math extra"):
        load_reward("math").prepare([Sample("Q", r"\sqrt2")])


@given(st.integers(-(10**30), 10**30), st.sampled_from(["{}", "{:,}", "**{}**", "${:,}.00", "{} apples.", r"\({}\)"]))
def test_an_integer_is_read_exactly_however_it_is_dressed(number, dress):
    assert read_number(undecorated(dress.format(number))).value == number


@given(st.fractions(), st.sampled_from(["{}/{}", r"\frac{{{}}}{{{}}}"]))
def test_a_fraction_is_read_exactly(fraction, form):
    assert read_number(form.format(*fraction.as_integer_ratio())).value == Fraction(fraction)


BALANCED = st.recursive(st.sampled_from(["x", "1", r"\{", r"\}"]), lambda s: st.builds("{}{{{}}}".format, s, s))
PIECES = [*"{}$*\\\n ,./-%e10x", r"\boxed{", r"\frac", "####", "<answer>", "</answer>", "A:", "٣", "²", " or "]
NOISE = st.lists(st.sampled_from(PIECES)).map("".join)


@given(NOISE, BALANCED)
def test_the_last_box_is_found_whole_after_any_text(before, content):
    assert find_marked(rf"{before} \boxed{{{content}}}", "A:").parts[-1] == content


@given(NOISE | st.text())
def test_no_text_breaks_the_parsers(text):
    read_number(undecorated(text))
    answer = find_marked(text, "A:")
    read_number(undecorated(answer.parts[-1] if answer else ""))
