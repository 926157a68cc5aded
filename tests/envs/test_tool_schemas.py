"""Tools that a JSON schema describes, and a row's choice among the tools."""

import json

import pytest

from rl4text import Sample, TextGenEnv, UsageError
from rl4text.envs.text_gen import Presets
from rl4text.envs.tools import Toolbox
from tests import tiny
from tests.envs import talk
from tests.envs.talk import CHAT, add, call

ARGUMENTS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
}
WEATHER = {"name": "weather", "description": "Looks up.", "parameters": ARGUMENTS}


def look_up(**arguments):
    return arguments


@pytest.mark.parametrize(
    "schema",
    [
        WEATHER,
        {"type": "function", "function": WEATHER},
        *({"name": "weather", "description": "Looks up.", key: ARGUMENTS} for key in ("input_schema", "inputSchema")),
    ],
)
def test_a_schema_names_describes_and_checks_its_function(schema):
    env = talk.make(tools=[{"schema": schema, "function": look_up}])
    assert env.chat_template_kwargs["tools"] == [{"type": "function", "function": WEATHER}]
    assert talk.play(
        env, call("weather", city="Oslo"), call("weather"), call("weather", city="a", unit="K"), "."
    ).results == [
        '{"city": "Oslo"}',
        "Error: bad arguments for weather: 'city' is a required property.",
        "Error: bad arguments for weather: unit: 'K' is not one of ['C', 'F'].",
    ]


def test_a_schemas_function_may_be_a_method():
    class Station(TextGenEnv):
        def read(self, city, unit="C"):
            return f"{self.sample.ground_truth} {unit} in {city}"

    env = talk.make(Station, tools=[{"schema": WEATHER, "function": "read"}])
    assert talk.play(env, call("weather", city="Oslo"), ".", sample=Sample(CHAT, 4)).results == ["4 C in Oslo"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"schema": WEATHER}, "with the keys schema is not"),
        ({"schema": ARGUMENTS, "function": look_up}, "needs a name"),
        ({"schema": {"name": "a", **ARGUMENTS}, "function": look_up}, "under parameters"),
        ({"schema": WEATHER, "function": add}, "does not fit its schema"),
        ({"schema": {"name": "a", "parameters": {"type": "dict"}}, "function": look_up}, r"not valid at \$\.type"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(entry, message):
    with pytest.raises(UsageError, match=message):
        Toolbox([entry], 1)


def shown_and_results(env, **row):
    episode = talk.play(env, call(a=1, b=2), call("weather", city="a"), ".", sample=Sample(CHAT, meta=row))
    return [name for name in ("add", "weather") if f'"{name}"' in episode.prompt], episode.results


TOOLS = [add, {"schema": WEATHER, "function": look_up}]
BOTH = ["add", "weather"], ["3", '{"city": "a"}']
ONE = ["weather"], ["Error: there is no tool add. Choose from: weather.", '{"city": "a"}']


def test_each_row_chooses_among_the_tools():
    env = talk.make(tools=TOOLS, samples=[CHAT] * 9)
    for cell in ["weather"], "weather", '["weather"]', "['weather']", [WEATHER], json.dumps([WEATHER]):
        assert shown_and_results(env, tools=cell) == ONE
    assert shown_and_results(env, tools=[json.dumps(WEATHER)]) == ONE
    for cell in False, "false", 0:
        with pytest.raises(UsageError, match="should be a list of JSON schemas or names"):
            shown_and_results(env, tools=cell)
    for cell in None, "", "weather, add", ["add", "weather"]:
        assert shown_and_results(env, tools=cell) == BOTH
    none = talk.play(env, call(a=1, b=2), sample=Sample(CHAT, meta={"tools": []}))
    assert "add" not in none.prompt and none.completion.tool_calls == 0


def test_a_rows_unknown_tool_is_refused_before_any_episode():
    with pytest.raises(UsageError, match=r"has wether, which is not among env\.tools\. Did you mean weather"):
        talk.make(tools=TOOLS, samples=[Sample(CHAT, meta={"tools": ["wether"]})])


def test_the_run_decides_which_columns_count():
    def made(*columns, **options):
        return talk.make(lambda **keys: Presets(row_columns=columns).make(TextGenEnv, **keys), tools=TOOLS, **options)

    assert shown_and_results(made(), tools=["weather"]) == BOTH
    env = made("chat_template_kwargs", tokenizer=tiny.byte_tokenizer(tiny.CHATML + "{{ mood }}"))
    episode = talk.play(env, call(a=1, b=2), ".", sample=Sample(CHAT, meta={"chat_template_kwargs": {"mood": "Glad"}}))
    assert episode.prompt.endswith("Glad") and "Glad" in episode.text


def test_types_that_refer_to_each_other_are_not_written_out_in_every_order():
    names = "abcdefg"
    node = {"type": "object", "properties": {name: {"$ref": f"#/$defs/{name}"} for name in names}}
    schema = {"name": "tree", "parameters": {**node, "$defs": dict.fromkeys(names, node)}}
    [shown] = Toolbox([{"schema": schema, "function": look_up}], 1).schemas
    assert shown["function"]["parameters"]["properties"] == dict.fromkeys(names, node)
    assert shown["function"]["parameters"]["$defs"] == dict.fromkeys(names, node)


def test_a_row_with_a_schema_that_cannot_run_gets_no_tool_that_it_did_not_choose():
    env = talk.make(tools=[add, {"schema": WEATHER, "function": look_up}])
    episode = talk.play(env, call(a=1, b=2), ".", sample=Sample(CHAT, meta={"tools": [WEATHER, {"name": "other"}]}))
    assert episode.results == ["Error: there is no tool add. Choose from: weather."]
