"""Describing, parsing and running calls, good and bad."""

import asyncio
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from rl4text import Reply, Sample, TextGenEnv, TextVecEnv, UsageError
from rl4text.data.chats.calls import ToolCall, parse_tags
from rl4text.envs.tools import Toolbox
from rl4text.envs.turns import Task
from rl4text.rewards.base import progress
from rl4text.support.event_loop import run
from tests import tiny
from tests.envs.talk import CHAT, add, call, make, play

FRAGMENTS = ["<tool_call>", "</tool_call>", "{", "}", "[", '"', '"name"', '"arguments"', ":", ",", '"add"', "\\", "\n"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)
prose = texts.filter(lambda text: "<tool_call>" not in text)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
calls = st.builds(ToolCall, texts, st.dictionaries(texts, values, max_size=2), st.none())


def spelt(call, space="", indent=None):
    return f"<tool_call>{space}{json.dumps(call._asdict(), indent=indent)}{space}</tool_call>"


@given(st.lists(st.tuples(prose, calls), max_size=3), prose, st.sampled_from(["", "\n"]), st.sampled_from([None, 2]))
def test_calls_among_prose_come_back_as_they_were_written(parts, last, space, indent):
    text = "".join(before + spelt(call, space, indent) for before, call in parts) + last
    assert parse_tags(text) == ("".join(before for before, _ in parts) + last, [call for _, call in parts], "")


@given(texts)
def test_any_text_parses_and_no_opened_call_goes_unnoticed(text):
    content, found, _ = parse_tags(text)
    assert bool(found) == ("<tool_call>" in text)
    assert any(found) or content == text


@given(calls, st.data())
def test_a_call_that_breaks_off_is_malformed(call, data):
    whole = spelt(call).removesuffix("</tool_call>")
    assert parse_tags(whole).calls == [call]
    assert parse_tags(whole[: data.draw(st.integers(len("<tool_call>"), len(whole) - 1))]).calls[0] is None


@pytest.mark.parametrize("rest", ['"arguments": "{\\"a\\": 1}"', '"parameters": {"a": 1}'])
def test_other_common_spellings_of_the_arguments_are_read(rest):
    assert parse_tags(f'<tool_call>{{"name": "f", {rest}}}</tool_call>').calls == [ToolCall("f", {"a": 1})]


def test_a_documented_function_has_the_schema_that_transformers_gives_it():
    assert Toolbox([add], 1).schemas == [get_json_schema(add)]


def test_a_function_needs_no_docstring_or_hints_and_a_partials_keywords_stay_hidden():
    def find(words: list[str], /, limit=3, *, key=None, lock: threading.Thread | None = None):
        return [words, limit, key]

    env = make(tools=[functools.partial(find, key="secret")])
    episode = play(env, call("find", words=["x"]), call("find", words=[], key="other"), "")
    parameters = env.chat_template_kwargs["tools"][0]["function"]["parameters"]
    assert (list(parameters["properties"]), parameters["required"]) == (["words", "limit", "lock"], ["words"])
    assert parameters["properties"]["words"]["items"] == {"type": "string"}
    assert "secret" not in episode.prompt
    assert episode.results[0] == '[["x"], 3, "secret"]'
    assert "bad arguments" in episode.results[1]


def fail(how: str):
    return {"raise": lambda: {}["key"], "exit": lambda: sys.exit(3)}[how]()


