"""Describing, parsing and running calls, good and bad."""

import asyncio
import contextlib
import enum
import functools
import json
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import cloudpickle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from transformers.utils import get_json_schema

from rl4text import UsageError
from rl4text.data.chats.calls import ToolCall, parse_tags
from rl4text.envs.tools import Toolbox
from tests import tiny
from tests.envs.talk import HURRY, Hasty, add, call, make, play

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


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Item(BaseModel):
    name: str = Field(description="As on the label.")
    size: Size = Size.SMALL


class Tree(BaseModel):
    children: list["Tree"] = []


def order(
    to: Annotated[str, Field(description="Who gets it.")],
    items: list[Item],
    copies: int = Field(2, gt=0, description="Of the receipt."),
):
    """Places an order.

    Args:
        items: What to order.
    """
    return [to, [item.size.value for item in items], copies]


def test_pydantics_descriptions_and_models_reach_the_model_and_check_its_calls():
    env = make(tools=[order], max_prompt_length=3000)
    parameters = env.chat_template_kwargs["tools"][0]["function"]["parameters"]
    descriptions = [schema["description"] for schema in parameters["properties"].values()]
    assert descriptions == ["Who gets it.", "What to order.", "Of the receipt."]
    fields = parameters["properties"]["items"]["items"]["properties"]
    assert (fields["name"]["description"], fields["size"]["enum"]) == ("As on the label.", ["small", "large"])
    assert parameters["required"] == ["to", "items"] and "$ref" not in json.dumps(parameters)
    good = {"to": "Al", "items": [{"name": "x", "size": "large"}]}
    results = play(env, call("order", **good), call("order", **good, copies=0), "").results
    assert results[0] == '["Al", ["large"], 2]' and "copies: Input should be greater than 0" in results[1]


def test_a_fully_documented_function_keeps_its_models_too_and_no_reference_dangles():
    def prune(tree: Tree):
        """Prunes.

        Args:
            tree: The tree.
        """

    parameters = Toolbox([prune], 1).schemas[0]["function"]["parameters"]
    assert parameters["properties"]["tree"]["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    assert parameters["$defs"] == Tree.model_json_schema()["$defs"]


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
    env, again = make(Hasty, tools=[hang, echo]), call("echo", text="here")
    assert play(env, call(hang.__name__) + again + HURRY, again, "").results == [
        f"Error: {hang.__name__} timed out after 0.2 s.",
        "Error: not run, as earlier calls took too long.",
        "here",
    ]


def test_many_slow_calls_cannot_outlast_a_turns_deadline():
    def slow():
        time.sleep(0.3)

    results = play(make(tools=[slow], tool_timeout=0.8), call("slow") * 5, "").results
    assert "not run" not in results[0] and results[3:] == ["Error: not run, as earlier calls took too long."] * 2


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


def test_off_the_main_thread_a_tool_runs_on_the_callers_and_is_only_found_to_be_late():
    def slow():
        time.sleep(0.3)

    def get_ident():
        return threading.get_ident()

    env = make(Hasty, tools=[get_ident, slow, echo])
    with ThreadPoolExecutor(1) as thread:
        turns = call("get_ident"), call("slow") + HURRY, call("echo", text="here"), ""
        results = thread.submit(play, env, *turns).result().results
        assert results == [
            str(thread.submit(threading.get_ident).result()),
            "Error: slow timed out after 0.2 s.",
            "here",
        ]


def test_a_tool_that_swallows_its_alarm_is_still_late():
    def stubborn():
        with contextlib.suppress(BaseException):
            time.sleep(30)
        return "ok"

    results = play(make(tools=[stubborn], tool_timeout=0.1), call("stubborn"), "").results
    assert results == ["Error: stubborn timed out after 0.1 s."]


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
