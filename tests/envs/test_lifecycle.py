"""`begin_episode`, `end_episode`, methods as tools, and the limit on a turn."""

import dataclasses

import pytest
from gymnasium.wrappers import TimeLimit

from rl4text import Reply, Sample, TextGenEnv, UsageError
from rl4text.envs.whole_turns import play_turn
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
