"""`begin_episode`, `end_episode`, methods as tools, and the limit on a turn."""

import asyncio
import dataclasses
import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env

from rl4text import Reply, Sample, TextGenEnv, TextVecEnv, UsageError
from rl4text.data.chats.calls import Parsed, ToolCall
from rl4text.envs.whole_turns import play_turn
from tests import templates, tiny
from tests.envs.talk import CHAT, call, make, play


class Counter(TextGenEnv):
    def __init__(self, fails=(), **kwargs):
        super().__init__(**kwargs)
        self.log, self.fails = [], fails

    def note(self, event):
        self.log.append(event)
        if event in self.fails:
            raise KeyError(event)

    def begin_episode(self):
        self.total = 0
        self.note("begin")

    def count(self, by: int) -> int:
        """Counts up.

        Args:
            by: How far.
        """
        self.total += by
        return self.total

    def reply(self, messages):
        self.note("reply")
        return Reply(f"<{messages[-1]['content']}>", done=messages[-1]["content"] == "bye")

    def end_episode(self):
        self.state["total"] = self.total
        self.note("end")


@pytest.mark.parametrize("tool", ["count", Counter.count, f"{__name__}:Counter.count"])
def test_a_method_is_a_tool_of_its_own_environment_and_the_reward_sees_the_final_state(tool):
    first, second = (make(Counter, tools=[tool], reward_function=lambda state: state["total"]) for _ in range(2))
    play(second, call("count", by=40))
    episode = play(first, call("count", by=2), call("count", by=3), "bye")
    assert (episode.results, episode.rewards[-1], second.total) == (["2", "5"], 5, 40)
    assert '"by"' in episode.prompt and "self" not in episode.prompt
    assert first.log == ["begin", "reply", "end"]


def test_a_misspelt_method_is_refused():
    with pytest.raises(UsageError, match=r"Counter has no method cuont to use as a tool. Did you mean count"):
        make(Counter, tools=["cuont"])


@pytest.mark.parametrize("fails", [["begin"], ["reply"], ["end"], ["begin", "end"], ["reply", "end"]])
def test_an_episode_ends_once_after_an_error_and_the_first_error_is_raised(fails):
    env = make(Counter, fails=fails)
    with pytest.raises(KeyError, match=fails[0]):
        play(env, "bye")
    assert env.log[-1] == "end"
    env.close()
    assert env.log.count("end") == 1


def test_an_episode_ends_when_it_is_cut_given_up_or_closed():
    env = make(Counter, max_episode_length=60)
    assert play(env, [65] * 60).completion.state == {"total": 0}
    play(env, "hi")
    play(env, "hi")
    env.close()
    assert env.log == ["begin", "end", *["begin", "reply", "end"] * 2]


def test_an_episode_that_a_wrapper_ends_has_its_final_state():
    env = TimeLimit(make(Counter, samples=[CHAT]), 2)
    env.reset()
    assert play_turn(env, [65, 66, 67]).info["completion"].state == {"total": 0}


def test_a_prompt_that_begin_episode_replaces_is_the_one_shown():
    class Greets(TextGenEnv):
        def begin_episode(self):
            self.sample = dataclasses.replace(self.sample, prompt=f"Dear {self.sample.prompt}")

    env = make(Greets)
    seen, _ = env.reset(options={"sample": Sample("Al"), "prompt_ids": env.tokenizer.encode("Al")})
    assert env.tokenizer.decode(seen["input_ids"][seen["attention_mask"] == 1]) == "Dear Al"


@pytest.mark.parametrize("whole", [False, True])
def test_a_turn_at_its_limit_is_answered_as_if_it_had_ended(whole):
    env = make(Counter, max_turn_length=4, samples=[CHAT])
    turns = [env.tokenizer.encode(text) for text in ("wxyz", "bye<|im_end|>")]
    if whole:
        env.reset()
        completion = [play_turn(env, turn) for turn in turns][-1].info["completion"]
    else:
        completion = play(env, *turns).completion
    assert completion.episode_ids == play(make(Counter), "wxyz", "bye").completion.episode_ids
    assert completion.token_ids == (*turns[0], *turns[1])
    assert completion.finished and completion.messages[2] == {"role": "user", "content": "<wxyz>"}


@pytest.mark.parametrize("kind", [TextGenEnv, Counter])
def test_a_last_turn_that_is_cut_leaves_the_completion_unfinished(kind):
    env = make(kind, max_turn_length=2, max_turns=1)
    completion = play(env, env.tokenizer.encode("xy")).completion
    assert (completion.text, completion.finished) == ("xy", False)


