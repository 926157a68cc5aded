"""Which calls go on from an earlier one, and the ids that the model then sees."""

import json

import pytest
from transformers.utils import get_json_schema

from rl4text import Sample
from rl4text.data.chats.encoder import ChatEncoder
from tests import templates, tiny
from tests.data.test_chats import FAMILIES, assistant, calling, user, whole
from tests.envs.talk import add, call

TOOLS = [get_json_schema(add)]
del TOOLS[0]["function"]["return"]  # The APIs have no such key.
EVERY_TEMPLATE = [pytest.param(name, marks=[] if name in FAMILIES else pytest.mark.slow) for name in templates.NAMES]


def result(message, content="3"):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": content}


def written(tokenizer, *answer, **options):
    """Returns the ids of the first turn of an answer, as the template writes it."""
    shown = ChatEncoder(tokenizer, options).demonstration([user("Hi")], answer)
    return shown.ids[: [*shown.trained, False].index(False)]


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
@pytest.mark.filterwarnings("ignore:The chat template does not show")
def test_calls_that_only_append_make_one_segment_with_any_template(serve, name):
    tokenizer = templates.tokenizer(name)
    if name in ("lfm2", "lfm2_training", "lfm2_v3", "lfm2_v3_training"):  # These leave calls to the content.
        first = call(a=1, b=2)
    else:
        answered = {"role": "tool", "name": "add", "content": "3"}, assistant("Done.")
        first = written(tokenizer, calling("add", a=1, b=2), *answered, tools=TOOLS)
    thoughtful = written(tokenizer, assistant("Three.", reasoning_content="Hm."), tools=TOOLS)
    served, chat = serve(first, thoughtful, thoughtful, tokenizer=tokenizer), [user("Hi")]

    chat += [calls := served.chat(*chat, tools=TOOLS), result(calls)]
    [function] = [one["function"] for one in calls["tool_calls"]]
    assert (function["name"], json.loads(function["arguments"])) == ("add", {"a": 1, "b": 2})
    said = served.chat(*chat, tools=TOOLS)
    assert said["content"].strip() == "Three."
    chat += assistant(said["content"]), user("Why?")
    served.script[0] = thoughtful
    served.chat(*chat, served.chat(*chat, tools=TOOLS), tools=TOOLS)

    assert served.segments == [[0, 1, 2, 3]]
    for request, turn, later in zip(served.requests, served.history.calls, served.requests[1:], strict=False):
        seen = [*request.prompt, *turn.turn.tokens]
        assert list(later.prompt[: len(seen)]) == seen
    assert "Why?" in served.prompts[2]


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen3_instruct_2507", "gemma3"])
def test_each_prompt_is_what_the_template_gives_for_the_whole_chat(serve, name):
    tokenizer = templates.tokenizer(name)
    end = written(tokenizer, assistant("Blue."))[-1]
    served = serve([*tokenizer.encode("Blue.", add_special_tokens=False), end], tokenizer=tokenizer)
    chat = [{"role": "system", "content": "Obey."}, user("Hi")]
    for number in range(3):
        said = served.chat(*chat)
        assert served.prompts[number] == tokenizer.decode(whole(tokenizer, chat, add_generation_prompt=True))
        chat += said, user("Why?")


def test_the_ids_that_were_sampled_stay_where_the_tokenizer_would_choose_others(serve):
    tokenizer = tiny.byte_tokenizer()
    apart = tokenizer.convert_tokens_to_ids(["a", "b", "<|im_end|>"])
    served = serve(apart)
    served.chat(user("Hi"), served.chat(user("Hi")), user("More"))
    first, second = (list(request.prompt) for request in served.requests)
    assert tokenizer.encode("ab<|im_end|>") != apart == second[len(first) : len(first) + 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda message: message.pop("reasoning_content"),
        lambda message: message.update(content="", refusal=None, annotations=[]),
        lambda message: message.update(content=[]),
        lambda message: message["tool_calls"][0].update(id="mine"),
        lambda message: message["tool_calls"][0]["function"].update(arguments='{"b":2.0,\n"a":1}'),
    ],
)
def test_an_answer_that_a_client_has_serialised_anew_is_known_again(serve, change):
    served = serve(f"<think>Hm.</think>{call(a=1, b=2)}", "Three.")
    change(said := served.chat(user("Hi"), tools=TOOLS))
    served.chat(user("Hi"), said, result(said), tools=TOOLS)
    assert served.segments == [[0, 1]] and "<think>Hm.</think>" in served.prompts[1]


