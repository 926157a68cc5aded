"""What an earlier release stored opens here, and trains on to the weights that it reached there."""

import importlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import stable_baselines3
import torch
from safetensors.torch import load_file

import rl4text
from rl4text.cli import main
from rl4text.experiment.commands.prompting import read_arguments
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.source import ConfigSource
from rl4text.experiment.folder.origin import Stored
from tests import tiny
from tests.released.write import OTHER_RUNS, RUNS, new_learner, take_a_step

only_format_1 = pytest.mark.parametrize("stored", ["format-1"], indirect=True)
only_format_2 = pytest.mark.parametrize("stored", ["format-2"], indirect=True)
since_format_2 = pytest.mark.parametrize("stored", ["format-2", "format-3"], indirect=True)
since_format_3 = pytest.mark.parametrize("stored", ["format-3"], indirect=True)


@pytest.fixture(autouse=True, params=["format-1", "format-2", "format-3"])
def stored(request, tmp_path, monkeypatch):
    """A copy in the working directory. The absolute paths in it are all that is changed."""
    shutil.copytree(Path(__file__).with_name(request.param), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    old, new = Path("written-in.txt").read_bytes().strip(), bytes(tmp_path)
    for file in [*Path().rglob("*.json"), *Path().rglob("*.yaml")]:
        file.write_bytes(file.read_bytes().replace(old, new))
    with zipfile.ZipFile(Path("ours.zip").rename("as-written.zip")) as source, zipfile.ZipFile("ours.zip", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))


def assert_has_weights(policy, name):
    found = {key: weight.detach() for key, weight in policy.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(found, load_file(f"{name}.safetensors"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_weights(name):
    before = Path(name, "metrics.jsonl").read_text()
    with pytest.raises(AssertionError, match="not close"):
        assert_has_weights(rl4text.PPO.load(f"{name}/checkpoints/2").policy, name)
    assert_has_weights(rl4text.train(f"{name}.yaml", run={"output": name}, resume=True).policy, name)
    assert Path(name, "metrics.jsonl").read_text().startswith(before)


@since_format_2
@pytest.mark.parametrize("name", OTHER_RUNS)
def test_a_run_of_any_other_kind_resumes_to_the_same_weights(name):
    before, keys = Path(name, "metrics.jsonl").read_text(), {"output": name}
    assert_has_weights(rl4text.train(f"{name}.yaml", run=keys, resume=True).policy, name)
    assert not Path(name, "changes.jsonl").exists()
    assert Path(name, "metrics.jsonl").read_text().startswith(before)


@since_format_2
@pytest.mark.parametrize("name", [*RUNS, *(name for name in OTHER_RUNS if name != "reward-model")])
def test_a_run_is_evaluated_as_it_was_then(name, capsys):
    then = json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])
    assert main(["eval", name]) == 0
    now = json.loads(capsys.readouterr().out)
    key = "eval/loss" if "eval/loss" in then else "eval/reward"
    assert now[key] == pytest.approx(then[key], abs=1e-4)


@since_format_3
def test_an_agents_run_resumes_to_the_same_weights():
    assert_has_weights(rl4text.train("agent.yaml", run={"output": "agent"}, resume=True).policy, "agent")


@since_format_3
def test_a_learners_checkpoint_trains_on_to_the_same_weights():
    with new_learner() as learner:
        learner.load("learner")
        take_a_step(learner)
        assert_has_weights(learner.policy, "learner")


@since_format_2
def test_a_run_is_exported_and_an_export_generates():
    assert main(["export", "grpo-lora", "again"]) == 0
    torch.testing.assert_close(load_file("again/model.safetensors"), load_file("exported/model.safetensors"))
    assert main(["generate", "exported", "a b", "env.max_episode_length=3"]) == 0


@since_format_2
def test_a_sweep_is_extended():
    values = "algorithm.learning_rate=[1e-2,2e-2,3e-2]"
    before = {file: file.read_text() for file in Path("sweep").rglob("metrics.jsonl")}
    assert main(["sweep", "sft.yaml", values, "run.iterations=1", "run.output=sweep"]) == 0
    after = {file: file.read_text() for file in Path("sweep").rglob("metrics.jsonl")}
    assert len(after) == 3 and before.items() < after.items()


@since_format_2
def test_a_run_keeps_its_defaults_through_every_resume():
    rl4text.train("defaults.yaml", run={"output": "defaults", "iterations": 3}, resume=True)
    assert_has_weights(rl4text.train("defaults.yaml", run={"output": "defaults"}, resume=True).policy, "defaults")


@only_format_2
def test_the_old_default_of_tool_concurrency_puts_no_tool_on_a_thread():
    source = ConfigSource("defaults/config.yaml", ["run.callbacks=[]"]).continuing(Stored.read(Path("defaults")))
    assert source.config.env.tool_concurrency is None


@only_format_2
def test_a_run_keeps_its_pass_at_k_on_the_total_of_several_rewards():
    for file in Path("sft/.used.yaml"), Path("sft/config.yaml"):
        config = yaml_file.read(file)[0]
        config["rewards"].append(config["rewards"][0] | {"id": "length"})
        file.write_text(yaml_file.dump(config | {"eval": config["eval"] | {"n": 2, "k": [2]}}))
    assert main(["train", "sft/config.yaml", "run.callbacks=[]", "--resume"]) == 0
    assert "eval/pass@2" in Path("sft/metrics.jsonl").read_text()


@since_format_2
def test_a_new_stage_holds_out_what_a_stored_one_did():
    assert main(["train", "second-stage.yaml", "run.seed=1", "run.iterations=1"]) == 0
    then, now = (Path(run, "evaluations/0.jsonl").read_text().splitlines() for run in ("sft", "out"))
    assert [json.loads(line)["input"] for line in now] == [json.loads(line)["input"] for line in then]


@only_format_2
def test_a_run_whose_rows_or_base_have_changed_is_refused(capsys):
    Path("pairs.jsonl").write_text(
        '{"prompt": "e", "chosen": " a", "rejected": " b"}\n' + Path("pairs.jsonl").read_text()
    )
    shutil.copy("tiny/model.safetensors", "sft/model")
    for command, words in [
        (["eval", "dpo"], "what the run held out is no longer known"),
        (["train", "dpo.yaml", "run.output=dpo", "--resume"], "data.train gives other samples"),
        (["export", "second-stage", "made"], "trained on other weights"),
        (["eval", "second-stage"], "trained on other weights"),
        (["train", "second-stage.yaml", "run.output=second-stage", "--resume"], "gives other weights"),
    ]:
        assert (main(command), words in capsys.readouterr().err) == (2, True), command


@since_format_2
def test_an_export_is_prompted_as_in_training():
    assert read_arguments("exported", [])[0].env.max_episode_length == 5


@only_format_1
def test_a_run_keeps_its_split_by_rows_through_every_resume_with_a_warning(caplog):
    keys = {"run": {"output": "repeated-prompts", "iterations": 3}, "resume": True}
    rl4text.train("repeated-prompts.yaml", **keys)
    assert "keeps its split" in caplog.text
    del keys["run"]["iterations"]
    assert_has_weights(rl4text.train("repeated-prompts.yaml", **keys).policy, "repeated-prompts")


@only_format_1
def test_a_run_whose_rows_now_read_otherwise_resumes_with_a_warning(caplog):
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace("good", "bad"))
    assert rl4text.train("nlpo.yaml", run={"output": "nlpo"}, resume=True).learner.state.iterations == 4
    assert "other samples than it did under rl4text 0.1" in caplog.text


