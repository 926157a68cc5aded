"""Games, from YAML."""

import pytest

from rl4text.envs.games import FIRST_HELD_OUT_SEED

GAME = """
import random
import gymnasium

class Praise(gymnasium.Env):
    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.seed, self.turns = seed, 0
        return random.choice("abcdefgh"), {}

    def step(self, action):
        self.turns += 1
        info = {"seed": self.seed, "turns": self.turns, f"words {self.turns}": len(action.split())}
        return random.choice("abcdefgh"), self.pay + len(action), self.turns == 2, False, info

gymnasium.register("Praise-v0", Praise)
"""
CONFIG = """\
model: {{name: {model}, precision: float32}}
env:
  id: mine.py:Praise
  args: {{pay: 10}}
  n_envs: 8
  n_workers: 0
  max_prompt_length: 8
  max_episode_length: 16
  max_turn_length: 2
algorithm: {{id: grpo, group_size: 4, learning_rate: 2e-3}}
eval: {{limit: 3}}
run: {{iterations: 2, eval_every: 1, save_every: 1, output: out, tensorboard: false}}
"""


@pytest.fixture
def game(project, tiny_folder):
    project.add_code(GAME)
    project.config.write_text(CONFIG.format(model=tiny_folder))
    return project


def test_a_game_needs_no_data_and_no_reward_and_is_evaluated_on_seeds_of_its_own(game):
    status, output, errors = game.run("train", game.config, "--dry-run")
    assert status == 0 and "the episode was paid 20" in output, errors
    game.train()
    trained, held_out = game.read("rollouts/1.jsonl"), game.read("evaluations/2.jsonl")
    assert [row["state"]["seed"] - FIRST_HELD_OUT_SEED for row in held_out] == [0, 1, 2]
    assert len({row["state"]["seed"] for row in trained}) == 2
    for row in trained:
        assert row["state"]["seed"] == row["meta"]["seed"] < FIRST_HELD_OUT_SEED
        assert row["state"]["turns"] == 2 and row["state"]["words 1"] <= 2 and row["return"] >= 20
    mean = sum(row["return"] for row in held_out) / 3
    assert game.read("metrics.jsonl")[-1]["eval/reward"] == pytest.approx(mean)


@pytest.mark.slow
def test_a_registered_game_that_is_resumed_in_a_worker_ends_with_the_same_weights(game):
    game.train("env.id=project/mine.py:Praise-v0", "run.output=whole")
    game.train("env.id=project/mine.py:Praise-v0", "run.iterations=1")
    game.train("env.id=project/mine.py:Praise-v0", "env.n_workers=1", "--resume")
    assert game.read("rollouts/2.jsonl") == game.read(game.folder.parent / "whole/rollouts/2.jsonl")
    weights = [(run / "model/model.safetensors").read_bytes() for run in (game.out, game.folder.parent / "whole")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data.train=project/train.jsonl", "data.train does not apply to a game"),
        ("env.args.pai=1", "Praise got an unexpected keyword argument 'pai'"),
        ("env.id=textarena:Chess-v0", "textarena:Chess-v0 is a multi-player game"),
        ("env.max_turn_length=0", "env.max_turn_length"),
    ],
)
def test_a_mistake_is_refused_before_the_run_begins(game, key, message):
    status, _, errors = game.run("train", game.config, key)
    assert status != 0 and message in errors and "Traceback" not in errors
    assert not game.out.exists()
