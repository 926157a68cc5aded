"""All that a row says reaches the tokens, or the row is refused: from rows to decoded ids, for every real template."""

import json
import re

import pytest

from rl4text import Sample, UsageError
from rl4text.data.encoding.completeness import check_embeddings, check_messages
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.data.encoding.stored import StoredEncoder
from rl4text.data.load import load_data
from rl4text.data.samples.maker import chat_columns
from rl4text.data.samples.pairs import pair_of
from rl4text.data.samples.references import answers_of
from rl4text.data.settings import DataSettings
from tests import templates, tiny
from tests.data.test_chats import FAMILIES, assistant, trained_text, user

# Each word that starts with Given must be among the tokens, and each that starts with Learnt among the trained ones.
WORD = re.compile(r"(?:Given|Learnt)[A-Z][a-z]+")
ASK, SAY, SYSTEM = user("GivenAsk"), assistant("LearntSay"), {"role": "system", "content": "GivenSystem"}
TOOLS = [
    {"name": name, "description": f"Given{name.title()}", "parameters": {"type": "object", "properties": properties}}
    for name, properties in [("north", {"a": {"type": "string", "description": "One."}}), ("south", {})]
]


def calling(*values, content="", **keys):
    calls = [
        {"type": "function", "id": f"call0000{n}", "function": {"name": "north", "arguments": {"a": value}}}
        for n, value in enumerate(values)
    ]
    return assistant(content, tool_calls=calls, **keys)


def result(text, number=0):
    return {"role": "tool", "name": "north", "tool_call_id": f"call0000{number}", "content": text}


def with_tools(*messages):
    return {"messages": [ASK, *messages, SAY], "tools": TOOLS}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


THOUGHT = assistant("LearntFirst", reasoning_content="LearntThought")
ALWAYS_KEPT = {
    "system first": {"messages": [SYSTEM, ASK, SAY]},
    "system and two turns": {"messages": [SYSTEM, ASK, assistant("LearntFirst"), user("GivenMore"), SAY]},
    "developer": {"messages": [SYSTEM | {"role": "developer"}, ASK, SAY]},
    "system column": {"system": "GivenSystem", "messages": [ASK, SAY]},
    "system_prompt column": {"system_prompt": "GivenSystem", "messages": [ASK, SAY]},
    "system blocks": {"system": parts("GivenOne", "GivenTwo"), "messages": [ASK, SAY]},
    "sharegpt system": {
        "conversations": [
            {"from": speaker, "value": text}
            for speaker, text in [("system", "GivenSystem"), ("human", "GivenAsk"), ("gpt", "LearntSay")]
        ]
    },
    "system and tools": {"system": "GivenSystem", "messages": [ASK, SAY], "tools": TOOLS},
    "parts": {"messages": [user(parts("GivenOne ", "GivenTwo")), assistant(parts("LearntOne ", "LearntTwo"))]},
    "reasoning_content": {"messages": [ASK, THOUGHT]},
    "thinking": {"messages": [ASK, SAY | {"thinking": "LearntThought"}]},
    "reasoning": {"messages": [ASK, SAY | {"reasoning": "LearntThought"}]},
    "think tags": {"messages": [ASK, assistant("<think>\nLearntThought\n</think>\n\nLearntSay")]},
    "thinking off": {"messages": [ASK, THOUGHT], "chat_template_kwargs": {"enable_thinking": False}},
    "reasoning in two turns": {"messages": [ASK, THOUGHT, user("GivenMore"), SAY | {"thinking": "LearntLater"}]},
    "context turns": {
        "messages": [
            *(ASK, assistant("GivenFirst", weight=0), user("GivenMore"), SAY),
            *(user("GivenThird"), assistant("GivenWrong", loss=False), user("GivenLast"), assistant("LearntLast")),
        ]
    },
}
KEPT_OR_REFUSED = {
    "one call": with_tools(calling("LearntOne"), result("GivenOne")),
    "two calls": with_tools(calling("LearntOne", "LearntTwo"), result("GivenOne"), result("GivenTwo", 1)),
    "calls in two turns": with_tools(
        calling("LearntOne"), result("GivenOne"), calling("LearntTwo"), result("GivenTwo")
    ),
    "text and a call": with_tools(calling("LearntOne", content="LearntText"), result("GivenOne")),
    "reasoning and calls": with_tools(
        calling("LearntOne", "LearntTwo", reasoning_content="LearntThought"), result("GivenOne"), result("GivenTwo", 1)
    ),
    "reasoning and a call": with_tools(calling("LearntOne", reasoning_content="LearntThought"), result("GivenOne")),
    "think tags and a call": with_tools(
        calling("LearntOne", content="<think>LearntThought</think>"), result("GivenOne")
    ),
    "calls as context": with_tools(
        calling("GivenFirst", "GivenSecond", weight=0), result("GivenOne"), result("GivenTwo", 1)
    ),
    "a call without tools": {"messages": [ASK, calling("GivenCall", weight=0), result("GivenOne"), SAY]},
    "two systems": {"messages": [SYSTEM, {"role": "system", "content": "GivenOther"}, ASK, SAY]},
    "a later system": {"messages": [ASK, assistant("LearntFirst"), SYSTEM, user("GivenMore"), SAY]},
    "two closing tags": {"messages": [ASK, assistant("LearntOne</think>LearntTwo</think>LearntSay")]},
    "a greeting": {"messages": [SYSTEM, assistant("GivenHello"), ASK, SAY]},
}


