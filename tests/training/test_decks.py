"""Weights for sources, and curricula."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.kill_and_resume import contents
from rl4text import Sample
from rl4text.data.curricula import Difficulty
from rl4text.data.encoding.prompts import EncodedPrompt
from rl4text.training.decks import Deck
from rl4text.training.tasks import Tasks
from tests.experiment.conftest import project  # noqa: F401

OWN = """
from rl4text import Curriculum

class InTurn(Curriculum):
    def __init__(self, samples, stride=1):
        super().__init__(samples)
        self.stride, self.state = stride, {"seen": 0}
    def next(self, rng):
        return self.state["seen"] * self.stride % len(self.samples)
    def observe(self, index, returns):
        self.state["seen"] += len(returns) == 4

class Beyond(Curriculum):
    def next(self, rng):
        return len(self.samples)

class ByNumber(InTurn):
    def observe(self, index, returns):
        self.state[index] = 1
"""
GROUPS = "algorithm.id=grpo", "algorithm.group_size=4"


def tasks_of(weights):
    decks = [Deck([Sample(f"{n} {k}") for k in range(3 + 5 * n)], weight) for n, weight in enumerate(weights)]
    return Tasks(0, decks=decks, encode=lambda _: EncodedPrompt([1], False))


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=4), st.integers(0, 100))
def test_each_source_gets_its_share_in_epochs_of_its_own_and_goes_on_from_a_state(weights, split):
    tasks, resumed = tasks_of(weights), tasks_of(weights)
    drawn = [tasks.next() for _ in range(split)]
    resumed.restore(json.loads(json.dumps(tasks.state())))
    drawn += [tasks.next() for _ in range(200 - split)]
    assert [resumed.next() for _ in range(200 - split)] == drawn[split:]
    for number, weight in enumerate(weights):
        own, size = [task.sample.prompt for task in drawn if task.sample.prompt[0] == str(number)], 3 + 5 * number
        assert abs(len(own) - 200 * weight / sum(weights)) < 4
        assert all(len(set(epoch := own[start : start + size])) == len(epoch) for start in range(0, len(own), size))


@pytest.mark.parametrize(("n_samples", "labelled"), [(30, False), (30_000, True)])
def test_difficulty_comes_to_draw_what_varies_and_gives_up_on_nothing(n_samples, labelled):
    kinds = itertools.islice(itertools.cycle(["easy", "hard", "learnable"]), n_samples)
    samples = [Sample(kind, meta={"data_source": kind} if labelled else {}) for kind in kinds]
    curriculum, rng, drawn = Difficulty(samples), np.random.default_rng(0), []
    for _ in range(600):
        drawn.append(samples[index := curriculum.next(rng)].prompt)
        curriculum.observe(index, {"easy": [1, 1], "hard": [0, 0], "learnable": [0, 1]}[drawn[-1]])
    counts = Counter(drawn[200:])
    assert counts["learnable"] / 400 == pytest.approx(1 / 1.1, abs=0.06) and counts["easy"] and counts["hard"]


def test_weights_and_difficulty_resume_to_the_same_bytes_and_leave_evaluation_alone(project):  # noqa: F811
    project.write_rows([{"prompt": "good", "answer": "good"}], "one.jsonl")
    sources = [{"source": f"{project.folder}/{name}.jsonl", "weight": n} for name, n in (("train", 1), ("one", 3))]
    keys = *GROUPS, f"data.train={json.dumps(sources)}", "data.curriculum=difficulty"
    project.train(*keys, "run.output=whole")
    project.train(*keys, "run.iterations=2")
    project.train(*keys, "--resume")
    assert contents(project.out) == contents(Path("whole"))
    prompts = [row["input"] for step in range(1, 5) for row in project.read(f"rollouts/{step}.jsonl")]
    assert prompts.count("good") == pytest.approx(24, abs=4)  # To within a group.
    assert [row["input"] for row in project.read("evaluations/4.jsonl")] == ["h", "g f", "e"]


def test_a_users_class_gets_its_arguments_and_returns_and_keeps_its_state(project):  # noqa: F811
    project.add_code(OWN)
    own = "  curriculum: {id: mine.py:InTurn, args: {stride: 2}}\n  ground_truth"
    project.config.write_text(project.config.read_text().replace("  ground_truth", own))
    project.train(*GROUPS, "run.iterations=1")
    project.train(*GROUPS, "run.iterations=3", "--resume")
    assert [project.read(f"rollouts/{step}.jsonl")[0]["input"] for step in (1, 2, 3)] == ["a", "c", "d e f"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.curriculum=difficulty"], "ppo samples no groups"),
        (["data.curriculum=hardest"], "should be difficulty, or a subclass"),
        ([*GROUPS, 'data.curriculum={"id": "difficulty", "args": {"rte": 1}}'], "arguments of Difficulty"),
        ([*GROUPS, 'data.curriculum={"id": "difficulty", "args": {"floor": 0}}'], "should be above 0"),
        (["data.curriculum=project/mine.py:Beyond"], "Beyond.next should return a place among 6 samples, not 6"),
        (["data.curriculum=project/mine.py:ByNumber"], "A checkpoint would change ByNumber.state"),
        (['data.eval={"source": "project/held-out.csv", "weight": 2}'], "data.eval cannot have weights"),
    ],
)
def test_a_dry_run_names_a_mistake(project, keys, message):  # noqa: F811
    project.add_code(OWN)
    status, _, errors = project.run("train", project.config, "--dry-run", *keys)
    assert status == 2 and message in errors


def test_difficulty_draws_at_once_when_every_chance_is_tiny():
    curriculum = Difficulty([Sample(text) for text in "abc"], rate=1, floor=1e-12)
    for index in range(3):
        curriculum.observe(index, [0.0, 0.0])
    assert {Deck(curriculum.samples, curriculum=curriculum).place(count, 0) for count in range(30)} == {0, 1, 2}
