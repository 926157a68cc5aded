import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from rl4text.data.splits import NO_HASHES, Splitter
from rl4text.errors import UsageError
from rl4text.types import Sample
from tests.data.test_load import prompts, user

TEXTS = [f"Prompt {number}" for number in range(50)]


def split(rows, size=None, earlier=NO_HASHES, **keys):
    data = load_data(DataSettings(train=rows, **{key: keys[key] for key in keys.keys() - {"eval_seed"}}))
    return Splitter(DataSettings(train=rows, eval_size=size, **keys), data.train, data.eval, None).split(earlier)


def held_out(*arguments, **keys):
    return split(*arguments, **keys).eval["held_out"]


@pytest.mark.parametrize("as_prompt", [str, lambda n: [user(str(n)), user("Well?")]], ids=["text", "chat"])
@settings(max_examples=30, derandomize=True)
@given(st.lists(st.integers(1, 5), min_size=10, max_size=20), st.integers(1, 5), st.integers(0, 99))
def test_no_held_out_prompt_is_trained_on_and_no_row_is_lost(as_prompt, copies, size, seed):
    rows = [as_prompt(number) for number, count in enumerate(copies) for _ in range(count)]
    random.Random(seed).shuffle(rows)
    found = split(rows, size, eval_seed=seed)
    train, held = found.train, found.eval["held_out"]
    assert not [prompt for prompt in prompts(held) if prompt in prompts(train)]
    assert sorted(sample.id for sample in train + held) == list(range(1, len(rows) + 1))
    assert size <= len(held) < size + max(copies)
    assert held_out(rows, size, found.trained, eval_seed=seed) == held


@given(st.permutations(TEXTS), st.lists(st.text("abc", min_size=1), max_size=9))
def test_the_order_of_the_rows_and_new_rows_move_no_prompt_from_training_to_evaluation(shuffled, new):
    first = set(prompts(held_out(TEXTS, 10)))
    assert set(prompts(held_out(shuffled, 10))) == first
    assert set(prompts(held_out([*new, *shuffled], 10))) <= first | set(new)


@pytest.mark.parametrize("keys", [{"prompt": "Q: {prompt}\nA:"}, {"chat": True}, {"system": "Be brief."}])
def test_the_wording_does_not_change_the_split(keys):
    rows = [{"prompt": text} for text in TEXTS]
    assert [sample.id for sample in held_out(rows, 0.2, **keys)] == [sample.id for sample in held_out(rows, 10)]


def test_eval_seed_chooses_another_split():
    assert held_out(TEXTS, 10) == held_out(TEXTS, 10, eval_seed=0) != held_out(TEXTS, 10, eval_seed=1)


def test_holding_out_more_than_was_asked_is_said_and_all_is_refused(caplog):
    assert len(held_out(list("abcdefgh") * 10, 4)) == 10
    assert "holds out 10 samples with only 1 different prompt" in caplog.text
    with pytest.raises(UsageError, match="cover all 2 prompts"):
        split(list("ab") * 10, 11)
    with pytest.raises(UsageError, match="leaves none"):
        split(["a", "b"], 2)


def test_rows_that_share_their_prompts_are_told_apart_by_their_other_columns():
    rows = [{"prompt": "Play.", "seed": seed} for seed in range(10)]
    assert len(held_out(rows, 3)) == 3
    assert [sample.meta["seed"] for sample in split(rows[:8], eval=rows[6:]).train] == list(range(6))
    games = [row | {"prompt": game} for row in rows for game in ("Chess.", "Go.")]
    assert len(split(games[:12], eval=games[12:]).train) == 12


def test_a_task_that_is_one_prompt_is_evaluated_on_new_episodes_of_it():
    assert len(held_out(["Write a poem."] * 9, 3)) == 3
    first = split(["Write a poem."], eval=["Write a poem."])
    again = split(["Write a poem."], earlier=first.trained, eval=["Write a poem."])
    assert len(again.train) == len(again.eval["eval"]) == 1


def test_training_samples_with_a_prompt_of_an_eval_source_are_left_out_and_counted(caplog):
    assert len(split(["a", Sample("b", images=[b"cat"])], eval=["c", Sample("b", images=[b"dog"])]).train) == 2
    assert not caplog.text
    assert prompts(split([[user("a  b")], "b", "a b"], eval=["a b\n", "c"]).train) == ["b"]
    assert "2 of the 3 samples of data.train have a prompt of data.eval, and are left out" in caplog.text


def test_images_of_one_name_in_two_folders_are_different_prompts(tmp_path):
    for folder in "train", "validation":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "0.png").write_text(folder)
    train, eval = ([Sample("What?", images=[tmp_path / folder / "0.png"])] for folder in ("train", "validation"))
    assert len(split([*train, Sample("a")], eval=eval).train) == 2
