"""Pairs and transcripts, from rows to the tokens that are trained on."""

import json

import datasets
import pytest

from rl4text import UsageError
from rl4text.data.encoding.classifier_input import RewardModelInput
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.data.encoding.stored import StoredEncoder
from rl4text.data.load import load_data
from rl4text.data.samples.pairs import pair_of
from rl4text.data.samples.references import answers_of
from rl4text.data.samples.template_columns import template_options
from rl4text.data.samples.transcripts import Transcript
from rl4text.data.settings import DataSettings
from tests import templates, tiny

ASK, YES, NO = (
    {"role": role, "content": text} for role, text in [("user", "Q?"), ("assistant", "Y"), ("assistant", "N")]
)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
CHAT = [ASK, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}, YES, ASK, NO]


def load(rows, form, **keys):
    return load_data(DataSettings(train=rows, **keys), form=form).train


def encoder(tokenizer, max_prompt_length, max_episode_length):
    return StoredEncoder(PromptEncoder(tokenizer, max_prompt_length), max_episode_length, apart=False)


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        ({"prompt": "Q?", "chosen": [ASK, YES], "rejected": [ASK, NO]}, {}, ([ASK], [YES], [NO])),
        ({"prompt": "Q?", "chosen": [YES], "rejected": NO}, {}, ([ASK], [YES], [NO])),
        ({"chosen": [ASK, YES, ASK, YES], "rejected": [ASK, YES, ASK, NO]}, {}, ([ASK, YES, ASK], [YES], [NO])),
        ({"chosen": [ASK, YES], "rejected": [ASK, YES]}, {}, ([ASK], [YES], [YES])),
        (
            {
                "conversations": [{"from": "human", "value": "Q?"}],
                "chosen": {"from": "gpt", "value": "Y"},
                "rejected": NO,
            },
            {"prompt": "conversations"},
            ([ASK], [YES], [NO]),
        ),
        ({"Chosen": "It is Y", "Rejected": "It is N"}, {}, ("It is", " Y", " N")),
        (
            {"q": "Q", "a": 1, "b": 2},
            {"prompt": "{q}?", "chosen": "a", "rejected": "b", "chat": True},
            ([ASK], "1", "2"),
        ),
    ],
)
def test_a_pair_is_a_prompt_and_two_answers(row, keys, expected):
    [sample] = load([row], "pairs", **keys)
    assert (sample.prompt, sample.meta["chosen"], sample.meta["rejected"]) == expected


@pytest.mark.parametrize(
    ("form", "row", "message"),
    [
        ("pairs", {"prompt": "Q", "chosen": "Y"}, "row 1: no column 'rejected', which data.rejected"),
        ("pairs", {"prompt": "Q", "chosen": "Y", "rejected": None}, "rejected should be text, or messages"),
        ("pairs", {"chosen": [YES], "rejected": [NO]}, "should begin with the same prompt"),
        ("pairs", {"chosen": [ASK, YES], "rejected": "N"}, "should begin with the same prompt"),
        ("pairs", {"chosen": [ASK, YES, ASK], "rejected": [ASK, NO]}, "start and end with the assistant"),
        ("pairs", {"chosen": "Y", "rejected": "N", "margin": "0,5"}, "row 1: margin should be a number"),
        ("pairs", {"chosen": "Y", "rejected": "N", "tools": "Any tool!"}, "row 1: tools should be a list"),
        ("answers", {"messages": [ASK, YES], "chat_template_kwargs": 1}, "chat_template_kwargs should be a mapping"),
        ("answers", {"messages": "Hello"}, "messages should be a list of messages"),
        ("answers", {"messages": [ASK, YES, NO]}, "two assistant messages are in a row"),
        ("answers", {"conversations": [{"from": "function_call", "value": "add(1)"}]}, "should be JSON"),
    ],
)
def test_a_row_that_is_neither_is_refused(form, row, message):
    with pytest.raises(UsageError, match=message):
        load([row], form)


def test_a_table_gives_margins_as_numbers(tmp_path):
    (tmp_path / "pairs.csv").write_text("Prompt,Chosen,Rejected,Margin\nQ,Y,N,0.5\nR,Y,N,\n")
    assert [sample.meta["margin"] for sample in load(str(tmp_path / "pairs.csv"), "pairs")] == [0.5, 0]


def test_anthropics_tools_get_the_form_that_templates_read():
    tool = {"name": "add", "description": "Adds.", "input_schema": TOOL["parameters"]}
    assert template_options({"tools": [tool]}, "") == {"tools": [{"type": "function", "function": TOOL}]}


def test_arrows_padding_is_no_part_of_a_tools_schema():
    def schema(**properties):
        return [{"type": "function", "function": TOOL | {"parameters": {"properties": properties}}}]

    rows = [{"messages": [ASK, YES], "tools": schema(**{name: {"type": "string"}})} for name in "ab"]
    samples = load(datasets.Dataset.from_list(rows), "answers")
    assert [template_options(sample.meta, "")["tools"] for sample in samples] == [row["tools"] for row in rows]
    assert template_options({"tools": (tools := schema(a={"default": None}))}, "") == {"tools": tools}


