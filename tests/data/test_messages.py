"""One reading of a row: messages in each form that data sets use, as a prompt, a transcript and a pair."""

import json

import datasets
import pytest

from rl4text import Sample, UsageError
from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from tests.data.test_chats import assistant, user
from tests.data.test_files import table

ASK, YES, NO = user("Q?"), assistant("Y"), assistant("N")
SYSTEM = {"role": "system", "content": "Be brief."}
ADD, MUL = ({"name": name, "arguments": {"a": 1}} for name in ("add", "mul"))
CALLS = [{"type": "function", "function": function} for function in (ADD, MUL)]
RESULT = {"role": "tool", "content": "2"}


def load(rows, form="prompts", **keys):
    return load_data(DataSettings(train=rows, **keys), form=form).train


def valued(kind, value):
    return {"type": kind, "value": value}


FORMS = {
    "LLaMA-Factory": (
        [
            user([valued("text", "Q?")]),
            assistant([valued("reasoning", "Hm."), valued("tool_call", json.dumps(ADD))]),
            {"role": "tool", "content": [valued("text", "2")]},
        ],
        [ASK, assistant("", reasoning_content="Hm.", tool_calls=CALLS[:1]), RESULT],
    ),
    "Anthropic": (
        [
            ASK,
            assistant(
                [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "text", "text": "So:"},
                    {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}},
                    {"type": "tool_use", "id": "b", "name": "mul", "input": {"a": 1}},
                ]
            ),
            user(
                [
                    {"type": "tool_result", "tool_use_id": "a", "content": "2"},
                    {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "1"}]},
                    {"type": "text", "text": "Q?"},
                ]
            ),
        ],
        [
            ASK,
            assistant("So:", reasoning_content="Hm.", tool_calls=[CALLS[0] | {"id": "a"}, CALLS[1] | {"id": "b"}]),
            RESULT | {"name": "add", "tool_call_id": "a"},
            {"role": "tool", "content": "1", "name": "mul", "tool_call_id": "b"},
            ASK,
        ],
    ),
    "OpenAI's Responses": (
        [
            user([{"type": "input_text", "text": "Q?"}]),
            assistant([{"type": "output_text", "text": "N"}]),
            user(["Q", "?"]),
        ],
        [ASK, NO, ASK],
    ),
    "OpenAI's function_call": (
        [ASK, assistant("", function_call=ADD | {"arguments": '{"a": 1}'}), {"role": "function", "content": "2"}],
        [ASK, assistant("", tool_calls=CALLS[:1]), RESULT],
    ),
    "a refusal": ([ASK, assistant(None, refusal="N"), ASK], [ASK, NO, ASK]),
    "ms-swift": (
        [
            *(ASK, assistant("So:")),
            *({"role": "tool_call", "content": json.dumps(call)} for call in (ADD, MUL)),
            {"role": "tool_response", "content": "2"},
        ],
        [ASK, assistant("So:", tool_calls=CALLS), RESULT],
    ),
    "ShareGPT": (
        [
            {"from": "human", "value": "Q?", "weight": 0},
            {"from": "gpt", "value": "N", "weight": 1, "reasoning_content": "Hm."},
            {"from": "human", "value": "Q?"},
        ],
        [ASK, assistant("N", reasoning_content="Hm."), ASK],
    ),
    "other roles": ([ASK | {"role": "Human"}, NO | {"role": "model"}, ASK | {"role": "USER"}], [ASK, NO, ASK]),
    "bare calls": (
        [ASK, assistant("", tool_calls=json.dumps([ADD, {"name": "mul", "args": {"a": 1}}])), RESULT],
        [ASK, assistant("", tool_calls=CALLS), RESULT],
    ),
    "values": (
        [user(0), assistant({"é": True}), RESULT | {"content": [{"text": "a", "rank": 1}]}],
        [user("0"), assistant('{"é": true}'), RESULT | {"content": '[{"text": "a", "rank": 1}]'}],
    ),
}


