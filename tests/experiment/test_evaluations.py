import itertools
import json
from statistics import fmean

import pytest

from rl4text.experiment.evaluation.pass_at_k import pass_at_k

SCRIPTED = """
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from rl4text import Score

def tidy(completion):
    return Score(1.0, extras={"has_a": "a" in completion.split()})

def scripted(completions, trainer_state):
    return [[0.5, 0.4, 0.6, 0.6, 0.5, 0.7, 0.1][trainer_state.global_step]] * len(completions)

class Listener(BaseCallback):
    def _on_step(self):
        return True

    def on_evaluation(self, figures):
        print("heard", figures["step"], figures["eval/reward"])
        return False if figures["step"] == 2 else None

def nested():
    return CallbackList([Listener()])
"""


@pytest.fixture(autouse=True)
def _code(project):
    project.add_code(SCRIPTED)


def by_every_subset(passed, k):
    return fmean(map(any, itertools.combinations(passed, k)))


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for n, n_passed, k in itertools.product(range(1, 7), range(7), range(1, 7)):
        if max(n_passed, k) <= n:
            assert pass_at_k(n, n_passed, k) == pytest.approx(by_every_subset([i < n_passed for i in range(n)], k))


@pytest.mark.parametrize(("name", "least"), [("goodness", 0.2), ("tidy/has_a", 1)])
def test_a_named_reward_or_extra_decides_a_pass_where_it_applies(project, name, least):
    rows = [{"prompt": prompt, "answer": "a", "kind": kind} for prompt, kind in zip("hgfe", "xxxy", strict=True)]
    project.write_rows(rows, "more.jsonl")
    project.write_rows([{"prompt": "a", "answer": "a", "kind": "x"}])
    rewards = [
        "rewards.0.weight=0.1",
        "rewards.1=project/mine.py:tidy",
        "rewards.0.when.kind=x",
        "rewards.1.when.kind=x",
    ]
    keys = [f"eval.pass_on={name}", f"eval.pass_threshold={least}", "eval.n=6", "eval.k=[1,3]"]
    project.train("data.eval=project/more.jsonl", "run.iterations=1", *rewards, *keys)
    figures, rows = project.read("metrics.jsonl")[0], project.read("evaluations/0.jsonl")
    passed = [[row["extras"][name] >= least for row in rows[start : start + 6]] for start in (0, 6, 12)]
    for k in 1, 3:
        assert 0 < figures[f"eval/pass@{k}"] == pytest.approx(fmean(by_every_subset(each, k) for each in passed))
    assert figures["eval/pass@1"] < 1


def test_an_extra_that_no_completion_has_gives_no_figure(project, caplog):
    output = project.run("eval", project.config, "rewards=project/mine.py:tidy", "eval.pass_on=tidy/hasa")[1]
    assert json.loads(output)["eval/pass@1"] is None
    assert "Did you mean tidy/has_a?" in caplog.text


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["eval.pass_on=godness"], "Did you mean goodness?"),
        (["eval.k=[1,4]", "eval.n=2"], "Raise eval.n from 2"),
        (["eval.k=1", "rewards.1=length"], "eval.k needs eval.pass_on"),
        (["run.patience=2", "run.eval_every=0"], "run.eval_every is 0"),
        (["run.patience=2", "data.eval=null"], "need data.eval"),
        (["run.trackers=neptune"], "should be 'wandb' or 'mlflow'"),
    ],
)
def test_a_key_that_cannot_work_is_refused(project, keys, words):
    status, _, errors = project.run("train", project.config, *keys)
    assert (status, words in errors) == (2, True), errors


def test_patience_stops_a_run_and_holds_on_resume_until_it_is_raised(project):
    keys = ["train", project.config, "rewards=project/mine.py:scripted", "run.iterations=6", "run.eval_every=1"]

    def steps_after(*more):
        status, _, errors = project.run(*keys, *more)
        assert status == 0, errors
        return project.read("metrics.jsonl")[-1]["step"], "stopped early" in errors

    assert steps_after("run.patience=1") == (1, True)
    assert (project.out / "model").is_dir()
    assert steps_after("run.patience=2", "--resume") == (4, True)  # A tie is no new best.
    assert steps_after("run.patience=2", "--resume") == (4, True)
    assert steps_after("run.patience=3", "--resume") == (6, False)


def test_a_callback_hears_each_evaluation_and_may_end_the_run(project):
    _, _, errors = project.run("train", project.config, "run.callbacks=project/mine.py:nested")
    lines = project.read("metrics.jsonl")
    heard = [line for line in errors.splitlines() if line.startswith("heard")]
    assert heard == [f"heard {step} {lines[step]['eval/reward']}" for step in (0, 2)]
    assert (len(lines), (project.out / "checkpoints/2").exists(), (project.out / "rollouts/3.jsonl").exists()) == (
        3,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [(['rewards=["length","repetition"]'], "set eval.pass_on"), (["eval.sampling.temperature=0"], "equals pass@1")],
)
def test_a_pass_at_k_that_would_mislead_gets_a_warning(project, caplog, keys, words):
    assert project.run("eval", project.config, *keys)[0] == 0
    assert words not in caplog.text
    assert project.run("eval", project.config, *keys, "eval.n=2")[0] == 0
    assert words in caplog.text


def test_a_format_reward_cannot_pass_a_wrong_answer_unless_the_total_is_asked_for(project):
    def figures(*keys):
        rewards = 'rewards=["exact_match", "project/mine.py:tidy"]'
        return json.loads(project.run("eval", project.config, rewards, "eval.n=2", *keys)[1])

    assert figures()["eval/rewards/exact_match"] == 0 and "eval/pass@2" not in figures()
    assert (figures("eval.pass_on=exact_match")["eval/pass@2"], figures("eval.pass_on=reward")["eval/pass@2"]) == (0, 1)


def test_a_step_whose_hard_rows_failed_is_compared_on_the_others(project):
    project.add_code(
        "def uneven(prompts, trainer_state):\n"
        "    step, [prompt] = trainer_state.global_step, prompts\n"
        "    assert (step, prompt) != (2, 'e')\n"
        "    return [0 if prompt == 'e' else [0.1, 0.9, 0.8, 0.1, 0.1][step]]\n"
    )
    reward = 'rewards={"id": "project/mine.py:uneven", "scope": "completion"}'
    project.train(reward, "run.eval_every=1", "run.max_failure_rate=0.5", "run.keep_checkpoints=1")
    assert [line["eval/reward"] for line in project.read("metrics.jsonl")[1:3]] == pytest.approx([0.6, 0.8])
    assert sorted(path.name for path in (project.out / "checkpoints").iterdir()) == ["1", "4"]
    assert "Exporting step 1" in project.run("export", project.out, "made")[2]


def test_steps_from_before_and_after_a_change_of_the_reward_are_not_compared(project):
    project.add_code(
        "def late(prompts, trainer_state, shift): return [shift - trainer_state.global_step] * len(prompts)"
    )
    keys = "rewards.0.id=project/mine.py:late", "run.eval_every=1", "run.keep_checkpoints=1", "--resume"
    project.train(*keys, "rewards.0.args.shift=0", "run.iterations=3")
    project.train(*keys, "rewards.0.args.shift=100", "run.iterations=6")
    assert sorted(path.name for path in (project.out / "checkpoints").iterdir()) == ["1", "4", "6"]
    assert "step 4, the best by eval/reward since the last change" in project.run("export", project.out, "made")[2]