def loaded(rows, form, tokenizer, **keys):
    settings = DataSettings(train=rows, **keys)
    encoder = PromptEncoder(tokenizer, 9999, row_columns=chat_columns(settings))
    return load_data(settings, form=form).train, encoder


def is_refused(samples, encoder, form, **keys):
    try:
        check_messages(samples, encoder, form, **keys)
    except UsageError:
        return True
    return False


def reaches_the_tokens(row, sample, encoder):
    """The slow and obvious check: encodes the real row, and looks for its words in the decoded ids."""
    try:
        [stored] = StoredEncoder(encoder, 9999, apart=False).together(sample, answers_of(sample))
    except UsageError:
        return False
    words, learnt = WORD.findall(json.dumps(row)), WORD.findall(trained_text(encoder.tokenizer, stored))
    shown = WORD.findall(encoder.tokenizer.decode(stored.prompt_ids + stored.ids))
    assert all(word.startswith("Learnt") for word in learnt) and len(learnt) == len(set(learnt))
    return {*words} <= {*shown} and {word for word in words if word.startswith("Learnt")} == {*learnt}


every_template = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in FAMILIES else pytest.mark.slow) for name in templates.NAMES]
)


@every_template
def test_a_transcript_is_refused_exactly_where_a_part_of_it_would_be_lost(name):
    tokenizer, found = templates.tokenizer(name), {}
    for case, row in (ALWAYS_KEPT | KEPT_OR_REFUSED).items():
        [sample], encoder = loaded([row], "answers", tokenizer)
        found[case] = reaches_the_tokens(row, sample, encoder), is_refused([sample], encoder, "answers")
    assert [case for case, (is_whole, refused) in found.items() if is_whole == refused] == []
    assert [case for case in ALWAYS_KEPT if not found[case][0]] == []


@every_template
def test_prompts_and_pairs_show_the_system_message_wherever_the_row_keeps_it(name):
    tokenizer, pair = templates.tokenizer(name), {"chosen": [THOUGHT], "rejected": "LearntSay"}
    for row in [
        {"prompt": [SYSTEM, ASK]},
        {"prompt": [SYSTEM | {"role": "developer"}, ASK]},
        {"prompt": [{"from": "system", "value": "GivenSystem"}, {"from": "human", "value": "GivenAsk"}]},
        {"prompt": [ASK], "system": "GivenSystem"},
        {"prompt": "GivenAsk", "System Prompt": "GivenSystem"},
        {"prompt": "GivenAsk", "system": "GivenSystem", "tools": TOOLS},
    ]:
        words = set(WORD.findall(json.dumps(row)))
        [sample], encoder = loaded([row], "prompts", tokenizer)
        assert not is_refused([sample], encoder, "prompts")
        assert set(WORD.findall(tokenizer.decode(encoder(sample).ids))) == words
        [sample], encoder = loaded([row | pair], "pairs", tokenizer)
        assert not is_refused([sample], encoder, "pairs")
        chosen, _ = StoredEncoder(encoder, 9999, apart=False).together(sample, pair_of(sample))
        assert set(WORD.findall(tokenizer.decode(chosen.prompt_ids))) == words
        assert WORD.findall(trained_text(tokenizer, chosen)) == ["LearntThought", "LearntFirst"]