def test_nothing_that_an_episode_leaves_or_changes_is_shared_with_the_next():
    class Shop(TextGenEnv):
        cart = None

        def begin_episode(self):
            self.cart = self.cart or []
            self.cart.clear()
            self.cart.append(self.sample.meta["stock"].pop())
            self.sample.prompt.append({"role": "user", "content": "More"})

        def end_episode(self):
            self.state |= {"cart": self.cart, "not copyable": (line for line in ())}

    env, sample = make(Shop), Sample([*CHAT], meta={"stock": ["nut", "bolt"]})
    first, second = play(env, "", sample=sample), play(env, "", sample=sample)
    env.cart.clear()
    assert first.completion.state["cart"] == second.completion.state["cart"] == ["bolt"]
    assert first.prompt == second.prompt and "More" in first.prompt and sample.prompt == CHAT


def test_each_episode_stays_in_its_own_folder_even_if_it_is_deleted(tmp_path, monkeypatch):
    class Desk(TextGenEnv):
        def begin_episode(self):
            Path(self.sample.ground_truth).mkdir()
            os.chdir(self.sample.ground_truth)

        def reply(self, messages):
            Path(messages[-1]["content"]).touch()
            return Reply("")

        def end_episode(self):
            Path("ended").touch()

    monkeypatch.chdir(tmp_path)
    envs, turn = {name: make(Desk) for name in "ab"}, tiny.byte_tokenizer().encode("note<|im_end|>")
    for name, env in envs.items():
        env.reset(options={"sample": Sample(CHAT, name)})
    play_turn(envs["a"], turn)
    envs["a"].reset(options={"sample": Sample(CHAT, "c")})
    Path("b").rmdir()
    with pytest.raises(FileNotFoundError):
        play_turn(envs["b"], turn)
    assert sorted(map(str, Path().rglob("*"))) == ["a", "a/ended", "a/note", "c"]


@pytest.mark.parametrize("n_workers", [None, 0])
def test_a_group_gets_one_prompt_from_the_global_generators(n_workers):
    class Draws(TextGenEnv):
        def begin_episode(self):
            words = [random.choice("abcdefgh"), *np.random.choice(list("abcdefgh"), 3)]
            self.sample = dataclasses.replace(self.sample, prompt=" ".join(words))

    pooled = {} if n_workers is None else {"vec_env_cls": TextVecEnv, "vec_env_kwargs": {"n_workers": n_workers}}
    env = make_vec_env(Draws, 8, env_kwargs=tiny.env_kwargs(), **pooled)
    prompts = [
        each.sample.prompt for each in tiny.gather(tiny.trainer("grpo", env=env, group_size=4)).sampled.completions
    ]
    assert prompts == [prompts[0]] * 4 + [prompts[4]] * 4 and prompts[0] != prompts[4]


def test_a_subclasss_methods_may_be_async():
    class Waits(TextGenEnv):
        async def begin_episode(self):
            self.state["log"] = [await asyncio.sleep(0, "begin")]

        async def reply(self, messages):
            return Reply("", reward=await asyncio.sleep(0, 2), done=True)

        async def end_episode(self):
            self.state["log"].append(await asyncio.sleep(0, "end"))

    episode = play(make(Waits), "bye")
    assert (episode.rewards[-1], episode.completion.state["log"]) == (3, ["begin", "end"])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "qwen3", "mistral_medium_3_5", "gemma4", "lfm2_2_5"])
def test_wherever_a_call_is_cut_it_never_runs_with_other_arguments(name):
    def remove(folder: str, only: str = "*"):
        removed.append((folder, only))

    removed, tokenizer = [], templates.tokenizer(name)
    env = make(tokenizer=tokenizer, tools=[remove], max_prompt_length=3000)
    message = Parsed("", [ToolCall("remove", {"folder": "docs", "only": "old_*.tmp"}, "call00000")]).message()
    whole = list(
        itertools.takewhile(
            lambda id: id not in env.vocabulary.eos_ids, env._encoder.chats.demonstration(CHAT, [message]).ids
        )
    )
    results = set()
    for env.max_turn_length in range(1, len(whole) + 1):
        play(env, whole[: env.max_turn_length])
        results.add(env._transcript.messages[-1]["content"].partition(".")[0])
    assert "Error: malformed call" in results
    # Mistral's form has no closing tag, which would show that a call is whole.
    assert set(removed) == (set() if "mistral" in name else {("docs", "old_*.tmp")})