@only_format_1
def test_a_run_whose_base_is_now_bfloat16_resumes_with_a_warning_and_may_go_back(caplog):
    keys = {"run": {"output": "grpo-lora", "iterations": 3}, "model": {"precision": "bfloat16"}, "resume": True}
    assert rl4text.train("grpo-lora.yaml", **keys).learner.state.iterations == 3
    assert "held the adapter's base in float32" in caplog.text
    assert rl4text.train("grpo-lora.yaml", run={"output": "grpo-lora"}, resume=True).learner.state.iterations == 4


def test_a_runs_own_config_resumes_it_and_its_report_is_drawn():
    assert main(["report", *RUNS]) == 0
    assert_has_weights(rl4text.train("nlpo/config.yaml", run={"callbacks": []}, resume=True).policy, "nlpo")


@pytest.mark.parametrize(("name", "cls"), [("ours", rl4text.PPO), ("stock", stable_baselines3.PPO)])
def test_a_zip_trains_on_to_the_same_weights(name, cls):
    trainer = cls.load(f"{name}.zip", tiny.vec_env())
    assert_has_weights(trainer.learn(64, reset_num_timesteps=False).policy, name)


def test_a_policy_that_was_saved_alone_opens():
    assert_has_weights(rl4text.TextPolicy.load("policy.pt"), "stock")


@pytest.mark.parametrize(
    "path",
    [
        "rl4text.algorithms.policy.TextPolicy",
        "rl4text.compat.convert.convert",
        "rl4text.compat.rl4lms.RewardFunction",
        "rl4text.envs.text_gen.TextGenEnv",
        "rl4text.experiment.report.write_report",
    ],
)
def test_a_path_that_was_documented_or_pickled_resolves(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(module), name).__name__ == name
