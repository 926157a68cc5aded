"""The environments in envs/, played by someone who knows how."""

from pathlib import Path

from rl4text.support.user_code import load_object
from tests.envs.talk import call, make, play

ENVS = Path(__file__).parents[2] / "envs"


def test_the_calculator_does_arithmetic_and_runs_no_code():
    env = make(tools=f"{ENVS}/calculator.py:calculate")
    sums = ["865 * 673", " -(1 + 2) / 4", "len('a')", "2 ** 3", "1 / 0"]
    results = play(env, *(call("calculate", expression=text) for text in sums), "").results
    assert results[:2] == ["582145", "-0.75"]
    assert [result.split()[3] for result in results[2:]] == ["ValueError:", "ValueError:", "ZeroDivisionError:"]


def test_halving_wins_every_guessing_game_in_three_turns():
    env, secrets = make(load_object(f"{ENVS}/guessing_game.py:GuessingGame"), max_turns=3), set()
    for seed in range(30):
        env.reset(seed=seed)
        guess, stride, done = 4, 2, False
        while not done:
            for token in env.tokenizer.encode(f"{guess}<|im_end|>"):
                observation, reward, done, _, _ = env.step(token)
            seen = env.tokenizer.decode(observation["input_ids"][observation["attention_mask"] == 1])
            guess, stride = guess + (stride if seen.rfind("Higher") > seen.rfind("Lower") else -stride), stride // 2
        assert reward == 2
        secrets.add(env.state["guesses"][-1])
    assert secrets == set(range(1, 8))