@pytest.mark.parametrize(
    ("name", "case", "message"),
    [
        ("gptoss", "two calls", "sample 1001. The chat template writes only one call of a turn"),
        ("gptoss", "calls as context", r"sample 1001, the chat template leaves out call 2 of message 2 \(assistant"),
        ("llama3_1", "text and a call", r"leaves out the text of message 2 \(assistant, with tool calls\)"),
        ("llama3_1", "two calls", "Cannot render sample 1001.*only supports single tool-calls"),
    ],
)
def test_one_row_among_many_is_found_and_named(name, case, message):
    rows = [KEPT_OR_REFUSED["one call"]] * 1000 + [KEPT_OR_REFUSED[case], KEPT_OR_REFUSED["one call"]]
    with pytest.raises(UsageError, match=message):
        check_messages(*loaded(rows, "answers", templates.tokenizer(name)), "answers")


def test_a_reward_models_pair_is_refused_where_the_template_drops_the_last_turns_reasoning():
    rows = [{"prompt": [ASK], "chosen": [THOUGHT], "rejected": [SAY]}]
    check_messages(*loaded(rows, "pairs", templates.tokenizer("qwen3")), "pairs", as_one_text=True)
    with pytest.raises(UsageError, match="leaves out the reasoning of message 2"):
        check_messages(*loaded(rows, "pairs", templates.tokenizer("deepseek_r1_distill")), "pairs", as_one_text=True)


def test_rows_of_one_shape_are_rendered_as_often_as_one_is(monkeypatch):
    tokenizer, calls = templates.tokenizer("qwen3"), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k), False)
    rows = [{"messages": [user(f"{n}?"), SAY] * (3 + n % 9), "tools": [{"name": f"f{n}"}]} for n in range(200)]
    check_messages(*loaded(rows[:1], "answers", tokenizer), "answers")
    for_one = len(calls)
    check_messages(*loaded(rows, "answers", tokenizer), "answers")
    assert len(calls) == 2 * for_one


@pytest.mark.parametrize(
    ("name", "opening", "turn"),
    [
        ("deepseek_r1_distill", "<｜Assistant｜><think>\n", "Hm.\n</think>\n\nBlue.<｜end▁of▁sentence｜>"),
        ("deepseekv3_v5", "<｜Assistant｜>", "<think>\nHm.\n</think>\n\nBlue.<｜end▁of▁sentence｜>"),
        ("smollm2", "<|im_start|>assistant\n", "<think>\nHm.\n</think>\n\nBlue.<|im_end|>"),
        ("gemma4_v7", "<|turn>model\n", "<|channel>thought\nHm.\n<channel|>Blue.<turn|>"),
    ],
)
def test_reasoning_that_a_template_does_not_read_is_learnt_in_the_models_own_form(name, opening, turn):
    tokenizer = templates.tokenizer(name)
    shown = PromptEncoder(tokenizer, 99).chats.demonstration([ASK], [assistant("Blue.", reasoning_content="Hm.")])
    assert tokenizer.decode(shown.prompt_ids).endswith(opening)
    assert trained_text(tokenizer, shown) == turn


def test_the_answer_to_a_text_keeps_its_reasoning():
    tokenizer = templates.tokenizer("smollm2")
    [sample], encoder = loaded([{"prompt": "Sky?", "ground_truth": [THOUGHT]}], "answers", tokenizer)
    stored = StoredEncoder(encoder, 999, apart=False)
    for row in stored.reference(sample, encoder(sample).ids, [THOUGHT]), *stored.together(sample, [[THOUGHT]]):
        assert trained_text(tokenizer, row) == "<think>\nLearntThought\n</think>\n\nLearntFirst</s>"


