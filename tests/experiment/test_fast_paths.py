"""What a dry run and the docs say of a model's fast paths."""

import re
from pathlib import Path

import pytest
import transformers as hf

from rl4text.experiment.checks import fast_paths
from rl4text.experiment.config.schema import Config
from tests import fake_cuda, tiny
from tests.models.families import family
from tests.models.test_architectures import built

_PAGE = (
    (Path(__file__).parents[2] / "docs/scaling.md")
    .read_text()
    .partition("## Fast paths by family")[2]
    .split("\n## ")[0]
)
_HEADER, _, *_ROWS = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", _PAGE, re.M))
TABLE = {name: row[1:] for row in _ROWS for name in re.findall(r"`(\w+)`", row[0])}


@pytest.mark.parametrize(
    "model_type", [name if name == "lfm2" else pytest.param(name, marks=pytest.mark.slow) for name in TABLE]
)
def test_the_docs_table_is_what_the_trials_find_for_each_familys_full_size_config(model_type):
    problems = fast_paths.problems_of(fast_paths.narrow_copy(hf.AutoConfig.for_model(model_type)))
    found = {path.lower(): "No" if problem else "Yes" for path, problem in problems.items()}
    assert found == dict(zip(map(str.lower, _HEADER[1:]), TABLE[model_type], strict=True)), problems


def described(net, **sections):
    model = {"name": net, "tokenizer": tiny.tokenizer()}
    keys = {"model": model, "data": {"train": ["a"]}, "rewards": [tiny.goodness], "algorithm": {"id": "grpo"}}
    return list(fast_paths.describe(Config.parse(keys | sections)))


def test_it_names_the_paths_of_this_device_and_run_and_why_one_is_lost():
    assert described(family("qwen3_5_text")) == ["Fast paths: continuous batching, packed rows."]
    assert described(tiny.model("llama"), algorithm={"id": "sft"}) == ["Fast paths: packed rows."]
    assert described(tiny.model("t5")) == [
        "Fast paths: none.",
        "It goes without continuous batching and packed rows: it is an encoder-decoder model.",
    ]
    with fake_cuda.gpu():
        assert described(built("gpt_oss")) == [
            "Fast paths: continuous batching, CUDA graphs, packed rows.",
            "It goes without flash attention: its attention has a cap or sinks.",
        ]


def test_a_model_that_cannot_be_narrowed_does_not_fail_the_dry_run(monkeypatch):
    monkeypatch.setattr(fast_paths, "_MOST_PARAMETERS", 10)
    [line] = described(tiny.model("llama"))
    assert line.startswith("Fast paths: not known until the model loads.")


def test_a_dry_run_says_them(project):
    status, output, errors = project.run("train", project.config, "--dry-run")
    assert status == 0 and "Fast paths: continuous batching, packed rows." in output and "Loading weights" not in errors