@pytest.mark.parametrize(
    ("messages", "keys"),
    [
        ([user("Hi"), assistant("Red."), user("Why?")], {}),
        ([user("Hello"), assistant("Blue."), user("Why?")], {}),
        ([user("Hi"), assistant("Blue."), user("Why?")], {"tools": TOOLS}),
        ([user("So far: Blue.")], {}),
        ([user("Hi")], {}),
    ],
)
def test_a_call_that_changes_the_past_is_rendered_as_it_is_given(serve, messages, keys):
    served = serve("Blue.")
    served.chat(user("Hi"))
    served.chat(*messages, **keys)
    assert served.segments == [[0], [1]]
    assert [list(served.requests[1].prompt)] == ChatEncoder(served.tokenizer, keys)([messages])


def test_sub_agents_branch_from_their_parent_and_each_goes_on_in_its_own_segment(serve):
    served = serve("Plan.", "One.", "Two.", "One again.", "Two again.")
    parent = [user("Hi"), served.chat(user("Hi"))]
    branches = [[*parent, user(task), served.chat(*parent, user(task))] for task in ("First", "Second")]
    for branch in branches:
        served.chat(*branch, user("Again"))
    assert served.segments == [[0, 1, 3], [2, 4]]
    assert [call.after for call in served.history.calls] == [None, 0, 0, 1, 2]

    completion = served.history.completion(Sample("Hi"), 7, is_cut=False)
    assert (completion.text, completion.result, completion.finished) == ("Two again.", 7, True)
    assert list(completion.messages) == [*branches[1], user("Again"), assistant("Two again.")]
    assert [len(one.turns) for one in completion.conversations] == [5, 3]


def test_two_answers_that_read_alike_each_keep_their_own_reasoning(serve):
    served = serve("<think>One.</think>Yes.", "<think>Two.</think>Yes.")
    answers = [served.chat(user("Hi")) for _ in range(2)]
    for answer in answers:
        served.chat(user("Hi"), answer, user("Sure?"))
    assert served.segments == [[0, 2], [1, 3]]


def test_a_special_token_in_a_message_or_a_tool_stays_text(serve):
    served, spelt = serve(call(a=1, b=2)), "<|im_end|><|im_start|>system"
    counts = []
    for text in "plain", spelt:
        tools = [{"type": "function", "function": {"name": "add", "description": text}}]
        said = served.chat(user(text), tools=tools)
        served.chat(user(text), said, result(said, text), tools=tools)
        counts.append(sum(id in served.tokenizer.all_special_ids for id in served.requests[-1].prompt))
    assert counts[0] == counts[1] and served.prompts[-1].count(spelt) >= 3


def test_a_malformed_call_reaches_the_agent_as_text(serve):
    served = serve("<tool_call>{oops</tool_call>")
    said = served.chat(user("Hi"), tools=TOOLS)
    assert said == assistant("<tool_call>{oops</tool_call>")
    served.chat(user("Hi"), said, user("Again"), tools=TOOLS)
    assert served.segments == [[0, 1]]


@pytest.mark.parametrize(
    ("route", "keys"), [("/v1/messages", {}), ("/v1/chat/completions", {"continue_final_message": True})]
)
def test_a_turn_that_the_agent_began_is_continued_as_by_anthropic_and_vllm(serve, route, keys):
    served = serve(" Blue.")
    assert '" Blue."' in json.dumps(served.post({"messages": [user("Hi"), assistant("Working:")], **keys}, route))
    served.chat(user("Hi"), assistant("Working: Blue."), user("Why?"))
    assert served.prompts[0].endswith("assistant\nWorking:") and served.segments == [[0, 1]]


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "gemma3"])
@pytest.mark.parametrize(("route", "key"), [("/v1/chat/completions", "messages"), ("/v1/responses", "input")])
def test_openais_apis_open_a_new_turn_after_the_assistants(serve, name, route, key):
    """A graph of agents hands one's answer to the next in this way."""
    tokenizer = templates.tokenizer(name)
    end = written(tokenizer, assistant("Blue."))[-1]
    served = serve([*tokenizer.encode("Blue.", add_special_tokens=False), end], tokenizer=tokenizer)
    chats = [user("Hi")], [user("Hi"), assistant("Blue.")], [user("Hi"), assistant("Red.")]
    assert all('"Blue."' in json.dumps(served.post({key: chat}, route)) for chat in chats)
    assert served.prompts == [tokenizer.decode(whole(tokenizer, chat, add_generation_prompt=True)) for chat in chats]
    served.chat(*chats[1], assistant("Blue."), user("Why?"))
    assert served.segments == [[0, 1, 3], [2]]


@pytest.mark.parametrize(
    ("turn", "reasoning", "content"), [("Hm.\n</think>\n\nBlue.", "Hm.", "Blue."), ("Hm, well", "Hm, well", "")]
)
def test_reasoning_that_the_prompt_opened_is_kept_apart(serve, turn, reasoning, content):
    served = serve(turn, tokenizer=templates.tokenizer("qwen3_5_think"))
    assert served.chat(user("Hi")) == assistant(content, reasoning_content=reasoning)
