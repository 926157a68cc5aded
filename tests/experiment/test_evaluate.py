"""`rl4text.evaluate`, and the standard errors of held-out figures."""

import json
import random
import statistics

import pytest
import torch
from peft import LoraConfig

import rl4text
from rl4text.experiment.evaluation.standard_error import mean_and_error
from tests import tiny


@pytest.mark.parametrize("seed", range(10))
def test_the_standard_error_is_that_of_the_prompts_means(seed):
    rng = random.Random(seed)
    groups = [[rng.random() + prompt for _ in range(3)] for prompt in range(rng.randint(2, 9))]
    values, prompts = [None, *(value for group in groups for value in group)], [99, *sorted([*range(len(groups))] * 3)]
    means = list(map(statistics.fmean, groups))
    expected = {"x": statistics.fmean(means), "x/stderr": statistics.stdev(means) / len(means) ** 0.5}
    assert mean_and_error("x", values, prompts) == pytest.approx(expected)
    assert mean_and_error("x", [1.0, 3.0], [5, 5]) == {"x": 2, "x/stderr": None}


def test_python_and_the_command_give_a_runs_last_figures_and_leave_its_folder_alone(project):
    project.train("eval.n=2", "metrics=length")
    before, last = sorted(project.out.rglob("*")), project.read("metrics.jsonl")[-1]
    figures = rl4text.evaluate(project.out)
    assert figures == json.loads(project.run("eval", project.out)[1]) == {key: last[key] for key in figures}
    means = "reward", "pass@2", "length", "length/mean", "length/unfinished", "rewards/goodness"
    assert all(figures[f"eval/{name}/stderr"] >= 0 for name in means) and sorted(project.out.rglob("*")) == before
    rl4text.evaluate(project.out, run={"output": project.out}, eval={"n": 3})
    assert len(project.read("evaluations/eval-1.jsonl")) == 9
    project.train("eval.n=2", "metrics=length", "run.iterations=5", "--resume")
    assert project.run("report", project.out)[0] == 0 and (project.out / "evaluations/eval-1.jsonl").exists()


@pytest.mark.parametrize(("chat", "columns"), [(True, {}), (False, {"prompt": "input", "ground_truth": "output"})])
def test_the_completions_are_written_for_sft_and_do_not_take_a_runs_place(project, tiny_folder, chat, columns):
    for _ in range(2):
        figures = rl4text.evaluate(project.config, data={"chat": chat}, eval={"n": 4})
    rows = project.read("evaluations/eval-2.jsonl")
    means = [statistics.fmean(row["score"] for row in rows[first : first + 4]) for first in (0, 4, 8)]
    assert figures["eval/reward/stderr"] == pytest.approx(statistics.stdev(means) / 3**0.5)
    data = {"train": project.out / "evaluations/eval-2.jsonl", "chat": chat, **columns}
    trainer = rl4text.train(model=tiny_folder, algorithm="sft", data=data, env={"n_workers": 0}, run={"output": "sft"})
    assert [sample.prompt_text for sample in trainer.loop.tasks.decks[0].samples] == [
        row["input"] for row in rows if row["output"] or chat
    ]
    project.train()


def test_held_out_sources_may_be_a_mapping_of_names(project):
    project.write_rows([{"prompt": "h h", "answer": "x"}], "other.jsonl")
    sources = "eval: {easy: held-out.csv, hard: {source: other.jsonl}}"
    project.config.write_text(project.config.read_text().replace("eval: held-out.csv", sources))
    project.train("run.iterations=1")
    figures = rl4text.evaluate(project.out)
    assert figures["eval/reward"] == pytest.approx((3 * figures["eval/easy/reward"] + figures["eval/hard/reward"]) / 4)


def test_generate_gives_n_completions_of_each_prompt(project, tiny_folder):
    lines = project.run("generate", tiny_folder, "a", "b", "-n", 3, "--jsonl", "run.seed=0")[1].splitlines()
    rows = list(map(json.loads, lines))
    assert [row["input"] for row in rows] == [*"aaabbb"] and len({row["output"] for row in rows}) > 2
    policy = tiny.trainer().policy
    assert policy.generate(["a", "b"], n=2, temperature=0) == policy.generate([*"aabb"], temperature=0)


def test_a_lora_config_means_what_it_does_to_peft_and_its_run_resumes_from_the_file(project, tiny_folder):
    from peft import get_peft_model

    def shapes(net):
        return {name: weight.shape for name, weight in net.named_parameters() if weight.requires_grad}

    for number, keys in enumerate([{}, {"target_modules": {"c_fc", "c_proj"}, "rank_pattern": {"c_fc": 5}}]):
        output, config = f"lora-{number}", LoraConfig(r=3, fan_in_fan_out=True, **keys)
        trainer = rl4text.train(project.config, model={"lora": config}, run={"iterations": 1, "output": output})
        assert shapes(trainer.policy.lm.net) == shapes(get_peft_model(tiny.model(), config))
        resumed = rl4text.train(f"{output}/config.yaml", resume=True)
        torch.testing.assert_close(resumed.policy.state_dict(), trainer.policy.state_dict())


def test_a_held_out_loss_on_long_rows_needs_no_optimiser():
    model = {"name": tiny.model("llama"), "tokenizer": tiny.tokenizer(), "precision": "float32"}
    data = {"eval": [{"prompt": "a " * 1100, "ground_truth": "good"}], "chat": False}
    assert rl4text.evaluate(model=model, data=data, algorithm="sft", env={"n_workers": 0})["eval/loss"] > 0
