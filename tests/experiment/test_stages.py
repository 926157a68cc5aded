"""A later stage neither depends on what an earlier run does next, nor holds out what that one trained on."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rl4text
from tests import tiny

FIRST = "algorithm.id=sft", "run.output=first", "--resume"
PROMPTS = [" ".join(words) for words in itertools.product("abcdefg", repeat=2)]
SPLIT = "data.eval=null", "data.eval_size=10", "run.iterations=1"


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_same(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), atol=0, rtol=0)


def held_out(project, run):
    return {row["id"] for row in project.read(Path(run, "evaluations/0.jsonl").absolute())}


@pytest.mark.parametrize(
    ("first", "part", "second"),
    [
        pytest.param([], "", ["model.lora.r=2"], marks=pytest.mark.slow),
        ([], "checkpoints/2", []),
        pytest.param(["model.lora.r=2"], "checkpoints/2", [], marks=pytest.mark.slow),
        (["model.lora.r=2"], "adapter", []),
    ],
)
def test_a_second_stage_outlives_the_first_and_a_third_the_second(project, first, part, second):
    project.train(*FIRST, *first, "run.iterations=2")
    keys = f"model.name=first/{part}", *second, "--resume"
    project.train(*keys, "run.output=whole")
    project.train(*keys, "run.iterations=2")
    project.train(*FIRST, *first, "run.iterations=9", "run.eval_every=0", "run.keep_checkpoints=1")
    shutil.rmtree("first/checkpoints/2", ignore_errors=True)
    project.train(*keys)
    assert_same(project.out / "model", "whole/model")

    shutil.rmtree("first")
    project.out.rename("moved")
    figures = json.loads(project.run("eval", "moved", "metrics=reference_perplexity")[1])
    project.train("model.name=moved/checkpoints/4", "run.iterations=1", "metrics=reference_perplexity")
    assert project.read("metrics.jsonl")[0]["eval/reference_perplexity"] == figures["eval/reference_perplexity"]
    assert project.run("export", "moved", "made", "--step", "last")[0] == 0
    assert_same("made", "whole/model")
    assert project.run("train", "moved/config.yaml", "--resume", "run.iterations=5")[0] == 0
    assert rl4text.PPO.load("moved/checkpoints/5").learner.state.iterations == 5

    shutil.rmtree("moved")
    assert project.run("export", project.out, "third")[0] == 0
    assert_same("third", project.out / "model")


@pytest.mark.parametrize("first", [[], ["model.lora.r=2"]])
def test_a_run_that_was_killed_gives_its_newest_weights(project, first):
    project.train(*FIRST, *first, "run.iterations=2")
    shutil.move("first/model", "old")
    project.train(*FIRST, *first, "run.iterations=6")
    shutil.move("first/model", "newest")
    shutil.copytree("old", "first/model", copy_function=shutil.copy)
    project.train("model.name=first", "model.lora.r=2", "algorithm.learning_rate=0", "run.iterations=1")
    assert_same(project.out / "model", "newest")


@pytest.mark.slow
def test_a_dry_run_and_a_sweep_take_a_new_adapter_on_a_run_that_was_killed(project):
    project.train(*FIRST, "run.iterations=2")
    shutil.move("first/model", "newest")
    keys = project.config, "model.name=first", "model.lora.r=2", "run.iterations=1"
    status, output, errors = project.run("train", *keys, "--dry-run")
    assert (status, "Peak memory" in output, project.out.exists()) == (0, True, False), errors
    for _ in range(2):
        assert project.run("sweep", *keys, "algorithm.learning_rate=[0]")[0] == 0
    assert_same(project.out / "algorithm.learning_rate=0/seed-0/model", "newest")


def test_a_second_adapter_in_bfloat16_keeps_all_that_the_first_stage_learnt(project):
    keys = "model.lora.r=2", "model.precision=bfloat16", "run.iterations=1"
    project.train(*FIRST, *keys, "algorithm.learning_rate=1e-5")
    project.train("model.name=first", *keys, "algorithm.learning_rate=0")
    assert_same(project.out / "model", "first/model")
    assert project.run("export", project.out, "made")[0] == 0
    assert_same("made", "first/model")


def test_an_adapter_is_never_put_on_other_weights(project, tiny_folder):
    shutil.copytree(tiny_folder, "base")
    project.train("model.name=base", "model.lora.r=2", "run.iterations=1")
    tiny.model(seed=1).save_pretrained("base")
    commands = [["export", project.out, "made"], ["eval", project.out], ["generate", project.out / "adapter", "a"]]
    for command in *commands, ["train", project.config, f"model={project.out}/checkpoints/1", "run.output=next"]:
        status, _, errors = project.run(*command)
        assert (status, "was trained on other weights" in errors) == (2, True), command
    with pytest.raises(rl4text.UsageError, match="was trained on other weights"):
        rl4text.PPO.load(project.out / "checkpoints/1")
    assert not Path("made").exists() and not Path("next").exists()


@pytest.mark.parametrize(
    "keys", [["run.seed=1"], ["data.eval_seed=5"], ["data.eval_size=20"], ["data.map=project/mine.py:reworded"]]
)
def test_a_second_stage_holds_out_nothing_that_the_first_trained_on(project, keys):
    project.add_code("def reworded(row): return row | {'prompt': 'h ' + row['prompt']}")
    project.write_rows([{"prompt": prompt, "answer": "good"} for prompt in PROMPTS])
    project.train(*FIRST, *SPLIT)
    project.train("model.name=first", *SPLIT, *keys)
    assert held_out(project, project.out) == held_out(project, "first")
    project.train("model.name=first", *SPLIT, *keys, "run.iterations=2", "--resume")


def test_a_second_stage_cannot_hold_out_from_what_the_first_trained_on_whole(project, caplog):
    project.train(*FIRST, "run.iterations=1")
    status, _, errors = project.run("train", project.config, "model.name=first", *SPLIT, "data.eval_size=2")
    assert (status, "no prompt to hold out" in errors) == (2, True)
    project.write_rows([{"prompt": prompt} for prompt in ("c", "f")], "more.jsonl")
    project.train("model.name=first", "data.eval=project/more.jsonl", "data.ground_truth=null", "run.iterations=1")
    assert [row["input"] for row in project.read("evaluations/0.jsonl")] == ["f"]
    assert "1 of the 2 samples in more have a prompt that the model was trained on" in caplog.text


def test_eval_of_a_run_uses_no_prompt_that_it_trained_on_whatever_the_seed_or_the_file(project):
    project.add_code("def noting(prompt):\n    print('asked', prompt)\n    return 0")
    project.write_rows([{"prompt": prompt, "answer": "good"} for prompt in PROMPTS])
    project.train(*SPLIT)
    clean = [row["input"] for row in project.read("evaluations/0.jsonl")]

    def asked(*keys):
        errors = project.run("eval", project.out, "rewards=project/mine.py:noting", *keys)[2]
        return {line.removeprefix("asked ") for line in errors.splitlines() if line.startswith("asked")}

    assert asked("run.seed=3") == asked("data.eval_seed=3") == set(clean)
    project.write_rows([{"prompt": prompt, "answer": "good"} for prompt in ["h", *PROMPTS] if prompt not in clean[:3]])
    assert asked() == {"h", *clean[3:]}


def test_an_eval_file_that_is_the_training_file_leaves_nothing_to_train_on(project):
    status, _, errors = project.run("train", project.config, "data.eval=project/train.jsonl")
    assert (status, "leaves none to train on" in errors) == (2, True)
    project.train("data.eval=project/train.jsonl", "eval.allow_trained=true", "run.iterations=1")
    assert len(project.read("evaluations/0.jsonl")) == 6


def test_a_base_on_the_hub_stays_at_the_commit_that_was_trained_on(project, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repo = tmp_path / "cache/models--me--base"

    def publish(seed):
        commit = f"a{seed}" * 20
        tiny.model(seed=seed).save_pretrained(repo / "snapshots" / commit)
        tiny.tokenizer().save_pretrained(repo / "snapshots" / commit)
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs/main").write_text(commit)

    args = json.dumps({"cache_dir": str(tmp_path / "cache"), "local_files_only": True})
    keys = "model.name=me/base", f"model.args={args}", "model.lora.r=2", "run.iterations=1", "--resume"
    publish(1)
    project.train(*keys)
    publish(2)
    assert project.run("export", project.out, "made")[0] == 0
    assert_same("made", project.out / "model")
    assert "name their revision" in project.run("train", project.config, *keys)[2]
    project.train(*keys, f"model.args.revision={'a1' * 20}")
