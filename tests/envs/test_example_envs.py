"""The environments in envs/, played by someone who knows how."""

from pathlib import Path

from rl4text import Sample
from rl4text.support.user_code import load_object
from tests.envs.talk import CHAT, call, make, play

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


def test_the_inventory_is_scored_on_how_its_own_database_ends(tmp_path):
    kind, reward = (load_object(f"{ENVS}/inventory.py:{name}") for name in ("Inventory", "is_booked"))
    env = make(kind, tools="sql", reward_function=reward, max_episode_length=3000)
    sample = Sample(CHAT, {"nut": 7, "bolt": 2}, meta={"stock": {"nut": 4, "bolt": 2}})

    def book(*statements):
        return play(env, *(call("sql", statement=text) for text in statements), "Done.", sample=sample)

    right = "UPDATE stock SET count = count + 3 WHERE item = 'nut'"
    wrong = [(), ("DROP TABLE stock",), (right, right), ("UPDATE stock SET count = count + 3",)]
    assert [book(*statements).rewards[-1] for statements in [*wrong, (right,)]] == [0, 0, 0, 0, 1]
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
    refused = book(f"ATTACH '{tmp_path}/a' AS a", f"VACUUM INTO '{tmp_path}/b'", endless, right)
    assert [result[:6] for result in refused.results] == ["Error:"] * 3 + ["Rows c"]
    assert refused.rewards[-1] == 1 and not list(tmp_path.iterdir())