def test_sharegpt_is_read_as_the_same_messages():
    values = ["Q?", json.dumps(CALL["function"]), "2", "Y", "Q?", "N", "Bye"]
    speakers = ["human", "function_call", "observation", "gpt", "human", "gpt", "human"]
    [sample] = load(
        [{"conversations": [{"from": s, "value": v} for s, v in zip(speakers, values, strict=True)]}], "answers"
    )
    assert [*sample.prompt, *sample.ground_truth] == CHAT


@pytest.mark.parametrize(
    ("keys", "roles"), [(("role", "content"), ["User", "ASSISTANT "]), (("from", "value"), ["Human", "GPT"])]
)
def test_a_role_may_have_any_letter_case(keys, roles):
    chat = [dict(zip(keys, pair, strict=True)) for pair in zip(roles * 2, ["Q?", "Y", "Q?", "N"], strict=True)]
    [sample] = load([{"messages": chat}], "answers")
    assert [*sample.prompt, *sample.ground_truth] == [ASK, YES, ASK, NO]


def test_a_transcript_loses_no_last_turn_to_an_unknown_role():
    with pytest.raises(UsageError, match="the role 'agent' follows the last assistant message"):
        load([{"messages": [ASK, YES, ASK, {"role": "agent", "content": "N"}]}], "answers")


def test_messages_beside_a_ground_truth_stay_a_prompt():
    rows = [{"messages": [ASK, YES, ASK]}, {"messages": [ASK], "ground_truth": "Y"}]
    data = load_data(DataSettings(train=rows, eval=[{"messages": [ASK, NO, ASK]}], prompt="messages"), form="answers")
    samples = [*data.train, *data.eval["eval"]]
    assert [sample.prompt for sample in samples] == [[ASK, YES, ASK], [ASK], [ASK, NO, ASK]]
    assert not any(isinstance(sample, Transcript) for sample in samples)


def test_a_transcript_is_the_templates_text_with_the_loss_on_the_assistant_alone():
    tokenizer = templates.tokenizer("qwen2_5")
    [sample] = load([{"messages": CHAT, "tools": json.dumps([TOOL])}], "answers")
    [row] = encoder(tokenizer, 10, 2000).together(sample, answers_of(sample))
    tools = [{"type": "function", "function": TOOL}]
    assert row.prompt_ids + row.ids == tokenizer.apply_chat_template(CHAT, tools=tools, return_dict=False)[:-1]
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    learnt = [id for id, trained in zip(row.ids, row.trained, strict=True) if trained]
    assert tokenizer.decode(learnt) == f"{call}<|im_end|>Y<|im_end|>N<|im_end|>"


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [((7, 2), (7, 3)), ((1, 8), (1, 9)), ((20, 2), (7, 3)), ((2, 20), (2, 8)), ((20, 20), (4, 6))],
)
def test_a_prompt_and_its_answer_get_what_the_other_leaves_over(sizes, kept):
    [sample] = load([{"prompt": " a" * sizes[0], "chosen": " good" * sizes[1], "rejected": " bad"}], "pairs")
    chosen, rejected = encoder(tiny.tokenizer(), 4, 6).together(sample, pair_of(sample))
    assert (len(chosen.prompt_ids), len(chosen.ids)) == kept
    assert (chosen.is_prompt_cut, chosen.finished) == (sizes[0] > kept[0], sizes[1] < kept[1])
    assert (rejected.prompt_ids, rejected.ids) == (chosen.prompt_ids, [tiny.BAD, tiny.EOS])


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("n_asked", "n_kept"), [(3, 3), (12, 12), (50, None)])
def test_a_reward_models_pair_has_one_prompt_however_long_an_answer_is(chat, n_asked, n_kept):
    tokenizer, row = tiny.tokenizer(), {"prompt": " a" * n_asked, "chosen": " good" * 99, "rejected": " bad"}
    [sample] = load([row], "pairs", chat=chat)
    rows = RewardModelInput(tokenizer, 40).together(sample, pair_of(sample))
    chosen, rejected = (tokenizer.decode(row["input_ids"]).split() for row, _ in rows)
    opening, middle, end = ("user :", "<end> assistant :", "<end> assistant :") if chat else ("", "", "<eos>")
    n_kept = n_kept or 20 - len(f"{opening} {middle} {end}".split())
    prompt = f"{opening}{' a' * n_kept} {middle}".split()
    assert rejected == [*prompt, "bad", *end.split()]
    assert chosen == [*prompt, *["good"] * (40 - len(prompt) - len(end.split())), *end.split()]
    assert [is_cut for _, is_cut in rows] == [True, n_kept < n_asked]


def test_a_reward_model_reads_reasoning_and_tools_that_its_template_knows_nothing_of():
    tokenizer = templates.tokenizer("smollm2")
    row = {"prompt": CHAT[:3], "chosen": [YES | {"reasoning_content": "Hm."}], "rejected": [NO], "tools": [TOOL]}
    [sample] = load([row], "pairs")
    [(chosen, _), _] = RewardModelInput(tokenizer, 999).together(sample, pair_of(sample))
    shown = tokenizer.decode(chosen["input_ids"])
    assert all(text in shown for text in ("Adds.", '"arguments": {"a": 1}', "<think>\nHm.\n</think>\n\nY<|im_end|>"))