def test_a_prompt_and_a_reference_get_their_rows_tools_and_options():
    tokenizer, options = templates.tokenizer("qwen3"), {"enable_thinking": False}
    row = {"prompt": [ASK], "ground_truth": "Blue.", "tools": json.dumps(TOOLS), "chat_template_kwargs": options}
    [sample], encoder = loaded([row], "answers", tokenizer)
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    expected = tokenizer.apply_chat_template([ASK], tools, add_generation_prompt=True, return_dict=False, **options)
    assert (encoder(sample).ids, encoder.length(sample)) == (expected, len(expected))
    stored = StoredEncoder(encoder, 99, apart=False).reference(sample, expected, answers_of(sample)[0])
    assert tokenizer.decode(stored.prompt_ids + stored.ids) == tokenizer.decode(expected) + "Blue.<|im_end|>"
    [sample], encoder = loaded([row], "answers", tokenizer, chat_columns=False)
    assert encoder(sample).ids == tokenizer.apply_chat_template([ASK], add_generation_prompt=True, return_dict=False)


def test_a_transcripts_first_turn_is_sampled_with_its_tools_if_they_fit_the_prompts_limit():
    [sample], encoder = loaded([ALWAYS_KEPT["system and tools"]], "answers", templates.tokenizer("qwen3"))
    assert "GivenNorth" in encoder.tokenizer.decode(encoder(sample).ids)
    encoder.max_length = 99
    assert WORD.findall(encoder.tokenizer.decode(encoder(sample).ids)) == ["GivenSystem", "GivenAsk"]


def test_tools_that_a_prompt_lists_itself_are_not_described_again():
    tokenizer, chat = templates.tokenizer("qwen3"), [{"role": "system", "content": json.dumps(TOOLS)}, ASK]
    [sample], encoder = loaded([{"prompt": chat, "tools": TOOLS}], "prompts", tokenizer)
    assert tokenizer.decode(encoder(sample).ids).count("GivenNorth") == 1


def test_a_prompts_tool_that_the_environment_lacks_is_refused():
    options = {"tools": [{"type": "function", "function": TOOLS[0]}]}
    encoder = PromptEncoder(templates.tokenizer("qwen3"), 999, chat_template_kwargs=options, row_columns=["tools"])
    check_messages([Sample([ASK], meta={"tools": TOOLS[:1]})], encoder)
    with pytest.raises(UsageError, match=r"has south, which is not among env\.tools"):
        check_messages([Sample([ASK], meta={"tools": TOOLS})], encoder)


def test_a_role_is_refused_unless_the_template_knows_it():
    rows = [{"messages": [ASK, SAY, {"role": "environment", "content": "GivenAside"}, SAY]}]
    check_messages(*loaded(rows, "answers", templates.tokenizer("olmo3_instruct")), "answers")
    with pytest.raises(UsageError, match="has the role 'environment', which the chat template does not know"):
        check_messages(*loaded(rows, "answers", templates.tokenizer("smollm2")), "answers")


def test_an_image_part_without_an_image_is_refused():
    chat = [user([{"type": "image_url", "image_url": {"url": "a.png"}}, *parts("What is it?")])]
    with pytest.raises(UsageError, match="has an image part, but the sample has no images"):
        check_messages(*loaded([chat], "prompts", templates.tokenizer("smollm2")))


@pytest.mark.parametrize(
    ("form", "row"),
    [
        ("prompts", {"prompt": "a <new>"}),
        ("prompts", {"prompt": [user("a <new>")]}),
        ("answers", {"prompt": "a", "ground_truth": ["b", "<new>"]}),
        ("pairs", {"prompt": "a", "chosen": "b", "rejected": "<new>"}),
    ],
)
def test_a_token_that_the_model_lacks_is_refused_by_name(form, row):
    tokenizer = templates.tokenizer(tiny.CHATML)
    size, harmless = len(tokenizer), json.loads(json.dumps(row).replace("<new>", "c"))
    tokenizer.add_tokens(["<new>"])
    samples, encoder = loaded([harmless] * 2000 + [row], form, tokenizer)
    check_embeddings(samples[:-1], encoder, form, size)
    check_embeddings(samples, encoder, form, size + 1)
    with pytest.raises(UsageError, match="sample 2001 include <new>, which the tokenizer has"):
        check_embeddings(samples, encoder, form, size)


def test_a_token_of_the_chat_template_that_the_model_lacks_is_refused():
    tokenizer = templates.tokenizer(tiny.CHATML)
    with pytest.raises(UsageError, match=r"include <\|im_start\|>"):
        check_embeddings(*loaded([[ASK]], "prompts", tokenizer), "prompts", len(tokenizer) - 1)
