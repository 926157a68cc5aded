"""A config's rows get the checks of this package before any training."""

import json

import pytest

import rl4text
from rl4text import UsageError
from tests import templates, tiny
from tests.data.test_completeness import ALWAYS_KEPT, ASK, KEPT_OR_REFUSED, TOOLS


def train(tmp_path, rows, algorithm, tokenizer, n_embeddings=None, **data):
    model = tiny.model("llama", vocab_size=n_embeddings or len(tokenizer))
    return rl4text.train(
        model={"name": model, "tokenizer": tokenizer},
        data={"train": rows, **data},
        algorithm=algorithm,
        rewards=[] if algorithm == "sft" else [tiny.goodness],
        env={"n_envs": 2, "n_workers": 0, "max_prompt_length": 1500, "max_episode_length": 4},
        run={"iterations": 1, "output": tmp_path, "tensorboard": False},
    )


def test_a_run_refuses_a_row_that_its_template_shows_in_part_unless_it_is_not_strict(tmp_path):
    rows, tokenizer = [ALWAYS_KEPT["thinking"], KEPT_OR_REFUSED["text and a call"]], templates.tokenizer("llama3_1")
    with pytest.raises(UsageError, match="In sample 2, the chat template leaves out the text of message 2"):
        train(tmp_path, rows, "sft", tokenizer)
    train(tmp_path, rows, "sft", tokenizer, strict=False)


def test_a_run_refuses_a_token_that_its_model_lacks(tmp_path):
    tokenizer = templates.tokenizer("smollm2")
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(UsageError, match="sample 3 include <new>"):
        train(tmp_path, ["a", "b", "c <new>"], "ppo", tokenizer, len(tokenizer) - 1)


def test_rl_shows_the_model_a_rows_system_message_and_tools(tmp_path):
    tokenizer, row = templates.tokenizer("qwen3"), {"prompt": [ASK], "system": "Be brief.", "tools": json.dumps(TOOLS)}
    shown = tokenizer.decode(train(tmp_path, [row], "ppo", tokenizer).loop.tasks.next().prompt_ids)
    assert "Be brief." in shown and "GivenNorth" in shown