@pytest.mark.parametrize("stored", [list, json.dumps], ids=["list", "JSON"])
@pytest.mark.parametrize(("given", "chat"), FORMS.values(), ids=FORMS)
def test_a_prompt_a_transcript_a_pair_and_a_reference_read_messages_alike(given, chat, stored):
    assert load([{"prompt": stored(given)}])[0].prompt == load([Sample(given)])[0].prompt == chat
    [transcript] = load([{"messages": stored([*given, YES])}], "answers")
    assert [*transcript.prompt, *transcript.ground_truth] == [*chat, YES]
    [pair] = load([{"chosen": stored([*given, YES]), "rejected": stored([*given, NO])}], "pairs")
    assert (pair.prompt, pair.meta["chosen"], pair.meta["rejected"]) == (chat, [YES], [NO])
    assert load([{"prompt": "Q?", "ground_truth": stored(given[1:])}], "answers")[0].ground_truth == chat[1:]


@pytest.mark.parametrize("form", ["LLaMA-Factory", "ShareGPT"])
def test_arrows_padding_changes_no_reading(form):
    given, chat = FORMS[form]
    assert load(datasets.Dataset.from_list([{"prompt": given}]))[0].prompt == chat


@pytest.mark.parametrize(
    "truth", [[{"from": "a", "value": 3}], [{"role": "admin", "content": 1}], json.dumps([ASK, YES]), "an assistant"]
)
def test_a_ground_truth_that_is_no_answer_in_messages_stays_as_it_is(truth):
    assert load([{"prompt": "Q?", "ground_truth": truth}])[0].ground_truth == truth


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (user([{"type": "input_audio", "input_audio": {}}]), "a part that is no text, .*input_audio"),
        (user([{"type": "text", "body": "Q?"}]), "a part without its text"),
        (assistant("", tool_calls=[{"tool": "add"}]), "a tool call should be JSON with name and arguments"),
        (assistant("", tool_calls="add(1)"), "a tool call should be JSON with name and arguments"),
        (assistant("Y", reasoning_content="\ud83d"), "unpaired surrogate"),
    ],
)
def test_a_message_that_cannot_be_read_whole_is_refused(message, problem):
    with pytest.raises(UsageError, match=f"row 1: .*{problem}"):
        load([{"prompt": [ASK, message, ASK]}])


