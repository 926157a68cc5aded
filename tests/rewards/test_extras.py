"""Odd extras and scores out of range, from the reward to a line of JSON."""

import collections
import fractions
import functools
import json
import sys
import threading
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl4text import Completion, Sample, Score
from rl4text.rewards import Mixture, Reward, RewardPool
from rl4text.support.storage import json_line


class Mute:
    def __str__(self):
        raise ValueError

    __repr__ = __str__


class NoNumber:
    def __float__(self):
        raise ZeroDivisionError

    def __str__(self):
        return "no number"


class OneWay(Exception):
    """It pickles, and does not unpickle."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def nested(depth, end=0):
    return functools.reduce(lambda inner, _: [inner], range(depth), end)


def cyclic():
    value = {"a": 1}
    value["self"] = value
    return value


def formula(text):
    import sympy

    return sympy.sympify(text, evaluate=False)


def only_importable_here():
    module = sys.modules["only_here"] = types.ModuleType("only_here")
    module.Thing = type("Thing", (), {"__module__": "only_here", "__str__": lambda _: "thing"})
    return module.Thing()


ODD = {
    "formula": (lambda: formula("x+1"), "x + 1"),
    "formula in a list": (lambda: [formula("x<1"), formula("1/4")], ["x < 1", 0.25]),
    "large": (lambda: 2**2000, str(2**2000)),
    "larger": (lambda: 10**5000, "<int>"),
    "large fraction": (lambda: fractions.Fraction(2**2000), str(2**2000)),
    "cyclic": (cyclic, {"a": 1, "self": "..."}),
    "deep": (lambda: nested(100_000), None),
    "deep object": (lambda: collections.deque([nested(100_000)]), "<deque>"),
    "lock": (threading.Lock, None),
    "one way": (lambda: OneWay(1, 2), "1 2"),
    "only here": (only_importable_here, "thing"),
    "mute": (Mute, "<Mute>"),
    "no number": (NoNumber, "no number"),
    "keys": (lambda: {1: 2, (3, 4): 5, Mute(): 6}, {"1": 2, "(3, 4)": 5, "<Mute>": 6}),
    "surrogate": (lambda: "\ud800", "\ud800"),
}


def completions(*texts):
    return [Completion(Sample("p"), str(text)) for text in texts]


def odd(completion):
    return {"score": 1, "x": ODD[completion][0](), 7: 8, Mute(): 9}


@pytest.mark.parametrize("n_workers", [0, 1])
def test_no_extra_fails_a_completion(n_workers):
    with RewardPool(Mixture([odd]), n_workers=n_workers) as pool:
        scores = dict(zip(ODD, pool(completions(*ODD)), strict=True))
    sys.modules.pop("only_here", None)
    for name, score in scores.items():
        assert (score.value, score.error) == (1, None), name
        written = json.loads(json_line(score.extras))
        assert (written["odd/7"], written["odd/<Mute>"]) == (8, 9)
        assert ODD[name][1] in (None, written["odd/x"]), name
    assert "lock" in scores["lock"].extras["odd/x"]
    assert scores["deep"].extras["odd/x"] == nested(64, "...")


def test_ordinary_extras_arrive_as_they_are():
    extras = {"n": 3, "t": (1, [2.5, None]), "d": {1: {2}}, "c": collections.Counter("aab"), "f": np.float16(2)}
    with RewardPool(lambda completion: {"score": 0, **extras, "array": np.arange(3)}, n_workers=1) as pool:
        arrived = dict(pool(completions(1))[0].extras)
    assert arrived.pop("array").tolist() == [0, 1, 2]
    assert [(key, type(x), x) for key, x in arrived.items()] == [(key, type(x), x) for key, x in extras.items()]


@pytest.mark.parametrize("name", [name for name in ODD if name != "only here"])
def test_anything_makes_a_line_of_json_and_spares_its_neighbours(name):
    line = json_line({"before": [1], "odd": ODD[name][0](), "after": True})
    assert line.encode().startswith(b'{"before": [1], "odd": ')
    assert json.loads(line)["after"] is True


def test_a_dense_graph_is_written_once_and_a_shared_list_each_time():
    nodes = [[] for _ in range(30)]
    for node in nodes:
        node += nodes
    assert json_line(nodes[0]).count("[") == 30
    shared = [1]
    assert json_line([shared, shared, np.array([np.nan])]) == "[[1], [1], [null]]"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10))
def test_what_is_json_already_is_written_as_json_writes_it(value):
    assert json_line(value) == json.dumps(value, ensure_ascii=False)


VALUES = {"low": -1e39, "huge": 10**5000, "large": 3e38, "one": 1}


def value_of(completion):
    return VALUES[completion]


def test_a_score_or_a_total_beyond_float32_fails_its_completion():
    scores = RewardPool(value_of, n_workers=0)(completions(*VALUES))
    assert [score.value for score in scores] == [None, None, 3e38, 1]
    assert "value_of returned -1e+39" in scores[0].error
    doubled = Mixture([{"id": value_of, "weight": 2}])
    for reward in doubled, RewardPool(doubled, n_workers=0):
        large, one = reward(completions("large", "one"))
        assert (large.value, one.value) == (None, 2)
        assert "weighted total is 6e+38" in large.error


@pytest.mark.parametrize("on_failure", [-1e39, 10**400, float("nan")], ids=["low", "huge", "nan"])
def test_an_on_failure_beyond_float32_is_not_trained_on(on_failure):
    class Fails(Reward):
        def __call__(self, completions):
            return [Score(None, error="no") for _ in completions]

        def per_token(self, completion):
            raise ValueError

    Fails.on_failure = on_failure
    for score in RewardPool(Fails(), n_workers=0)(completions(1))[0], Fails()._per_token(*completions(1)):
        assert score.value is None
        assert "on_failure" in score.error
