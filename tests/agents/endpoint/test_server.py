"""The endpoint over plain HTTP: keys, limits, refusals and retries."""

import contextlib
import http.client
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rl4text.agents.endpoint.server import MAX_REQUEST_BYTES, Endpoint
from rl4text.agents.endpoint.session import MOST_REFUSALS
from rl4text.support.settings import SettingError
from tests.agents.endpoint.test_history import TOOLS
from tests.data.test_chats import user
from tests.envs.talk import call
from tests.processes import wait_until

HI = {"messages": [user("Hi")]}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def test_a_key_works_only_while_its_episode_lasts(serve, endpoint):
    served = serve("Blue.")
    assert served.post(HI, Authorization="")[0] == served.post(HI, Authorization="Bearer sk-other")[0] == 401
    with endpoint.serving(served.session) as key:
        assert key != served.key and served.post(HI, Authorization=f"Bearer {key}")[0] == 200
    assert served.post(HI, Authorization=f"Bearer {key}")[0] == 401
    assert len(served.requests) == 1


def test_a_host_that_cannot_be_listened_on_is_named():
    with pytest.raises(SettingError, match="should be an address of this machine"):
        Endpoint("x" * 300)


def test_a_request_that_is_too_large_is_refused_before_its_body_is_sent(serve):
    served = serve("Blue.")
    assert served.post(b"", **{"Content-Length": str(MAX_REQUEST_BYTES + 1)})[0] == 413
    with contextlib.closing(http.client.HTTPConnection(*served.address, timeout=60)) as connection:
        connection.request("POST", CHAT, (b" " * (1 << 20) for _ in range(9)), {"X-Api-Key": served.key})
        assert connection.getresponse().status == 413


@pytest.mark.parametrize(
    ("route", "keys", "named"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"n": 2}, "n=2"),
        (CHAT, {"logit_bias": {"5": 100}}, "logit_bias"),
        (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        (CHAT, {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "image_url"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"stream": True, "stream_options": "usage"}, "stream_options"),
        (CHAT, {"messages": []}, "at least one message"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "'role'"),
        (RESPONSES, {"input": "Hi", "text": {"format": {"type": "json_schema"}}}, "text.format"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "no response with that id"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "add"}}, "tool_choice"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
    ],
)
def test_what_the_policy_cannot_do_is_refused_by_name(serve, route, keys, named):
    status, answer = (served := serve("Blue.")).post(HI | keys, route)
    assert (status, served.requests) == (400, []) and named in answer["error"]["message"]


def test_the_runs_sampling_holds_and_so_do_the_agents_limits(serve):
    served = serve("One. Two. Three.")
    assert served.chat(user("Hi"), temperature=0, top_p=0.1, n=1, presence_penalty=0)["content"] == "One. Two. Three."
    assert (served.requests[0].params.settings.temperature, served.requests[0].params.settings.top_p) == (1, None)
    choices = [served.post(HI | keys)[1]["choices"][0] for keys in ({"max_tokens": 3}, {"stop": " Th"})]
    assert [(one["message"]["content"], one["finish_reason"]) for one in choices] == [
        ("One", "length"),
        ("One. Two.", "stop"),
    ]
    assert len({request.seed for request in served.requests}) == 3


def test_tool_choice_and_parallel_calls_limit_the_calls_that_the_agent_gets(serve):
    served = serve(call(a=1, b=2) + call(a=3, b=4))
    options = {}, {"parallel_tool_calls": False}, {"tool_choice": "none"}
    assert [len(served.chat(user("Hi"), tools=TOOLS, **keys).get("tool_calls", ())) for keys in options] == [2, 1, 0]


@pytest.mark.parametrize(("env", "key"), [({"max_turns": 2}, "max_turns"), ({"max_episode_length": 9}, "max_episode")])
def test_an_episode_ends_at_its_limits(serve, env, key):
    served = serve("Blue.", **env)
    answers = [served.post(HI) for _ in range(3)]
    assert [status for status, _ in answers] == [200, 200, 400] and key in answers[2][1]["error"]["message"]
    assert sum(len(one.turn.tokens) for one in served.history.calls) == env.get("max_episode_length", 12)
    assert served.session.is_cut


def test_an_agent_that_is_stopped_for_its_long_prompts_counts_as_cut_whatever_it_sends_later(serve):
    served = serve("Blue.", max_prompt_length=50)
    served.chat(user("Hi"))
    statuses = [served.post({"messages": [user("x" * 100)]})[0] for _ in range(MOST_REFUSALS + 1)]
    assert statuses == [400] * MOST_REFUSALS + [401] and served.session.is_cut


def test_calls_in_parallel_share_the_episodes_tokens(serve):
    served = serve("Blue.", max_episode_length=9)
    served.may_answer.clear()
    connections = [served.send(HI) for _ in range(3)]
    wait_until(lambda: len(served.requests) == 3)
    served.may_answer.set()
    assert sorted(connection.getresponse().status for connection in connections) == [200, 200, 400]
    assert [len(one.turn.tokens) for one in served.history.calls] == [6, 3]


def test_a_turn_that_the_agent_never_saw_is_not_trained_on_and_a_retry_samples_nothing_again(serve):
    served = serve("One.", "Two.", "Three.")
    served.may_answer.clear()
    for number, text in enumerate(["Given up", "Hi"], 1):
        with contextlib.closing(served.send({"messages": [user(text)]})):
            wait_until(lambda number=number: len(served.requests) == number)
    wait_until(lambda: not served.session._n_waiting)
    served.may_answer.set()
    assert served.chat(user("Hi"))["content"] == "Two."
    retried = served.post(HI, **{"X-Stainless-Retry-Count": "1"})[1]  # The answer was lost on its way.
    assert retried["choices"][0]["message"]["content"] == "Two."
    assert [served.tokenizer.decode(one.turn.tokens) for one in served.history.calls] == ["Two.<|im_end|>"]
    assert served.chat(user("Hi"))["content"] == "Three."


KEYS = "role content type text name function arguments id tool_calls tool_call_id call_id output input parameters"
WORDS = "user assistant tool system text function function_call function_call_output tool_use tool_result {} \ud800"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(WORDS.split()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
)
FIELDS = "messages input tools system instructions stop tool_choice text stream stream_options chat_template_kwargs"


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(keys=st.dictionaries(st.sampled_from(FIELDS.split()), VALUES, max_size=2))
def test_any_json_gets_an_answer_or_a_400_and_only_an_answer_is_trained_on(serve, route, keys):
    served = serve("Blue.")
    with contextlib.closing(served.send(HI | {"input": "Hi"} | keys, route)) as connection:
        assert (connection.getresponse().status, len(served.history.calls)) in [(200, 1), (400, 0)]


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b"[" * 100_000, json.dumps({"messages": [user("\ud800")]}).encode()]
)
def test_a_body_that_is_no_request_gets_a_400(serve, body):
    assert serve("Blue.").post(body)[0] == 400