@pytest.mark.parametrize("key", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": "false"}], ids=str)
def test_a_turn_without_weight_is_context(key):
    chat = [ASK, NO | key, ASK, YES | dict.fromkeys(key, 1), ASK, NO | key]
    [sample] = load([{"messages": chat}], "answers")
    assert (sample.prompt, sample.ground_truth) == (chat[:3], chat[3:4])
    assert load([{"messages": chat[:2]}], "answers")[0].ground_truth is None


def test_sharegpts_weight_is_read_and_a_fraction_is_refused():
    def rows(weight):
        turns = [("human", "Q?", 0), ("gpt", "N", weight), ("human", "Q?", 0), ("gpt", "Y", 1)]
        return [{"conversations": [dict(zip(("from", "value", "weight"), turn, strict=True)) for turn in turns]}]

    assert load(rows(0), "answers")[0].ground_truth == [YES]
    with pytest.raises(UsageError, match=r"row 1: A turn has weight: 0\.5"):
        load(rows(0.5), "answers")


def test_a_system_column_makes_every_prompt_of_its_source_a_chat():
    rows = [{"prompt": "Q?"}, {"prompt": "Q?", "system": ""}, {"prompt": "Q?", "system": "Be brief."}]
    assert [sample.prompt for sample in load(rows)] == [[ASK], [ASK], [SYSTEM, ASK]]
    assert [sample.prompt[0]["content"] for sample in load(rows, system="Rhyme.")] == ["Rhyme.", "Rhyme.", "Be brief."]
    assert [sample.prompt for sample in load(rows, chat_columns=False)] == ["Q?"] * 3
    assert load(rows[2:], prompt="{system} {prompt}")[0].prompt == "Be brief. Q?"
    assert load(rows[2:], ground_truth="system")[0].prompt == "Q?"


PAIR = {"chosen": "It is Y", "rejected": "It is N"}
WHOLE = {"chosen": [SYSTEM, ASK, YES], "rejected": [SYSTEM, ASK, NO]}


@pytest.mark.parametrize(
    ("form", "row", "keys", "problem"),
    [
        ("prompts", {"prompt": ""}, {}, "the prompt is empty"),
        ("prompts", {"prompt": " \n"}, {"system": "Be brief."}, "the prompt is empty"),
        ("prompts", {"prompt": [SYSTEM, user("")]}, {}, "the prompt is empty"),
        ("prompts", {"a": None, "b": ""}, {"prompt": "Say {a}{b}"}, "the prompt is empty"),
        ("prompts", {"a": "1"}, {"prompt": "{a} as {format}"}, r"in data.prompt, \{format\} is not a column"),
        ("prompts", {"a": "1", "n": 2}, {"prompt": "{a}^{n}"}, r"in data.prompt, \{n\} looks like LaTeX"),
        ("prompts", {"prompt": [SYSTEM, ASK], "system": "Rhyme."}, {}, "the column system is not used"),
        ("answers", {"messages": [user(""), YES]}, {}, "the prompt is empty"),
        ("answers", {"messages": [ASK, NO, ASK], "completion": "Y"}, {}, "the last message .* would be dropped"),
        ("pairs", PAIR | {"prompt": ""}, {}, "the prompt is empty"),
        ("pairs", {"question": "Sky?", "chosen": "The blue", "rejected": "The green"}, {}, "there is no prompt"),
        ("pairs", PAIR, {"chat": True}, "a chat needs a prompt"),
        ("pairs", WHOLE | {"prompt": "Why?"}, {}, "data.prompt gives another prompt"),
        ("pairs", WHOLE | {"q": "Q"}, {"prompt": "{q}?"}, "data.prompt gives another prompt"),
    ],
)
def test_a_row_that_is_unlikely_to_be_meant_is_refused_unless_the_user_says_so(form, row, keys, problem):
    with pytest.raises(UsageError, match=f"row 1: {problem}.* set data.strict to false"):
        load([row], form, **keys)
    assert len(load([row], form, strict=False, **keys)) == 1


@pytest.mark.parametrize("lacking", [{}, {"prompt": None}])
def test_one_pair_without_its_prompt_is_refused(lacking):
    with pytest.raises(UsageError, match="row 2: this pair has no prompt, and others have one"):
        load([PAIR | {"prompt": "Q?"}, PAIR | lacking], "pairs")


def test_an_image_needs_no_text_and_a_ready_made_sample_may_be_empty():
    assert [sample.prompt for sample in load([{"prompt": "", "image": "a.png"}, Sample("")])] == ["", ""]


@pytest.mark.parametrize(
    ("template", "keys", "shown"),
    [
        (r"{q} Write \boxed{answer}", {}, r"1+1 Write \boxed2"),
        (r"{q} Write \boxed{{answer}}", {}, r"1+1 Write \boxed{2}"),
        ("{q} Write <a>{answer}</a>", {"ground_truth": "answer"}, "1+1 Write <a>2</a>"),
        ("{q} {results}", {"ground_truth": "results.sum"}, '1+1 {"sum": 2}'),
        (r"{q} Write \boxed{n}", {"ground_truth": "n"}, r"1+1 Write \boxed2"),
    ],
)
def test_a_template_shows_the_ground_truth_only_if_the_user_says_so(template, keys, shown):
    rows = [{"q": "1+1", "answer": "2", "n": 2, "results": {"sum": 2}}]
    with pytest.raises(UsageError, match=r"shows the model its ground truth.* set data\.show_ground_truth"):
        load(rows, prompt=template, strict=False, **keys)
    assert load(rows, prompt=template, show_ground_truth=True, **keys)[0].prompt == shown


def test_the_remedies_for_doubtful_braces_work():
    row = {"q": "Q", "n": 2, "answer": "4", "labels": "yes"}
    [sample] = load([row], prompt=r"{q}^{{n}} is {answer}? Say { word } in \boxed{ labels }")
    assert load([row], prompt="Repeat {q}", ground_truth="q")[0].prompt == "Repeat Q"
    assert sample.prompt == r"Q^{2} is 4? Say { word } in \boxed{ labels }"


def test_a_table_gives_sharegpt_and_a_system_column(write):
    given, chat = FORMS["ShareGPT"]
    [sample] = load(write("a.csv", table([{"Prompt": json.dumps(given), "System": "Be brief."}])))
    assert sample.prompt == [SYSTEM, *chat]


@pytest.mark.parametrize(("form", "row"), [("answers", {"messages": json.dumps([ASK, YES]), "n": 1}), ("pairs", PAIR)])
def test_a_title_is_skipped_above_a_table_that_has_no_prompt_column(write, form, row):
    assert load(write("a.csv", f"Exported today\n\n{table([row])}"), form) == load(write("b.csv", table([row])), form)
