import pytest

from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from rl4text.errors import UsageError
from rl4text.types import Sample
from tests.data.test_load import user

ASKED = [user("1+1?"), {"role": "assistant", "content": "2"}, user("2+2?")]
ANSWERED = [*ASKED, {"role": "assistant", "content": "4"}]
ROWS = [{"prompt": prompt, "labels": "own"} for prompt in (ANSWERED, ASKED, "3+3?")]


def test_by_default_such_a_prompt_is_refused_by_a_message_that_names_the_key(load):
    with pytest.raises(UsageError, match=r"1 of 3 prompts end with an assistant .* sample 1\. .* data\.last_turn"):
        load(train=ROWS)


def test_a_last_turn_keeps_its_reasoning_only_where_it_is_learnt():
    turn = ANSWERED[-1] | {"reasoning_content": "Hm."}
    settings = DataSettings(train=[[*ASKED, turn]], last_turn="ground_truth")
    assert [load_data(settings, form=form).train[0].ground_truth for form in ("prompts", "answers")] == ["4", [turn]]


@pytest.mark.parametrize(
    ("settings", "prompt", "truth"),
    [
        ({"last_turn": "continue"}, ANSWERED, "own"),
        ({"chat_template_kwargs": {"continue_final_message": True}}, ANSWERED, "own"),
        ({"last_turn": "drop"}, ASKED, "own"),
        ({"last_turn": "ground_truth"}, ASKED, "4"),
    ],
)
def test_a_choice_applies_to_those_rows_only(load, settings, prompt, truth):
    expected = [(prompt, truth), (ASKED, "own"), ("3+3?", "own")]
    for samples in load(train=ROWS, **settings).train, load(eval=ROWS, **settings).eval["eval"]:
        assert [(sample.prompt, sample.ground_truth) for sample in samples] == expected


def test_a_last_turn_that_calls_a_tool_becomes_the_ground_truth_whole(load):
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    [sample] = load(train=[Sample([*ASKED, turn])], last_turn="ground_truth").train
    assert (sample.prompt, sample.ground_truth) == (ASKED, [turn])


def test_a_prompt_of_which_nothing_would_be_left_is_refused(load):
    with pytest.raises(UsageError, match="sample 1 has no prompt left"):
        load(train=[ANSWERED[-1:]], last_turn="drop", system="Be brief.")


def test_a_developers_message_alone_is_no_prompt_either(load):
    with pytest.raises(UsageError, match="sample 1 has no prompt left"):
        load(train=[[{"role": "developer", "content": "Be brief."}, ANSWERED[-1]]], last_turn="drop")