async def fail_later(how: str):
    await asyncio.sleep(0)
    fail(how)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("<tool_call>add(1, 2)</tool_call>", "malformed call. Write <tool_call>"),
        ('<tool_call>{"name": "add", "arguments": [1, 2]}</tool_call>', "malformed call"),
        ('<tool_call>{"name": "\\ud800"}</tool_call>', "malformed call"),
        ("<tool_call>[]</tool_call>", "malformed call"),
        (call("sum"), "there is no tool sum. Choose from: add, fail, fail_later."),
        (call(a=1), "bad arguments for add: missing a required argument: 'b'"),
        (call(a=1, b=2, c=3), "unexpected keyword argument 'c'"),
        (call(a="one", b=2), "bad arguments for add: a: Input should be a valid integer"),
        (call("fail", how="raise"), "fail raised KeyError: 'key'"),
        (call("fail", how="exit"), "fail raised SystemExit: 3"),
        (call("fail_later", how="raise"), "fail_later raised KeyError"),
        (call("fail_later", how="exit"), "SystemExit(3)"),
    ],
)
def test_a_bad_call_gets_a_short_message_and_the_episode_goes_on(turn, message):
    episode = play(make(tools=[add, fail, fail_later]), turn, call(a="1", b=2), "3")
    error, result = episode.results
    assert message in error and len(error) < 130 and error in episode.text
    assert (result, episode.rewards[-1], episode.completion.finished) == ("3", 1, True)
    assert episode.completion.tool_calls == (1 if "malformed" in message else 2)


def sleeps():
    time.sleep(30)


def spins():
    while True:
        try:
            sum(range(100))
        except Exception:
            continue


def holds_the_gil():
    return 9**9 ** int("9")


def backtracks():
    return re.match("(a+)+$", "a" * 50 + "!")


async def waits():
    await asyncio.sleep(30)


async def blocks_the_loop():
    time.sleep(3)


async def echo(text):
    return text


@pytest.mark.parametrize("hang", [sleeps, spins, holds_the_gil, backtracks, waits, blocks_the_loop])
def test_a_tool_that_hangs_is_given_up_and_later_turns_work(hang):
    env, again = make(tools=[hang, echo], tool_timeout=0.2), call("echo", text="here")
    assert play(env, call(hang.__name__) + again, again, "").results == [
        f"Error: {hang.__name__} timed out after 0.2 s.",
        "Error: not run, as earlier calls took too long.",
        "here",
    ]


def test_many_slow_calls_cannot_outlast_a_turns_deadline():
    def slow():
        time.sleep(0.3)

    results = play(make(tools=[slow], tool_timeout=0.8), call("slow") * 5, "").results
    assert results[0] == "null" and results[3:] == ["Error: not run, as earlier calls took too long."] * 2


def test_a_cancelled_tool_is_an_error_like_any_other():
    def cancelled():
        raise asyncio.CancelledError("gone")

    assert play(make(tools=[cancelled]), call("cancelled"), "").results == [
        "Error: cancelled raised CancelledError: gone"
    ]


def test_a_number_will_do_for_a_text():
    def double(text: str):
        return text * 2

    assert play(make(tools=[double]), call("double", text=42), "").results == ["4242"]


def test_a_call_that_is_only_thought_of_is_not_made():
    thought = f"<think>No <tool_call>, or {call(a=1, b=1)}?</think>"
    assert parse_tags(thought + call(a=1, b=2)) == (thought, [ToolCall("add", {"a": 1, "b": 2})], "")


class Counting(TextGenEnv):
    def reply(self, messages):
        return Reply(f"reply of {os.getpid()}")


@pytest.mark.slow
def test_an_episode_that_outlives_its_worker_keeps_the_answers_that_the_model_saw():
    def whoami():
        return f"tool of {os.getpid()}"

    tokenizer = tiny.byte_tokenizer()
    turns = [tokenizer.encode(f"{turn}<|im_end|>") for turn in (call("whoami"), "Hm", "Done")]
    env_fn = functools.partial(make, Counting, tools=[whoami], max_turns=3)
    with contextlib.closing(TextVecEnv([env_fn], n_workers=1)) as env:
        run(env.environments.start(0, Task(0, Sample(CHAT)), 0, progress))
        *_, before = (run(env.environments.play(0, turn)) for turn in turns[:2])
        os.kill(first := env.environments.pool._supervisor.workers[0]._process.pid, signal.SIGKILL)
        after = run(env.environments.play(0, turns[2]))
    assert after.ids.tolist() == before.ids.tolist() + turns[2]
    said = [message["content"] for message in after.info["completion"].messages]
    assert said[2:5] == [f"tool of {first}", "Hm", f"reply of {first}"] and said[6] != said[4]


