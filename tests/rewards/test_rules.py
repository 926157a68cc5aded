import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl4text import Completion, Sample, UsageError
from rl4text.rewards import load_reward

RULES = {
    "exact_match": {},
    "length": {},
    "math": {},
    "multiple_choice": {},
    "reasoning_steps": {},
    "regex": {"pattern": "x"},
    "repetition": {},
    "think_format": {},
}
CHAT = [{"role": "user", "content": "Q"}]


def value(id, text, truth=None, prompt="Q", **args):
    return load_reward(id, **args)([Completion(Sample(prompt, truth), text)])[0].value


@pytest.mark.parametrize("id", RULES)
def test_a_blank_completion_scores_zero(id):
    assert [value(id, text, "A", **RULES[id]) for text in ("", " \n")] == [0, 0]
    assert load_reward(id, **RULES[id]).name == id


@given(st.text())
def test_any_text_gets_a_finite_score(text):
    assert all(math.isfinite(value(id, text, "A", **args)) for id, args in RULES.items())


@pytest.mark.parametrize("id", RULES)
def test_a_degenerate_long_completion_is_scored(id):
    for piece in (r"\boxed{", "<think>", "<answer>", "</think><answer>", " ", "\n", "*", "1", "a ", "1+", "one "):
        assert math.isfinite(value(id, piece * 10_000 + "!", "A", **RULES[id]))
    assert math.isfinite(value(id, "#### " + "好" * 100_000, "A", **RULES[id]))


@pytest.mark.parametrize(
    ("text", "truth", "args", "expected"),
    [
        (" New  York\n", ["NYC", "New York"], {}, 1),
        ("new york", "New York", {}, 0),
        ("new york!", "New York", {"ignore_case": True, "ignore_punctuation": True}, 1),
        ("Maybe New York", "New York", {}, 0),
        ("Hm. <answer>Paris</answer>", "Paris", {}, 1),
        ("Hm.\nCity: Paris", "Paris", {"marker": "City:"}, 1),
        ("7", 7, {}, 1),
        ("7", None, {}, None),
    ],
)
def test_exact_match(text, truth, args, expected):
    assert value("exact_match", text, truth, **args) == expected


@pytest.mark.parametrize(
    "text",
    ["B", " b.", "(B)", "B) Paris", r"\boxed{\text{B}}", "A cat? The answer is **B**.", "Answer: B because A is not"],
)
@pytest.mark.parametrize("truth", ["B", "(b)", 1])
def test_multiple_choice_finds_the_letter(text, truth):
    assert value("multiple_choice", text, truth) == 1


@pytest.mark.parametrize(
    "text", ["B", "A cat sat", "A or B", "(A) or (B)", "A, B", "A B C D", "A. one\nB. two", "The answer is a mystery"]
)
def test_multiple_choice_gives_nothing_for_a_hedge_or_an_article(text):
    assert value("multiple_choice", text, "A") == 0


@pytest.mark.parametrize("truth", ["Paris", "E", 4])
def test_a_ground_truth_that_is_no_choice_is_refused_before_training(truth):
    with pytest.raises(UsageError, match=f"A, B, C, D.*not '{truth}'"):
        load_reward("multiple_choice", choices="ABCD").prepare([Sample("Q", truth)])


def test_regex_searches_unless_it_must_match_in_full():
    assert [value("regex", "in 2024", pattern=r"\d{4}", full=full) for full in (False, True)] == [1, 0]


def test_length_counts_or_measures_the_distance_to_a_target():
    assert [value("length", "a bc d", **args) for args in ({}, {"unit": "characters"}, {"target": 4})] == [3, 6, -0.25]
    assert load_reward("length", unit="tokens")([Completion(Sample("Q"), "ab", token_ids=[1, 2, 0])])[0].value == 3
    with pytest.raises(ValueError, match="cannot count tokens"):
        value("length", "ab", unit="tokens")


def test_repetition_is_minus_the_share_of_repeated_ngrams():
    assert value("repetition", "a b A b a", n=2) == -0.5
    assert value("repetition", "all words differ here") == 0


@pytest.mark.parametrize(
    ("text", "loose", "strict"),
    [
        ("<think>a\nb</think>\n<answer>\\boxed{1}</answer>\n", 1, 1),
        ("<think>a</think><answer>1</answer>", 1, -0.5),
        (r"<think>a</think><answer>\boxed{1}\boxed{2}</answer>", 1, -0.5),
        (r"<think><think>a</think><answer>\boxed{1}</answer>", 1, -0.5),
        (r"<answer>\boxed{1}</answer><think>a</think>", 0, -0.5),
        (r"<think>a</think><answer>\boxed{1}</answer> and more", 0, -0.5),
        (r"a</think><answer>\boxed{1}</answer>", 0, -0.5),
        (r"<think> </think><answer>\boxed{1}</answer>", 0, -0.5),
        (r"<think>a</think><answer>\boxed{}</answer>", 0, -0.5),
    ],
)
def test_think_format(text, loose, strict):
    assert (value("think_format", text), value("think_format", text, strict=True, wrong=-0.5)) == (loose, strict)


def test_a_boxed_answer_must_follow_the_thinking():
    texts = [r"<think>a</think> So \boxed{1}.", r"<think>\boxed{1}</think> So 1."]
    assert [value("think_format", text, answer="boxed") for text in texts] == [1, 0]


@pytest.mark.parametrize(
    ("prompt", "args", "expected"),
    [("Q <think>\n", {}, 1), (CHAT, {}, 1), (CHAT, {"opened": False}, 0), ("Q", {"opened": True}, 1)],
)
def test_a_think_tag_that_the_prompt_opened_counts(prompt, args, expected):
    assert value("think_format", r"a</think><answer>\boxed{1}</answer>", prompt=prompt, strict=True, **args) == expected


def test_built_ins_see_tags_that_are_special_tokens():
    completion = Completion(Sample("Q", 1), "<think>a</think><answer>1</answer>", plain_text="a1")
    assert [load_reward(id)([completion])[0].value for id in ("think_format", "math")] == [1, 1]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("Step 1: add. Step 2: check.", 2),
        ("1. add\n2) check\n- done\n* really", 3),
        ("First, add. Second, check.", 2),
        ("1. Step 1: First, add.", 1),
        ("Step 1: Step 2: Step 3:</think>", 0),
        ("- add\n- add\n- Add.", 1),
        ("She came first with 3.5 points - wow.\n3.5 is good\n-2 is not", 0),
    ],
)
def test_each_reasoning_step_earns_a_third(text, steps):
    assert value("reasoning_steps", text) == steps / 3
