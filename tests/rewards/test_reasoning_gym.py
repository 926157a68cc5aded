"""The data source and the reward, against reasoning-gym itself."""

import pytest

from rl4text import Completion, Sample, UsageError
from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from rl4text.rewards import load_reward

SUMS = {"max_terms": 2, "min_digits": 3}
EVALUATING = ["binary_matrix", "countdown", "n_queens", "polynomial_multiplication", "puzzle24", "simple_integration"]
EVALUATING += ["intermediate_integration", "spiral_matrix", "string_insertion"]
TASKS = {"chain_sum": SUMS, "decimal_arithmetic": {"precision": 6}, "ransom_note": {}} | {
    name: {} for name in EVALUATING
}


def source(task, **args):
    return {"source": f"reasoning_gym:{task}", "args": {"size": 3, **args}}


def load(**keys):
    return load_data(DataSettings.parse(keys))


def score(sample, text):
    return load_reward("reasoning_gym")([Completion(sample, text)])[0]


@pytest.fixture(scope="module")
def by_task():
    samples = load(train=[source(task, **args) for task, args in TASKS.items()]).train
    return {task: [sample for sample in samples if sample.source == task] for task in TASKS}


def test_samples_are_the_tasks_own_problems(by_task):
    import reasoning_gym

    theirs = reasoning_gym.create_dataset("chain_sum", size=3, seed=0, **SUMS)
    ours = [(sample.prompt, sample.ground_truth, sample.meta["metadata"]) for sample in by_task["chain_sum"]]
    assert ours == [(entry["question"], entry["answer"], entry["metadata"]) for entry in theirs]


@pytest.mark.slow
def test_a_task_gives_the_same_problems_in_any_process_and_others_for_evaluation(by_task, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    data, prompts = (
        load(train=source("ransom_note"), eval="reasoning_gym:ransom_note"),
        [one.prompt for one in by_task["ransom_note"]],
    )
    assert [sample.prompt for sample in data.train] == prompts
    assert len(held_out := data.eval["ransom_note"]) == 200 and {one.prompt for one in held_out}.isdisjoint(prompts)


@pytest.mark.parametrize("task", TASKS)
def test_a_tasks_own_answers_get_full_marks(by_task, task):
    assert [score(sample, sample.ground_truth).value for sample in by_task[task]] == [1, 1, 1]


@pytest.mark.parametrize(
    "form",
    [" {}\n", "<answer>0</answer> or <answer> {} </answer>.", "So <answer>{}", r"\boxed{{{}}}", "<think>0</think>{}"],
)
def test_the_scorer_gets_the_bare_answer(by_task, form):
    sample = by_task["chain_sum"][0]
    assert score(sample, form.format(sample.ground_truth)).extras == {"accuracy": 1}
    assert score(sample, form.format("x")).value == 0


def test_partial_credit_is_the_scorers_and_is_not_accuracy(by_task):
    sample = by_task["chain_sum"][0]
    result = score(sample, text := f"It is {sample.ground_truth}.")
    assert (result.value, result.extras) == (len(sample.ground_truth) / len(text), {"accuracy": 0})


@pytest.mark.parametrize("task", EVALUATING)
def test_an_answer_is_never_run_as_code(by_task, task, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for answer in code, f"sin({'+'.join(map(repr, code))})":
        assert score(by_task[task][0], answer).value == 0
    assert not (tmp_path / "ran").exists()


def test_other_samples_get_no_score_and_data_of_only_those_is_refused():
    assert score(Sample("a", "1"), "1").value is None
    with pytest.raises(UsageError, match="needs samples of a source such as reasoning_gym:chain_sum"):
        load_reward("reasoning_gym").prepare([Sample("a", "1")])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("reasoning_gym:chain_sums", "no task 'chain_sums'. Did you mean chain_sum"),
        pytest.param(
            source("chain_sum", max_term=2), "no argument max_term. Did you mean max_terms", marks=pytest.mark.slow
        ),
        pytest.param(source("chain_sum", max_terms=1), "with these args: max_terms must be >=", marks=pytest.mark.slow),
        ({"source": "reasoning_gym:gcd", "split": "test"}, "split does not apply to reasoning-gym"),
        ({"source": "a.csv", "args": {}}, "args is only for a source such as"),
    ],
)
def test_a_source_that_cannot_work_is_refused(train, message):
    with pytest.raises(UsageError, match=message):
        load(train=train)