def test_off_the_main_thread_an_endless_loop_is_stopped_too():
    env = make(tools=[spins, add, fail], tool_timeout=0.2)
    with ThreadPoolExecutor(1) as threads:
        episode = threads.submit(play, env, call("spins"), call(a=1, b=2), call("fail", how="raise"), "").result()
    assert episode.results == ["Error: spins timed out after 0.2 s.", "3", "Error: fail raised KeyError: 'key'"]
    for thread in threading.enumerate():
        if thread.name == "rl4text-tool":
            thread.join(5)
            assert not thread.is_alive()


def test_off_the_main_thread_the_process_that_a_late_tool_waits_for_is_ended():
    started = []

    def waits_for_a_process():
        started.append(subprocess.Popen(["sleep", "60"]))
        started[0].wait()

    with ThreadPoolExecutor(1) as threads:
        env = make(tools=[waits_for_a_process], tool_timeout=0.5)
        assert "timed out" in threads.submit(play, env, call("waits_for_a_process"), "").result().results[0]
    assert started[0].wait(10) is not None


def test_the_programs_own_alarm_is_put_back():
    handler, timer = signal.signal(signal.SIGALRM, print), signal.setitimer(signal.ITIMER_REAL, 100)
    try:
        play(make(tools=[add]), call(a=1, b=2))
        assert signal.getsignal(signal.SIGALRM) is print
        assert 50 < signal.getitimer(signal.ITIMER_REAL)[0] < 100
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def test_long_output_is_cut_by_tokens_and_any_result_becomes_text():
    results = iter(["ab" * 5, "ab" * 10**6, "\ud800", None, {"é": 1}, {1}])
    env = make(tools=[lambda: next(results)], max_tool_output=9)
    assert play(env, call("lambda") * 6, "").results == ["ab" * 5, "ab" * 9 + "...", "?", "null", '{"é": 1}', "{1}"]


def test_a_response_template_decides_how_calls_are_parsed():
    tokenizer = tiny.byte_tokenizer()
    call_form = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {
        "open_pattern": r"@(?P<name>\w+)",
        "close": ";",
        "content": "json",
        "repeats": True,
        "transform": call_form,
    }
    fields = {"tool_calls": field, "content": {"close": "<|im_end|>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    episode = play(make(tokenizer=tokenizer, tools=[add]), 'So @add{"a": 1, "b": 2};', "@add{oops;", call(a=1, b=1))
    assert episode.results == ["3", "Error: malformed call."]


def test_a_template_that_shows_tools_but_no_calls_is_warned_of():
    with pytest.warns(UserWarning, match="model.response_template"):
        play(make(tokenizer=tiny.byte_tokenizer("{{ tools }}" + tiny.CHATML), tools=[add]), "")


def test_an_environment_with_tools_pickles_after_use():
    env = make(tools=[add, echo])
    play(env, call("echo", text="x"), "")
    assert play(cloudpickle.loads(cloudpickle.dumps(env)), call(a=1, b=2), "").results == ["3"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": [add, add]}, "Two tools are called add"),
        ({"tools": [3]}, "should be a function or file.py:function"),
        ({"tools": "nowhere.py:add"}, "no Python file"),
        ({"max_turns": 0}, "max_turns should be greater"),
        ({"tool_timeout": 0}, "tool_timeout should be greater"),
        ({"tools": [add], "samples": ["Hi"], "max_prompt_length": 50}, "the tools' description take"),
    ],
)
def test_misuse_is_named(keys, message):
    with pytest.raises(UsageError, match=message):
        make(**keys)
