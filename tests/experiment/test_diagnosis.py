"""A run that learns nothing says why, and an evaluation says of which model it is."""

import html
import json
from pathlib import Path

import pytest

import rl4text
from rl4text import Completion, Sample
from rl4text.training.diagnosis import likely_cause


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["algorithm.id=grpo", "sampling.min_new_tokens=5"], "env.max_episode_length may be too short"),
        (["algorithm.id=grpo", "sampling.min_new_tokens=5", "run.dump_rollouts=false"], "max_episode_length may be"),
        (["algorithm.id=ppo", "sampling.min_new_tokens=5"], "env.max_episode_length may be too short"),
        (["algorithm.id=grpo", "sampling.min_new_tokens=5", "env.max_turn_length=2"], "env.max_turn_length may be"),
        (["algorithm.id=grpo", "sampling.top_k=1", 'sampling.stop=[" "]'], "were all the same text"),
        (["algorithm.id=rloo", "env.n_envs=32"], "too hard or too easy"),
    ],
)
def test_the_warning_and_the_top_of_the_report_give_the_cause(project, caplog, keys, cause):
    project.add_code("def constant(completion): return 1")
    project.train(f"rewards={project.folder}/mine.py:constant", "run.iterations=2", *keys)
    assert "Iteration 1 learned nothing" in caplog.text and caplog.text.count(cause) == 1
    project.run("report", project.out)
    top = html.unescape((project.out / "report.html").read_text().partition("<table>")[0])
    assert "learns nothing from its reward" in top and "In 2 of 2 iterations" in top and cause in top


def test_a_run_that_learns_gets_neither(project, caplog):
    project.train()
    project.run("report", project.out)
    assert "learned nothing" not in caplog.text and "learns nothing" not in (project.out / "report.html").read_text()


def test_a_tool_that_always_fails_is_named_with_its_error():
    def episode(*results):
        prompt = [{"role": "user", "content": "?"}, {"role": "tool", "content": "An example in the prompt."}]
        messages = [*prompt, *({"role": "tool", "content": result} for result in results)]
        return Completion(Sample(prompt), "text", messages=messages, finished=False)

    broken = "Error: search raised OSError: no \x1b[2J index"
    found = likely_cause([episode(broken, broken), episode("Error: malformed call.")], 2)
    assert found == r"All 3 tool calls failed, most often with: search raised OSError: no \x1b[2J index"
    assert "cut off" in likely_cause([episode(broken), episode("42")], 2)


@pytest.mark.parametrize("keys", [[], ["model.lora.r=2"]])
def test_eval_takes_a_runs_trained_model_and_says_which_it_has(project, tiny_folder, keys):
    project.train("algorithm.learning_rate=0.02", "metrics=reference_perplexity", *keys)
    first, *_, last = (line.get("eval/reference_perplexity") for line in project.read("metrics.jsonl"))
    assert first != pytest.approx(last, rel=1e-2)
    _, output, errors = project.run("eval", project.out)
    assert json.loads(output)["eval/reference_perplexity"] == pytest.approx(last, rel=1e-4)
    assert f"{project.out}/checkpoints/4" in errors and ("adapter" in errors) == bool(keys)
    _, output, errors = project.run("eval", project.out / "config.yaml")
    assert json.loads(output)["eval/reference_perplexity"] == pytest.approx(first, rel=1e-4)
    assert f"Evaluating {tiny_folder}." in errors and f"For the trained one: rl4text eval {project.out}" in errors


def test_eval_of_a_run_takes_other_data_in_place_of_its_split(project):
    project.train("data.eval=null", "data.eval_size=2", "data.eval_seed=1", "run.iterations=1")
    project.write_rows([{"prompt": "h h h", "answer": "good"}], "other.jsonl")
    status, _, errors = project.run("eval", project.out, "data.eval=project/other.jsonl", "run.output=again")
    assert status == 0, errors
    assert [row["input"] for row in project.read(Path("again/evaluations/eval-1.jsonl").absolute())] == ["h h h"]


def test_eval_of_a_run_from_python_says_what_to_give_again(project):
    rl4text.train(project.config, rewards=[lambda completion: 1], run={"iterations": 1})
    status, _, errors = project.run("eval", project.out)
    assert (status, "rewards.0.id was the Python object <<lambda>>" in errors) == (2, True)
    assert project.run("eval", project.out, "rewards.0.id=project/mine.py:goodness")[0] == 0


def test_eval_of_a_run_leaves_its_server_alone_unless_it_is_asked(project, monkeypatch):
    project.train("run.iterations=1")
    config, engines = project.out / "config.yaml", []
    server = "engine: vllm\n  url: [http://localhost:1]"
    config.write_text(config.read_text().replace("engine: builtin\n  url: []", server))
    monkeypatch.setattr(
        "rl4text.experiment.evaluation.figures.evaluate_model",
        lambda plan, *_: (engines.append(plan.config.sampling.engine) or {}, None),
    )
    for arguments in [project.out], [config], [project.out, "sampling.engine=vllm"]:
        project.run("eval", *arguments)
    assert engines == ["builtin", "builtin", "vllm"]
