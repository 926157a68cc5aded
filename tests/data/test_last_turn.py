import pytest

from rl4text.errors import UsageError
from rl4text.types import Sample
from tests.data.test_load import prompts, user

ASKED = [user("1+1?"), {"role": "assistant", "content": "2"}, user("2+2?")]
ANSWERED = [*ASKED, {"role": "assistant", "content": "4"}]
ROWS = [{"prompt": prompt, "labels": "own"} for prompt in (ANSWERED, ASKED, "3+3?")]


def test_by_default_the_turn_stays_with_a_warning_that_names_the_key(load, caplog):
    assert prompts(load(train=ROWS).train) == [ANSWERED, ASKED, "3+3?"]
    assert "1 of 3 prompts end with an assistant message" in caplog.text
    assert "data.last_turn" in caplog.text


@pytest.mark.parametrize(
    ("settings", "prompt", "truth"),
    [
        ({"last_turn": "continue"}, ANSWERED, "own"),
        ({"chat_template_kwargs": {"continue_final_message": True}}, ANSWERED, "own"),
        ({"last_turn": "drop"}, ASKED, "own"),
        ({"last_turn": "ground_truth"}, ASKED, "4"),
    ],
)
def test_a_choice_applies_to_those_rows_only_and_ends_the_warning(load, caplog, settings, prompt, truth):
    expected = [(prompt, truth), (ASKED, "own"), ("3+3?", "own")]
    for samples in load(train=ROWS, **settings).train, load(eval=ROWS, **settings).eval["eval"]:
        assert [(sample.prompt, sample.ground_truth) for sample in samples] == expected
    assert not caplog.text


def test_a_last_turn_that_calls_a_tool_becomes_the_ground_truth_whole(load):
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    [sample] = load(train=[Sample([*ASKED, turn])], last_turn="ground_truth").train
    assert (sample.prompt, sample.ground_truth) == (ASKED, [turn])


def test_a_prompt_of_which_nothing_would_be_left_is_refused(load):
    with pytest.raises(UsageError, match="sample 1 has no prompt left"):
        load(train=[ANSWERED[-1:]], last_turn="drop", system="Be brief.")
