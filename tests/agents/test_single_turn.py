"""A run of single turns needs no environment, and gives what one would."""

import dataclasses
import json

import pytest

import rl4text
from rl4text import Score
from rl4text.envs.pooled import PooledEnvironments
from rl4text.rewards import Reward
from tests import tiny


class Everything(Reward):
    def __call__(self, completions):
        fields = [
            {field.name: repr(getattr(one, field.name)) for field in dataclasses.fields(one)} for one in completions
        ]
        return [
            Score(len(one.text), extras={"fields": json.dumps(own)})
            for one, own in zip(completions, fields, strict=True)
        ]


@pytest.mark.parametrize("chat", [None, True, False])
@pytest.mark.parametrize("sampling", [{}, {"stop": ["d"]}])
def test_the_completions_and_weights_are_those_of_an_environment(tmp_path, monkeypatch, chat, sampling):
    def train(name, **env):
        rl4text.train(
            model={"name": tiny.model("llama"), "tokenizer": tiny.tokenizer(), "precision": "float32"},
            data={"train": tiny.PROMPTS, "chat": chat},
            rewards=[Everything()],
            sampling=sampling,
            algorithm={"id": "grpo", "group_size": 4},
            env={"n_workers": 0, "max_episode_length": 6, **env},
            run={"iterations": 2, "output": tmp_path / name, "tensorboard": False},
        )
        return [(tmp_path / name / file).read_bytes() for file in ("rollouts/2.jsonl", "model/model.safetensors")]

    expected = train("played", args={"terminate_on_eos": True})
    monkeypatch.delattr(PooledEnvironments, "__init__")
    assert train("plain") == expected and b"plain_text" in expected[0]
