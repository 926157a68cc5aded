"""Classes written for TRL's `environment_factory`."""

import functools
import json
import random
import threading

import gymnasium
import pytest
from transformers.utils import get_json_schema

import rl4text
from rl4text import Sample, UsageError
from rl4text.envs.registry import is_for_trl
from rl4text.envs.trl import TrlEnv
from tests import tiny
from tests.envs import talk
from tests.envs.scripted import answers, paid, playing
from tests.envs.talk import CHAT, call

FINALISED = []


class Counter:
    def __init__(self, start=0):
        self.start, self.lock, self.key = start, threading.Lock(), "hunter2"

    def reset(self, target, **row):
        self.count, self.target, self.row, self.log = self.start, target, row, []
        return f" Reach {target}."

    def add(self, n: int) -> str:
        """Adds to the count.

        Args:
            n: How much.
        """
        self.count += n
        self.log.append(n)
        return f"At {self.count}."

    async def look(self) -> str:
        """Shows the count."""
        return str(self.count)

    @property
    def gap(self):
        return self._gap()

    def _gap(self):
        return self.target - self.count


class Paying(Counter):
    async def get_reward(self):
        return 10 - self.gap


class Dice:
    """It makes its own prompts, from a generator that no seed of ours reaches."""

    def reset(self):
        return f"Roll {random.SystemRandom().random()}."

    def get_reward(self):
        return 0.5

    def __del__(self):
        FINALISED.append(type(self) is Dice)


def by_gap(completions, **kwargs):
    return [{"score": -env.gap, "log": env.log, "is": isinstance(env, Counter)} for env in kwargs["environments"]]


def test_methods_are_tools_as_trl_describes_them_and_reset_gets_the_row():
    env = talk.make(TrlEnv, factory=Counter, tools=[talk.call])
    instance = env._instance
    assert env.chat_template_kwargs["tools"][1:] == [get_json_schema(instance.add), get_json_schema(instance.look)]
    episode = talk.play(env, call(n=2) + call("look"), "Done.", sample=Sample(CHAT, meta={"target": 3, "level": "a"}))
    assert episode.completion.messages[0] == {"role": "user", "content": "Hi Reach 3."}
    assert episode.results == ["At 2.", "2"] and instance.row == {"prompt": CHAT, "level": "a"}


def test_rewards_get_each_episodes_instance_as_it_was_left():
    with playing(kind=TrlEnv, factory=Paying, reward_function=by_gap) as play:
        for target in 3, 7:
            for trace in play(call(n=2), "Done.", sample=Sample(CHAT, meta={"target": target})):
                assert (answers(trace), paid(trace)) == (["At 2."], [0, 12 - target])
                assert (trace.score.value, trace.score.extras) == (2 - target, {"log": [2], "is": True})
                assert trace.completion.state["count"] == 2 and "hunter2" not in repr(trace.completion.state)


def test_get_reward_also_pays_an_episode_that_is_cut_off():
    env = talk.make(TrlEnv, factory=Paying, max_episode_length=3, reward_function=lambda completion: 0)
    assert talk.play(env, "xyz", end="", sample=Sample(CHAT, meta={"target": 4})).rewards == [0, 0, 6]


def test_a_rewards_copy_is_not_finalised():
    env = talk.make(TrlEnv, factory=Dice, reward_function=lambda environments, **_: [len(environments)])
    FINALISED.clear()
    assert talk.play(env, "Six.").rewards[-1] == 1.5 and not FINALISED


def test_a_class_that_makes_its_own_prompts_trains(tmp_path):
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    tiny.model(n_positions=512, vocab_size=320).save_pretrained(tmp_path / "model")
    env = {"id": Dice, "n_envs": 4, "n_workers": 0, "max_episode_length": 3}
    run, algorithm = {"iterations": 1, "output": tmp_path / "run"}, {"id": "grpo", "group_size": 4}
    rl4text.train(model=str(tmp_path / "model"), env=env, algorithm=algorithm, eval={"limit": 2}, run=run)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["reward/failed"], last["reward/mean"], last["eval/reward"]) == (0, 0.5, 0.5)


def test_a_factory_is_told_from_a_game():
    def counter() -> "Counter": ...
    def game() -> gymnasium.Env: ...

    for has_data in False, True:
        kinds = Counter, functools.partial(Counter, 1), counter, game, gymnasium.Env, lambda: None
        assert [is_for_trl(kind, has_data=has_data) for kind in kinds] == [True, True, True, False, False, has_data]


def test_what_reset_lacks_or_returns_wrongly_is_named():
    class OldGym:
        def reset(self):
            return "a", {}

    with pytest.raises(UsageError, match=r"Counter\.reset needs target, which is not a column"):
        talk.play(talk.make(TrlEnv, factory=Counter))
    with pytest.raises(UsageError, match=r"subclass of gymnasium\.Env"):
        talk.play(talk.make(TrlEnv, factory=OldGym))


def test_an_attribute_that_was_too_large_once_is_there_for_later_episodes():
    class Pad:
        text = "the class's own"

        def reset(self, size, **row):
            self.text = "x" * size

    env = talk.make(TrlEnv, factory=Pad, reward_function=lambda environments, **_: [environments[0].text.count("x")])
    assert [talk.play(env, ".", sample=Sample(CHAT, meta={"size": size})).rewards[-1] for size in (2**21, 3)] == [0, 3]


class Abacus:
    """Its tool has the name of another class's, and a different argument."""

    def reset(self, **row):
        self.row = row

    def add(self, beads: str) -> str:
        """Slides beads.

        Args:
            beads: Which.
        """
        return f"Slid {beads}."


FACTORIES = {"count": Paying, "slide": Abacus, "roll": Dice}


def test_with_a_dict_of_factories_a_row_chooses_its_instance_and_sees_only_its_tools():
    def play(name, *turns):
        episode = talk.play(env, *turns, sample=Sample(CHAT, meta={"environment": name, "target": 3}))
        shown = [word for word in ("Adds to", "Slides", '"look"', '"call"') if word in episode.prompt]
        return shown, episode.results, episode.rewards[-1]

    env = talk.make(TrlEnv, factory=FACTORIES, tools=[talk.call], reward_function=lambda completion: 0)
    for _ in range(2):
        assert play("count", call(n=2), ".") == (["Adds to", '"look"', '"call"'], ["At 2."], 9)
        results = ["Slid red.", "Error: there is no tool look. Choose from: call, add."]
        assert play("slide", call(beads="red") + call("look"), ".") == (["Slides", '"call"'], results, 0)
        assert env._instance.row == {"prompt": CHAT, "target": 3}
    with pytest.raises(UsageError, match=r"one of env\.id's factories, and is 'slid'\. Did you mean slide"):
        play("slid")


def test_a_dict_of_factories_trains(tmp_path):
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    tiny.model(n_positions=1024, vocab_size=320).save_pretrained(tmp_path / "model")
    env = {"id": f"{__name__}:FACTORIES", "n_envs": 6, "n_workers": 0, "max_episode_length": 3}
    rows = [{"prompt": f"Play {name}.", "environment": name, "target": 4} for name in FACTORIES]
    run, algorithm = {"iterations": 1, "output": tmp_path / "run"}, {"id": "grpo", "group_size": 2}
    rl4text.train(model=str(tmp_path / "model"), data={"train": rows}, env=env, algorithm=algorithm, run=run)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["reward/failed"], last["reward/mean"]) == (0, pytest.approx((6 + 0 + 0.5) / 3))
    with pytest.raises(UsageError, match="with a column environment"):
        rl4text.train(model=str(tmp_path / "model"), env=env, algorithm=algorithm)
