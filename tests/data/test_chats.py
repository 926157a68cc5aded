"""Messages to ids and back, against `apply_chat_template` on the whole conversation, for real templates."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from rl4text import Reply, Sample, TextGenEnv, UsageError
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.data.chats.forms import FORMS
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_tokenizer
from tests import templates, tiny
from tests.envs.talk import add, call, make, play

FAMILIES = [
    *("qwen3", "qwen3_5_think", "qwen3_coder_v2", "glm4moe", "nemotron_3_nano", "llama3_1", "mistral_medium_3_5"),
    *("gptoss", "lfm2_2_5", "olmo3_instruct", "gemma4_v7", "gemma3", "phi3", "smolvlm", "deepseek_r1_distill"),
]
ARGUMENTS = {"text": ' it\'s "7",\nor {é}', "digits": "007", "count": 3, "flag": True, "rows": [1.5, None, {"k": "v"}]}


def every_template(test):
    """Each family is quick, on one kind of tokenizer.

    The scope has pytest run a template's tests together: compiling it is slow, and transformers keeps only a few.
    """
    quick = {(name, templates.KINDS[index % 3]) for index, name in enumerate(FAMILIES)}
    cases = [(name, kind) for name in templates.NAMES for kind in templates.KINDS]
    marked = [pytest.param(*case, marks=[] if case in quick else pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize(("name", "kind"), marked, scope="module")(test)


def note(text: str, digits: str, count: int, flag: bool, rows: list) -> str:
    """Takes a note.

    Args:
        text: Words.
        digits: A code.
        count: How many.
        flag: Whether.
        rows: Anything.
    """
    return "Noted."


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def calling(name, **arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def whole(tokenizer, chat, **options):
    if any(family in tokenizer.chat_template for family in ("<end_of_utterance>", "selectattr('type', 'equalto'")):
        chat = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in chat]
    return tokenizer.apply_chat_template(chat, return_dict=False, **options)


def trained_text(tokenizer, shown):
    return tokenizer.decode([id for id, trained in zip(shown.ids, shown.trained, strict=True) if trained])


class Asks(TextGenEnv):
    def reply(self, messages):
        return Reply("Why?")


@every_template
def test_a_prompt_has_the_templates_ids_and_one_that_ends_with_the_assistant_is_continued(name, kind):
    tokenizer = templates.tokenizer(name, kind)
    asked, begun = [user("Hi"), assistant("Blue."), user("Why?")], [user("Hi"), assistant("Working:")]
    assert ChatEncoder(tokenizer, {})([asked, begun]) == [
        whole(tokenizer, asked, add_generation_prompt=True),
        whole(tokenizer, begun, continue_final_message=True),
    ]


@every_template
def test_a_demonstration_is_the_whole_conversation_up_to_the_end_of_its_last_turn(name, kind):
    tokenizer = templates.tokenizer(name, kind)
    for prompt, answer, chat in [
        ([user("Hi")], [assistant("Blue.")], None),
        ([user("Hi")], [assistant("Blue."), user("Why?"), assistant("It is.")], None),
        ([user("Hi"), assistant("Working:")], [assistant(" Blue.")], [user("Hi"), assistant("Working: Blue.")]),
    ]:
        shown = ChatEncoder(tokenizer, {}).demonstration(prompt, answer)
        ids, expected = shown.prompt_ids + shown.ids, whole(tokenizer, chat or prompt + answer)
        if name.startswith("glm") and "training" not in name:  # It stops by opening the user's turn.
            expected.append(tokenizer.convert_tokens_to_ids("<|user|>"))
        assert ids == expected[: len(ids)]
        assert tokenizer.added_tokens_decoder[ids[-1]].special
        left_out = tokenizer.decode(expected[len(ids) :], skip_special_tokens=True)
        assert left_out.strip() in ("", "assistant")
        learnt = trained_text(tokenizer, shown)
        assert "Blue." in learnt and not any(given in learnt for given in ("Hi", "Why?", "Working:"))


@every_template
def test_what_follows_a_turn_is_what_the_whole_conversation_has_there(name, kind):
    tokenizer = templates.tokenizer(name, kind)
    expected = whole(tokenizer, [user("Hi"), assistant("Blue."), user("Why?")], add_generation_prompt=True)
    start = max(n for n in range(len(expected)) if "Blue." in tokenizer.decode(expected[n:]))
    closed = next(n for n in range(start, len(expected)) if "Blue." in tokenizer.decode(expected[start:n]))
    end = tokenizer.convert_tokens_to_ids(ChatEncoder(tokenizer, {}).turns.end)
    stop = expected.index(end, closed) + 1
    for turn, ending in (expected[start:stop], {"eos_token_ids": [end]}), (expected[start:closed], {"stop": "Blue."}):
        assert play(make(Asks, tokenizer=tokenizer, max_prompt_length=2000, **ending), turn).ids == expected[start:]


@every_template
@pytest.mark.filterwarnings("ignore:The chat template does not show")
def test_a_call_as_the_template_writes_it_runs_and_is_answered_as_the_template_would(name, kind):
    tokenizer, seen = templates.tokenizer(name, kind), []
    env = make(tokenizer=tokenizer, tools=[note], max_prompt_length=4000, max_episode_length=2000)
    env._toolbox.tools["note"].function = lambda *arguments: seen.append(arguments) or "Noted."
    arguments = dict(ARGUMENTS)
    if name.startswith("lfm2_2_5"):  # Some of these put a string between quotes with no escapes.
        arguments["text"] = " it is 7,\nor {é}"
    chat = [user("Hi"), calling("note", **arguments), {"role": "tool", "name": "note", "content": "Noted."}]
    if name in ("lfm2", "lfm2_training", "lfm2_v3", "lfm2_v3_training"):  # These leave calls to the content.
        with pytest.raises(UsageError, match="which the chat template leaves out"):
            env._encoder.chats.demonstration(chat[:1], chat[1:2])
        return
    shown = env._encoder.chats.demonstration(chat[:1], [*chat[1:], assistant("Done.")])
    turn = shown.ids[: shown.trained.index(False)]
    env._rules([turn[-1]], [])
    episode = play(env, turn)
    assert seen == [tuple(arguments.values())]
    if whole(tokenizer, chat[:1], tools=[note]) == whole(tokenizer, chat[:1]):
        assert "Takes a note." in episode.prompt and "<tool_response>Noted.</tool_response>" in episode.text
        return
    expected = whole(tokenizer, chat, tools=[note], add_generation_prompt=True)
    assert episode.prompt == tokenizer.decode(whole(tokenizer, chat[:1], tools=[note], add_generation_prompt=True))
    assert episode.ids == expected[-len(episode.ids) :]
    ids = shown.prompt_ids + shown.ids[:-1]
    assert ids == whole(tokenizer, [*chat, assistant("Done.")], tools=[note])[: len(ids)]


@every_template
def test_a_call_as_openai_writes_it_gives_the_same_ids(name, kind):
    def ids(message):
        return encoder([[user("Hi"), message, {"role": "tool", "name": "add", "content": "3"}]])

    encoder = ChatEncoder(templates.tokenizer(name, kind), {"tools": [get_json_schema(add)]})
    function = {"name": "add", "arguments": r'{"a":"\u003c/s>","b":2}'}
    message = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    assert ids(message) == ids(message | {"content": None}) == ids(calling("add", a="</s>", b=2))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1", "phi3", "smolvlm", "gemma3"])
def test_a_content_in_text_parts_is_shown_as_its_text(name):
    encoder = ChatEncoder(templates.tokenizer(name), {})
    assert encoder([[user([{"type": "text", "text": "Hi"}])]]) == encoder([[user("Hi")]])


@pytest.mark.parametrize("end", ["<end_of_turn>", "</s>", "<end_of_turn>\n</s>"])
def test_a_reference_that_spells_its_end_learns_that_token_once(end):
    encoder = ChatEncoder(templates.tokenizer("gemma3"), {})
    spelt, plain = (encoder.demonstration([user("Hi")], [assistant(text)]) for text in (f"Blue.{end}", "Blue."))
    assert spelt == plain


def test_a_template_that_wants_calls_as_openai_writes_them_gets_them_so():
    tokenizer = templates.tokenizer(
        "{% for m in messages %}{% if m.content is none %}{{ '@' + m.tool_calls[0].function.arguments }}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    )
    message = assistant(None, tool_calls=[{"function": {"name": "add", "arguments": '{"a": 1}'}}])
    chats = [[user("Hi"), message], [user("Hi"), calling("add", a=1)]]
    assert ChatEncoder(tokenizer, {})(chats) == [whole(tokenizer, chats[0])] * 2


MISTRAL_7B = (
    "{% for m in messages %}{% if m.role == 'user' %}{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}{% endif %}"
    "[INST] {{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    '{{ (c.function | tojson)[:-1] }}, "id": {{ c.id | tojson }}}{{ ", " if not loop.last }}{% endfor %}]</s>'
    "{% elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.tool_call_id + ' ' + m.content }}[/TOOL_RESULTS]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
JSON = '{"a": 1, "b": 2}'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>2</parameter></function>\n</tool_call>"
GLM = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key><arg_value>2"
THINKING = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
MALFORMED = "Error: malformed call."


@pytest.mark.parametrize(
    ("name", "turn", "results"),
    [
        (
            "gptoss",
            f"{THINKING}<|channel|>commentary to=functions.add <|constrain|>json<|message|>{JSON}<|call|>",
            ["3"],
        ),
        ("gptoss", f"{THINKING} to=functions.add<|channel|>commentary json<|message|>{{oops<|call|>", [MALFORMED]),
        ("llama3_1", f'<|python_tag|>{{"type": "function", "name": "add", "parameters": {JSON}}}<|eom_id|>', ["3"]),
        ("llama3_1", '{"name": "add", "parameters": {"a": <|eot_id|>', [MALFORMED]),
        ("llama3_1", '{"name": "Alice"}<|eot_id|>', []),
        ("qwen3_5_think", f"Not {XML}.\n</think>\n\nSo:\n{XML}\n{XML}<|im_end|>", ["3", "3"]),
        ("qwen3_5_think", "</think><tool_call>add(1, 2)</tool_call><|im_end|>", [MALFORMED]),
        ("qwen3_coder", f'<tool_call>{{"name": "add", "arguments": {JSON}}}</tool_call><|im_end|>', ["3"]),
        ("qwen3_coder", XML.partition("</parameter></function>")[0] + "<|im_end|>", [MALFORMED]),
        ("qwen3_coder", XML.replace("2</parameter>", "2") + "<|im_end|>", [MALFORMED]),
        ("qwen3_coder", XML.replace("1\n</parameter>", "1") + "<|im_end|>", [MALFORMED]),
        ("glm4moe", f"{GLM}</arg_value></tool_call><|observation|>", ["3"]),
        ("glm4moe", f"{GLM}<|observation|>", [MALFORMED]),
        ("mistral_medium_3_5", f"So.[TOOL_CALLS]add[ARGS]{JSON}[TOOL_CALLS]add[ARGS]{JSON}</s>", ["3", "3"]),
        ("olmo3_instruct", "<function_calls>add(a=1, b=2)\nadd(a=2, b=2)</function_calls></s>", ["3", "4"]),
        ("olmo3_instruct", "<function_calls>add(1, 2)</function_calls></s>", [MALFORMED]),
        ("lfm2_2_5", "<|tool_call_start|>[add(a=len('x'), b=2)]<|tool_call_end|><|im_end|>", [MALFORMED]),
        ("lfm2", "<|tool_call_start|>[add(a=1, b=2)]<|tool_call_end|><|im_end|>", ["3"]),
        ("gemma4", "<|channel>thought\nHm.<channel|><|tool_call>call:add{a:1,b:2}<tool_call|><|tool_response>", ["3"]),
        ("deepseekv3_v5_training", f"<｜tool▁call▁begin｜>add<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜></s>", ["3"]),
        (MISTRAL_7B, f'[TOOL_CALLS] [{{"name": "add", "arguments": {JSON}}}]</s>', ["3"]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_calls_as_models_really_write_them(name, turn, results):
    tokenizer = templates.tokenizer(name)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|tool_call_start|>"]} if name == "lfm2" else {})
    ends = [id for token, id in tokenizer.get_added_vocab().items() if token in ("<|eom_id|>", "<|im_end|>")]
    env = make(tokenizer=tokenizer, tools=[add], eos_token_ids=ends, max_prompt_length=3000)
    assert play(env, turn, *["Done.</s>"] * bool(results), end="").results == results


def test_a_calls_own_id_comes_back_with_its_result():
    turn = f'[TOOL_CALLS] [{{"name": "add", "arguments": {JSON}, "id": "a1b2c3d4e"}}]</s>'
    episode = play(make(tokenizer=templates.tokenizer(MISTRAL_7B), tools=[add]), turn, end="")
    assert episode.text == turn + "[TOOL_RESULTS] a1b2c3d4e 3[/TOOL_RESULTS]"


def test_channels_become_a_messages_reasoning_and_content():
    env = make(tokenizer=templates.tokenizer("gptoss"), tools=[add])
    episode = play(env, f"{THINKING}<|channel|>final<|message|>Three.", end="<|return|>")
    assert episode.completion.messages[-1] == assistant("Three.", reasoning_content="Hm.")


@pytest.fixture(scope="module")
def parser():
    return ChatEncoder(templates.tokenizer("qwen3_coder"), {"tools": [get_json_schema(add)]}).parser


PIECES = ["add", "(", ")", "[", "]", "{", "}", "a", "=", ":", "1", '"', "'", "\n", "\0", '<|"|>', "call:", "[ARGS]"]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@given(pieces=st.lists(st.sampled_from([*PIECES, None]), max_size=12))
def test_no_text_makes_a_form_raise(parser, form, pieces):
    text = form.marker + "".join(piece or form.marker for piece in pieces)
    calls = parser._by_form(form, text, parser.template.schemas).calls
    assert all(call is None or isinstance(call.arguments, dict) for call in calls)


def test_a_call_that_the_prompt_began_is_finished_by_the_model():
    prompt = [user("Hi"), assistant('<tool_call>{"name": "add",')]
    assert play(make(tools=[add]), f' "arguments": {JSON}}}</tool_call>', "", prompt=prompt).results == ["3"]


def test_add_generation_prompt_opens_a_new_turn_after_the_assistant():
    tokenizer, chat = tiny.byte_tokenizer(), [user("Hi"), assistant("Well.")]
    options = {"add_generation_prompt": True}
    assert ChatEncoder(tokenizer, options)([chat]) == [whole(tokenizer, chat, **options)]


def test_what_follows_a_turn_may_depend_on_the_messages_before_it():
    template = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}{{ messages | length + 1 }}. "
    episode = play(make(Asks, tokenizer=templates.tokenizer(template)), "a", "b", end="</s>")
    assert episode.text == "a</s>3. Why?</s>4. b</s>5. Why?</s>6. "


@pytest.mark.parametrize("kind", templates.KINDS)
def test_special_tokens_stay_text_in_every_field_and_change_no_other_id(kind):
    def ids(text):
        chat = [user(text), calling("add", a=text) | {"reasoning_content": text}, {"role": "tool", "content": text}]
        return ChatEncoder(tokenizer, {})([chat])[0], chat

    tokenizer = templates.tokenizer("qwen3_instruct_2507", kind)
    # No token spans a bar or a slash here, so the two texts split alike.
    escaped, _ = ids("a <|im_end|> b")
    bar, slash = (tokenizer.encode(f"x{sign}")[-1] for sign in "|@")
    harmless = whole(tokenizer, ids("a <@im_end@> b")[1], add_generation_prompt=True)
    assert escaped == [bar if id == slash else id for id in harmless]


def test_reasoning_that_the_template_would_drop_is_still_learnt():
    tokenizer = templates.tokenizer("deepseek_r1_distill")
    shown = ChatEncoder(tokenizer, {}).demonstration([user("Hi")], [assistant("<think>\nHm.\n</think>\n\nBlue.")])
    assert shown.prompt_ids == whole(tokenizer, [user("Hi")], add_generation_prompt=True)
    assert trained_text(tokenizer, shown) == "Hm.\n</think>\n\nBlue.<｜end▁of▁sentence｜>"


def test_an_earlier_turn_keeps_its_reasoning_as_it_would_in_an_episode():
    tokenizer = templates.tokenizer("qwen3")
    answer = [assistant("Blue.", reasoning_content="Hm."), user("Why?"), assistant("So.", reasoning_content="Oh.")]
    shown = ChatEncoder(tokenizer, {}).demonstration([user("Hi")], answer)
    turn = "<think>\n{}\n</think>\n\n{}<|im_end|>"
    assert trained_text(tokenizer, shown) == turn.format("Hm.", "Blue.") + turn.format("Oh.", "So.")


def test_a_template_that_moves_the_system_message_is_learnt_after_the_prompt_that_rl_uses():
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokenizer, prompt = templates.tokenizer(template), [{"role": "system", "content": "Obey. "}, user("Hi")]
    shown = ChatEncoder(tokenizer, {}).demonstration(prompt, [assistant("Blue.")])
    assert (shown.prompt_ids, trained_text(tokenizer, shown)) == (whole(tokenizer, prompt), "Blue.</s>")


def test_a_template_with_no_token_after_a_turn_gets_the_eos():
    tokenizer = templates.tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:")
    shown = ChatEncoder(tokenizer, {}).demonstration([user("Hi")], [assistant("Blue.")])
    assert tokenizer.decode(shown.prompt_ids + shown.ids) == "user: Hi\nassistant: Blue.</s>"


@pytest.mark.parametrize("kind", templates.KINDS)
def test_the_answer_to_a_text_gets_no_space_that_it_does_not_have(kind):
    tokenizer = templates.tokenizer("mistral", kind)
    shown = PromptEncoder(tokenizer, 99).demonstration(
        Sample("Sky:\n"), tokenizer.encode("Sky:\n"), [assistant("Blue.")]
    )
    assert shown.prompt_ids + shown.ids == [*tokenizer.encode("Sky:\nBlue."), tokenizer.eos_token_id]


ODD_FORM = tiny.CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}@{{ c.function.name }}{{ c.function.arguments | tojson }};{% endfor %}",
)
ODD_CALLS = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "json", "repeats": True}
ODD_RESPONSE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {"content": {}, "tool_calls": ODD_CALLS | {"transform": {"name": "{name}", "arguments": "{content}"}}},
}


def with_odd_form(response_template):
    settings = {"tokenizer": tiny.byte_tokenizer("{{ tools }}" + ODD_FORM), "response_template": response_template}
    return make(tokenizer=load_tokenizer(ModelSettings(name="any", **settings)), tools=[add], samples=[[user("Hi")]])


def test_an_unknown_form_is_refused_until_a_response_template_reads_it():
    with pytest.raises(UsageError, match=r"as '@look_up\{.*Describe it in model.response_template"):
        with_odd_form(None)
    with pytest.raises(UsageError, match="which the response template does not read"):
        with_odd_form(ODD_RESPONSE | {"fields": {"tool_calls": {"open": "!", "content": "json"}}})
    with pytest.raises(UsageError, match=r"model\.response_template is no response template: .*fields"):
        with_odd_form({"start_anchor": "x"})
    episode = play(with_odd_form(ODD_RESPONSE), f"So. @add{JSON};", "Three.")
    assert [message["content"] for message in episode.completion.messages] == ["Hi", "So.", "3", "Three."]


def test_an_unknown_form_does_not_matter_until_a_prompt_is_a_chat():
    env = make(tokenizer=tiny.byte_tokenizer("{{ tools }}" + ODD_FORM), tools=[add])
    assert play(env, call(a=1, b=2), "Three.", prompt="Hi").results == ["3"]
    with pytest.raises(UsageError, match="a form that rl4text does not know"):
        play(env)


def test_a_template_that_hides_the_models_turns_is_refused_at_the_start():
    with pytest.raises(UsageError, match="leaves out the model's turns"):
        make(Asks, tokenizer=tiny.byte_tokenizer("{{ messages[-1].content }}"), samples=[[user("Hi")]])


def test_settings_that_were_pickled_without_a_response_template_open():
    settings = ModelSettings(name="any")
    del vars(settings)["response_template"]
    assert pickle.loads(pickle.dumps(settings)).response_template is None
