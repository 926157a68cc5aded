import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from rl4text.errors import UsageError
from rl4text.types import Sample
from tests.data.test_load import prompts, user


def split(rows, size, seed=0, *, by_row=False):
    data = load_data(DataSettings(train=rows, eval_size=size), seed, split_by_row=by_row)
    return data.train, data.eval["held_out"]


@pytest.mark.parametrize("as_prompt", [str, lambda n: [user(str(n)), user("Well?")]], ids=["text", "chat"])
@settings(max_examples=30, derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=10, max_size=20), st.integers(1, 5), st.integers(0, 99))
def test_no_held_out_prompt_is_trained_on_and_no_row_is_lost(as_prompt, copies, size, seed):
    rows = [as_prompt(number) for number, count in enumerate(copies) for _ in range(count)]
    random.Random(seed).shuffle(rows)
    train, held_out = split(rows, size, seed)
    assert not [prompt for prompt in prompts(held_out) if prompt in prompts(train)]
    assert sorted(sample.id for sample in train + held_out) == list(range(1, len(rows) + 1))
    assert size <= len(held_out) < size + max(copies)


@pytest.mark.parametrize("seed", range(5))
def test_without_repeats_both_ways_give_the_split_of_the_first_release(seed):
    texts = [f"Prompt {number}" for number in range(50)]
    expected = [texts[index] for index in sorted(random.Random(seed).sample(range(50), 10))]
    assert split(texts, 0.2, seed) == split(texts, 0.2, seed, by_row=True)
    assert prompts(split(texts, 0.2, seed)[1]) == expected


def test_a_split_by_row_keeps_its_rows_and_warns(caplog):
    _, held_out = split(list("abcdefgh") * 10, 4, by_row=True)
    assert [sample.id - 1 for sample in held_out] == sorted(random.Random(0).sample(range(80), 4))
    assert "4 of the 4 evaluation samples in held_out have a prompt that is also trained on" in caplog.text


def test_holding_out_more_than_was_asked_is_said(caplog):
    assert len(split(list("abcdefgh") * 10, 4)[1]) == 10
    assert "holds out 10 samples with only 1 different prompt" in caplog.text
    with pytest.raises(UsageError, match="cover all 2 prompts"):
        split(list("ab") * 10, 11)


def test_rows_that_all_have_one_prompt_are_split_with_a_warning(caplog):
    train, held_out = split([{"prompt": "Play.", "seed": seed} for seed in range(10)], 3)
    assert (len(train), len(held_out)) == (7, 3)
    assert "also trained on" in caplog.text


def test_an_eval_source_that_overlaps_training_is_warned_of(load, caplog):
    load(train=["a", Sample("b", images=[b"cat"])], eval=["c", Sample("b", images=[b"dog"])])
    assert not caplog.text
    load(train=[[user("a")], "b"], eval=[[{"content": "a", "role": "user"}], "c"])
    assert "1 of the 2 evaluation samples in eval have a prompt that is also trained on" in caplog.text
