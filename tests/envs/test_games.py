"""Gymnasium environments of strings, and TextArena's games."""

import random

import gymnasium
import pytest
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

from rl4text import GameEnv, Sample, TextPolicy, UsageError
from rl4text.envs.games import FIRST_HELD_OUT_SEED
from rl4text.envs.textarena import TextArenaGame
from tests import tiny


class Dice(gymnasium.Env):
    """It pays for each character, and draws from the global generator."""

    observation_space = action_space = gymnasium.spaces.Text(20)

    def __init__(self, rolls=2):
        self.rolls = rolls

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.moves = []
        return f"a {self.np_random.integers(1000)}", {}

    def step(self, action):
        self.moves.append(action)
        info = {"last": action, "moves": self.moves}
        return f"b {random.randrange(10**6)}", len(action), len(self.moves) == self.rolls, False, info


def make(game=Dice, tokenizer=None, **overrides):
    limits = {"max_prompt_length": 900, "max_episode_length": 900}
    return GameEnv(game=game, tokenizer=tokenizer or tiny.byte_tokenizer(), **limits | overrides)


def move(env, text):
    for token in env.tokenizer.encode(text + env.tokenizer.eos_token):
        observation, reward, done, _, info = env.step(token)
    return env.tokenizer.decode(observation["input_ids"][observation["attention_mask"] == 1]), reward, done, info


def start(env, seed):
    env.reset(options={"sample": Sample("", meta={"seed": seed})})


def test_observations_are_a_users_messages_and_each_turn_is_paid():
    env = make(system="Roll.")
    start(env, 5)
    assert move(env, " one\n")[1:3] == (3, False)
    _, reward, done, info = move(env, "three")
    assert (reward, done, info["completion"].state) == (5, True, {"last": "three"})
    messages = info["completion"].messages
    assert [message["role"] for message in messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert [message["content"] for message in messages[:2]] == ["Roll.", Dice().reset(seed=5)[0]]


def test_without_a_chat_template_each_observation_has_a_line():
    env = make(tokenizer=tiny.byte_tokenizer(None))
    start(env, 5)
    first, turn, second, rest = move(env, "x")[0].split("\n")
    assert (first, turn[0], second[0], rest) == (Dice().reset(seed=5)[0], "x", "b", "")


def test_a_registered_id_has_its_arguments_and_its_time_limit(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Dice-v0", f"{__name__}:Dice", max_episode_steps=3, kwargs={"rolls": 9})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = make("Dice-v0")
    env.reset()
    assert [move(env, "not in the space: é")[2] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(("game", "action"), [(Dice, "x"), ("textarena:Blackjack-v0", "[Stand]")])
def test_games_in_flight_share_nothing_and_leave_the_global_generator_alone(game, action):
    alone, first, second = make(game), make(game), make(game)
    before = random.getstate()
    start(alone, 1)
    expected = [move(alone, action)[0] for _ in range(2)]
    start(first, 2)
    move(first, action)
    start(first, 1)
    start(second, 3)
    assert [(move(second, action), move(first, action))[1][0] for _ in range(2)] == expected
    assert random.getstate() == before


def test_training_draws_no_held_out_seed():
    env = make()
    seeds = {env.make_sample(env.np_random).meta["seed"] for _ in range(1000)}
    assert len(seeds) > 990 and max(seeds) < FIRST_HELD_OUT_SEED


def test_stock_sb3_trains_on_a_game():
    limits = {"max_prompt_length": 8, "max_episode_length": 16, "max_turn_length": 2}
    env = make_vec_env(GameEnv, n_envs=2, env_kwargs={"game": Dice, "tokenizer": tiny.tokenizer(), **limits})
    options = {"policy_kwargs": {"model": tiny.model()}, "n_steps": 8, "batch_size": 16, "n_epochs": 1, "seed": 0}
    episodes = stable_baselines3.PPO(TextPolicy, env, **options).learn(16).ep_info_buffer
    assert len(episodes) >= 4 and all(episode["l"] <= 4 for episode in episodes)
    assert sum(episode["r"] for episode in episodes) > 0


def test_a_prompt_that_is_cut_is_warned_of():
    with pytest.warns(UserWarning, match="prompt is over 21 tokens"):
        make(max_prompt_length=21).reset(seed=0)


class OldStep(Dice):
    def step(self, action):
        return "a", 0, True, {}


class Numbers(Dice):
    def reset(self, *, seed=None, options=None):
        return 3, {}


@pytest.mark.parametrize(
    ("game", "args", "message"),
    [
        ("CartPole-v1", {}, "observations of CartPoleEnv are a Box, and a language model needs strings"),
        ("Nothing-v0", {}, "doesn't exist. Name a class as file.py:Class"),
        (Dice(), {}, "cannot share one Dice"),
        (dict, {}, "should be a subclass of"),
        (Dice, {"rols": 1}, "Dice got an unexpected keyword argument 'rols'"),
        (OldStep, {}, r"OldStep.step should return \(observation, reward, terminated, truncated, info\)"),
        (Numbers, {}, "Numbers.reset should give a string as its observation, not 3"),
        ("textarena:Blackjak-v0", {}, "Did you mean Blackjack-v0"),
        ("textarena:Blackjack-v0", {"hands": 1}, "cannot be started: TypeError: .* 'hands'"),
        ("textarena:TicTacToe-v0", {}, "a multi-player game"),
        ("textarena:PublicGoodsGame-v0", {}, "a multi-player game"),
        ("textarena:Codenames-v0", {}, "a multi-player game"),
        ("textarena:Hangman-v0", {}, "needs a download, NLTK's words. Run: python -m nltk.downloader words"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_by_its_cause(game, args, message, monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    with pytest.raises(UsageError, match=message):
        env = make(game, game_args=args)
        env.reset()
        move(env, "x")


def test_a_word_game_plays_once_its_word_list_is_there(tmp_path, monkeypatch):
    (folder := tmp_path / "corpora/words").mkdir(parents=True)
    for name in "en", "en-basic":
        (folder / name).write_text("banana\n")
    monkeypatch.setattr("nltk.data.path", [str(tmp_path)])
    game = TextArenaGame("Hangman-v0")
    game.reset(seed=0)
    assert game.step("[banana]")[1:3] == (1, True)


@pytest.mark.parametrize("seed", range(3))
def test_a_textarena_game_says_and_pays_what_textarena_does(seed):
    import textarena

    theirs, env = (
        textarena.make("GuessTheNumber-v0", max_number=9),
        make("textarena:GuessTheNumber-v0", game_args={"max_number": 9}),
    )
    theirs.reset(num_players=1, seed=seed)
    start(env, seed)
    for guess in ["no", "1", "[2]", "3", "3", "3"]:
        is_over, (_, reward, done, info) = theirs.step(guess)[0], move(env, guess)
        assert done == is_over
        if done:
            break
    lines = (
        f"\n[{'GAME' if each['role'] == 'user' else 'Player'}] {each['content']}"
        for each in info["completion"].messages
    )
    unbracketed = str.maketrans("", "", "[]")
    assert "".join(lines).translate(unbracketed) == theirs.get_observation()[1].translate(unbracketed)
    assert (reward, info["completion"].state["reason"]) == (theirs.close()[0][0], theirs.close()[1][0]["reason"])
