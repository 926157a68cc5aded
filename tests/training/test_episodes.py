"""Episodes in a run: their pace, their metrics, and a resume that does not depend on timing."""

import json
import statistics

import pytest
import torch

import rl4text
from rl4text.agents.trace import Call, Trace, to_rollouts
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Turn
from rl4text.training.collect import _compact
from tests import tiny
from tests.algorithms.test_several_turns import tokenizer

CODE = """\
import asyncio, os, random, time
from pathlib import Path
from rl4text import Reply, TextGenEnv

HERE = Path(__file__).parent


def look(word):
    time.sleep(random.SystemRandom().random() * 0.03)
    if "a" in word.split():
        raise ValueError("no")
    return "bad good"


class Talk(TextGenEnv):
    def reply(self, messages):
        return Reply("h", reward=0.125)


async def wait_for(name):
    deadline = time.monotonic() + 40
    while not (HERE / name).exists() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return (HERE / name).exists()


class OneWaits(TextGenEnv):
    async def reply(self, messages):
        if "waited" not in self.state:
            self.state["waited"] = messages[0]["content"] == "a" and await wait_for("scored")
        return Reply("h")


def tells(completion):
    (HERE / "scored").touch()
    return 1.0
"""


@pytest.fixture
def train(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)

    def train(output="out", resume=False, env=None, run=None, **sections):
        limits = {"n_envs": 8, "n_workers": 1, "max_turns": 3, "max_prompt_length": 8, "max_episode_length": 56}
        config = {
            "model": {"name": tiny.model("llama"), "tokenizer": tokenizer(), "precision": "float32"},
            "data": {"train": ["a", "b c", "d"], "chat": True},
            "rewards": [tiny.goodness],
            "env": {**limits, "id": f"{tmp_path}/mine.py:Talk", "tools": f"{tmp_path}/mine.py:look", **(env or {})},
            "run": {"iterations": 1, "output": tmp_path / output, "tensorboard": False, **(run or {})},
        }
        config["env"].setdefault("args", {"eos_token_ids": tiny.ids("d e f")})
        rl4text.train(config | sections, resume=resume)
        return tmp_path / output

    return train


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_turns_tools_and_returns_are_counted(train):
    out = train(env={"n_envs": 32, "n_workers": 0})
    [metrics], rows = lines(out / "metrics.jsonl"), lines(out / "rollouts/1.jsonl")

    def mean_of(role, start=""):
        said = ([m["content"] for m in row["messages"][1:] if m["role"] == role] for row in rows)
        return statistics.fmean(sum(text.startswith(start) for text in texts) for texts in said)

    assert metrics["turns/mean"] == mean_of("assistant") > 2
    assert metrics["tools/calls"] == mean_of("tool") > metrics["tools/errors"] == mean_of("tool", "Error") > 0
    replies = [sum(message["role"] == "user" for message in row["messages"][1:]) for row in rows]
    assert [row["return"] - row["score"] for row in rows] == pytest.approx([n / 8 for n in replies], abs=1e-6)
    parts = sum(metrics[f"time/{part}"] for part in ("sample", "env", "reward", "update"))
    assert metrics["time/env"] > 0 and metrics["time/iteration"] == pytest.approx(parts)


def test_while_one_episode_waits_another_plays_to_its_end_and_is_scored(train, tmp_path, monkeypatch):
    monkeypatch.setattr(BuiltinSampler, "needs_waves", False)  # As on a GPU.
    env = {"id": f"{tmp_path}/mine.py:OneWaits", "tools": [], "n_envs": 2}
    data = {"train": ["a", "b"], "chat": True, "shuffle": False}
    out = train(env=env, data=data, rewards=[f"{tmp_path}/mine.py:tells"])
    assert [row["state"]["waited"] for row in lines(out / "rollouts/1.jsonl")] == [True, False]


@pytest.mark.slow
def test_with_slow_tools_a_resumed_run_ends_with_the_same_bytes(train):
    keys = {"algorithm": {"id": "ppo", "learning_rate": 1e-3}, "sampling": {"max_batch": 4}}
    whole = train("whole", run={"iterations": 3}, **keys)
    train("parts", **keys)
    parts = train("parts", resume=True, run={"iterations": 3}, **keys)

    def untimed(out):
        return [{k: v for k, v in line.items() if not k.startswith("time/")} for line in lines(out / "metrics.jsonl")]

    assert untimed(parts) == untimed(whole) and all(line["tools/calls"] for line in untimed(whole))
    for name in "model/model.safetensors", "rollouts/3.jsonl":
        assert (parts / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.parametrize("architecture", ["mamba", "gemma"])
def test_where_its_batch_decides_a_rows_rounding_episodes_take_each_turn_together(train, monkeypatch, architecture):
    came, submit, step = [0], BuiltinSampler.submit, BuiltinSampler.step
    monkeypatch.setattr(BuiltinSampler, "submit", lambda *given: came.append(came.pop() + 1) or submit(*given))
    monkeypatch.setattr(BuiltinSampler, "step", lambda sampler: came.append(0) or step(sampler))
    model = {"name": tiny.model(architecture), "tokenizer": tokenizer(), "precision": "float32"}
    rows = lines(train(model=model, env={"n_workers": 0}) / "rollouts/1.jsonl")
    turns = [sum(message["role"] == "assistant" for message in row["messages"]) for row in rows]
    assert [count for count in came if count] == [sum(n > turn for n in turns) for turn in range(3)]


def test_until_the_rollouts_take_it_a_mask_of_few_tokens_is_held_in_few_bytes():
    mask_TW = torch.zeros(2, 150_000 // 8, dtype=torch.uint8)
    mask_TW[0, :40], mask_TW[1, -3] = 129, 4
    turn = _compact(Turn([5, 6], {"allowed": mask_TW}))
    held = turn.columns["allowed"]
    assert held.indices().nbytes + held.values().nbytes < mask_TW.nbytes / 50
    assert torch.equal(to_rollouts([[Trace([Call(None, [4], turn)], None)]]).allowed_BTW[0], mask_TW)


def test_an_evaluation_samples_more_rows_at_once_than_there_are_environments(train, monkeypatch):
    at_once, waiting = [], []

    def submit(sampler, request, own=BuiltinSampler.submit):
        waiting.append(own(sampler, request))
        at_once.append(sum(not future.done() for future in waiting))
        return waiting[-1]

    monkeypatch.setattr(BuiltinSampler, "submit", submit)
    held_out = [f"{first} {second}" for first in "abcdefgh" for second in "abcdefgh"]
    out = train(env={"id": None, "tools": []}, data={"train": ["a"], "eval": held_out})
    assert max(at_once) == 64 and [row["input"] for row in lines(out / "evaluations/1.jsonl")] == held_out
