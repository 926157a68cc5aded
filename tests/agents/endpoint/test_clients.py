"""The three APIs, as the real clients and SDKs use them."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from rl4text.support.user_code import load_object
from tests.agents.endpoint.test_history import TOOLS
from tests.data.test_chats import user
from tests.envs.talk import add, call
from tests.envs.test_example_envs import ENVS
from tests.processes import wait_until
from tests.test_docs import last_metrics, manual, models, shell  # noqa: F401

pytestmark = pytest.mark.cluster

SCRIPT = f"<think>Hm.</think>Adding.{call(a=1, b=2)}", "<think>So.</think>Three.", "Bye."
FUNCTION = TOOLS[0]["function"]
streamed_or_not = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def openai_client(served, **options):
    import openai

    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=served.key, _strict_response_validation=True, **options)


def anthropic_client(served):
    import anthropic

    return anthropic.Anthropic(base_url=f"{served.url}/v1", api_key=served.key, _strict_response_validation=True)


def assert_one_conversation(served, n_calls=2):
    assert served.segments == [list(range(n_calls))]
    assert f"{SCRIPT[0]}<|im_end|>\n<|im_start|>user\n<tool_response>3</tool_response>" in served.prompts[1]


def sizes(served, number):
    return len(served.requests[number].prompt), len(served.history.calls[number].turn.tokens)


@streamed_or_not
def test_chat_completions(serve, streams):
    def ask():
        keys = {"model": "any", "messages": chat, "tools": [{**TOOLS[0], "function": FUNCTION | {"strict": True}}]}
        if not streams:
            return client.chat.completions.create(**keys)
        with client.chat.completions.stream(**keys, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    client, chat = openai_client(served := serve(*SCRIPT)), [user("Hi")]
    [first] = ask().choices
    assert (first.message.reasoning_content, first.message.content) == ("Hm.", "Adding.")
    [asked] = first.message.tool_calls
    assert (first.finish_reason, json.loads(asked.function.arguments)) == ("tool_calls", {"a": 1, "b": 2})
    chat += first.message, {"role": "tool", "tool_call_id": asked.id, "content": "3"}
    second = ask()
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Three.", "stop")
    assert (second.usage.prompt_tokens, second.usage.completion_tokens) == sizes(served, 1)
    assert_one_conversation(served)
    assert [model.id for model in client.models.list()] == ["policy"]


@streamed_or_not
@pytest.mark.parametrize("by_id", [False, True], ids=["by items", "by id"])
def test_responses(serve, streams, by_id):
    def ask(**keys):
        keys |= {"model": "any", "instructions": "Obey.", "tools": [{"type": "function", **FUNCTION}]}
        if not streams:
            return client.responses.create(**keys)
        with client.responses.stream(**keys) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            response = stream.get_final_response()
            assert text == response.output_text
            return response

    client = openai_client(served := serve(*SCRIPT))
    thought, _, asked = (first := ask(input="Hi")).output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "Adding.")
    assert json.loads(asked.arguments) == {"a": 1, "b": 2}
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "3"}
    second = (
        ask(input=[result], previous_response_id=first.id) if by_id else ask(input=[user("Hi"), *first.output, result])
    )
    assert (second.output_text, second.status) == ("Three.", "completed")
    assert (second.usage.input_tokens, second.usage.output_tokens) == sizes(served, 1)
    assert_one_conversation(served)


@streamed_or_not
def test_messages(serve, streams):
    def ask():
        if not streams:
            return client.messages.create(**keys, max_tokens=200)
        with client.messages.stream(**keys, max_tokens=200) as stream:
            return stream.get_final_message()

    client, chat = anthropic_client(served := serve(*SCRIPT)), [user("Hi")]
    tool = {"name": "add", "description": "Adds.", "input_schema": FUNCTION["parameters"]}
    keys = {"model": "any", "system": "Obey.", "messages": chat, "tools": [tool]}
    thought, said, asked = (first := ask()).content
    assert (thought.thinking, said.text, asked.input) == ("Hm.", "Adding.", {"a": 1, "b": 2})
    chat += (
        {"role": "assistant", "content": first.content},
        user([{"type": "tool_result", "tool_use_id": asked.id, "content": "3"}]),
    )
    counted, second = client.messages.count_tokens(**keys), ask()
    assert (first.stop_reason, second.stop_reason, second.content[-1].text) == ("tool_use", "end_turn", "Three.")
    assert (second.usage.input_tokens, second.usage.output_tokens) == sizes(served, 1)
    assert counted.input_tokens == second.usage.input_tokens
    assert_one_conversation(served)


def test_a_turn_that_was_cut_or_stopped_says_so_in_each_api(serve):
    served = serve("One. Two.")
    cut = openai_client(served).responses.create(model="any", input="Hi", max_output_tokens=3)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("One", "incomplete", "max_output_tokens")
    ask, keys = anthropic_client(served).messages.create, {"model": "any", "messages": [user("Hi")]}
    assert ask(**keys, max_tokens=3).stop_reason == "max_tokens"
    stopped = ask(**keys, max_tokens=99, stop_sequences=[" Tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One.", "stop_sequence", " Tw")


def test_each_client_raises_its_own_errors(serve):
    import anthropic
    import openai

    served, long = serve("Blue.", max_prompt_length=50), [user("x" * 100)]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 50 tokens") as caught:
        openai_client(served).chat.completions.create(model="any", messages=long)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as caught:
        openai_client(served).responses.create(model="any", input=long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 119 tokens > 50 maximum"):
        anthropic_client(served).messages.create(model="any", messages=long, max_tokens=9)
    with pytest.raises(openai.NotFoundError, match="no route POST /embeddings"):
        openai_client(served).embeddings.create(model="any", input="Hi")
    served.key = "sk-other"
    with pytest.raises(openai.AuthenticationError):
        openai_client(served).responses.create(model="any", input="Hi")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic_client(served).messages.create(model="any", messages=long, max_tokens=9)


def test_a_client_that_times_out_and_retries_trains_one_turn(serve):
    import openai

    def answer_the_retry(request):
        if request.headers["x-stainless-retry-count"] == "1":
            wait_until(lambda: served.session._unclaimed or served.session.refusals)  # It has seen the client hang up.
            request.extensions["timeout"] = dict.fromkeys(request.extensions["timeout"], 60)
            served.may_answer.set()

    served = serve("One.", "Two.")
    served.may_answer.clear()
    http = openai.DefaultHttpxClient(event_hooks={"request": [answer_the_retry]})
    client = openai_client(served, timeout=0.5, max_retries=1, http_client=http)
    assert client.responses.create(model="any", input="Hi").output_text == "One."
    assert (len(served.requests), served.segments) == (1, [[0]])


@streamed_or_not
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk(serve, api, streams):
    import agents
    import openai

    async def run(items):
        client = openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key=served.key)
        agent = agents.Agent("Adder", tools=[agents.function_tool(add)], model=getattr(agents, api)("any", client))
        if not streams:
            return await agents.Runner.run(agent, items)
        result = agents.Runner.run_streamed(agent, items)
        assert [event async for event in result.stream_events()]
        return result

    served = serve(*SCRIPT)
    assert (first := asyncio.run(run("Hi"))).final_output == "Three."
    assert asyncio.run(run([*first.to_input_list(), user("Thanks")])).final_output == "Bye."
    assert_one_conversation(served, 3)


@streamed_or_not
@pytest.mark.parametrize("use_responses_api", [False, True], ids=["chat", "responses"])
def test_langgraph(serve, use_responses_api, streams):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    served = serve(*SCRIPT)
    options = {"use_responses_api": use_responses_api, "streaming": streams}
    model = ChatOpenAI(model="any", base_url=f"{served.url}/v1", api_key=served.key, **options).bind_tools([add])
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([add]))
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    assert graph.compile().invoke({"messages": [user("Hi")]})["messages"][-1].text == "Three."
    assert_one_conversation(served)


@pytest.mark.slow
def test_the_example_on_the_agents_sdk_calls_its_mcp_tool(serve):
    served, track = serve(call("track", number=4821), "There."), load_object(f"{ENVS}/parcel_server.py:track")
    code = "import asyncio, sys, parcel_agent; print(asyncio.run(parcel_agent.answer(*sys.argv[1:])))"
    command = [sys.executable, "-c", code, "Where is my parcel 4821?", f"{served.url}/v1", served.key, "any"]
    assert subprocess.check_output(command, cwd=ENVS, text=True) == "There.\n"
    assert served.segments == [[0, 1]] and f"<tool_response>{track(4821)}</tool_response>" in served.prompts[1]


@pytest.mark.slow
def test_the_manuals_agent_trains(manual, capsys):  # noqa: F811
    for name, language, code in manual.blocks("agents")[:3]:
        if name:
            Path(name).write_text(code)
        elif language == "sh":
            shell(code)
    assert "Calls: 2. Conversations: 2." in capsys.readouterr().out
    last = last_metrics("runs/agent")
    assert (last["step"], last["reward/failed"], last["segments/mean"]) == (2, 0, 2)
