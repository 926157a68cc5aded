import re
import typing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl4text import UsageError
from rl4text.algorithms.registry import BUILT_IN
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.schema import Config
from rl4text.experiment.config.source import ConfigSource, key_and_value
from rl4text.support.settings import Section

ROOT = Path(__file__).parents[2]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("rl4text.models.model.load_model", lambda *_: pytest.fail("weights were loaded"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learning_rate",
            "learnig_rate",
            r"config.yaml:10: unknown key algorithm.learnig_rate. Did you mean learning_rate\?",
        ),
        ("2e-3", "fast", "config.yaml:10: algorithm.learning_rate should be a valid number.*'fast'"),
        ("n_envs: 8", "n_envs: true", "config.yaml:8: env.n_envs should be a number"),
        ("learning_rate: 2e-3", "batch_size: 8", "config.yaml:10: algorithm.batch_size .*minibatch_size"),
        ("learning_rate: 2e-3", "id: grop", "config.yaml:10: unknown algorithm.id grop. Did you mean grpo"),
        (
            "learning_rate: 2e-3",
            "{id: grpo, group_size: 3}",
            "config.yaml:10: algorithm.group_size .* must divide n_envs",
        ),
        ("learning_rate: 2e-3", "{id: sft, kl_coef: 1}", "algorithm.kl_coef does not apply to sft"),
        ("rewards:", "reward:", "config.yaml:6: unknown key reward. Did you mean rewards"),
        ("train.jsonl", "nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("train.jsonl", "empty.jsonl", "empty.jsonl: the file has no rows"),
        ("ground_truth: answer", "prompt: question", "question"),
        ("mine.py:goodness", "mine.py:godness", "config.yaml:7: .*godness"),
        ("mine.py:goodness", "blue", "config.yaml:7: .*Did you mean bleu"),
        ("mine.py:goodness", "{env:X}", "config.yaml:7"),
        ("  ground_truth: answer\nrewards:\n  - id: mine.py:goodness", "rewards: [math]", "math needs a ground truth"),
        (
            "  ground_truth: answer\n",
            "  system: ${env:RL4TEXT_UNSET}\n",
            "config.yaml:5: .*RL4TEXT_UNSET, which is not set",
        ),
        ("{name: ", "{name: ./nowhere", "config.yaml:1: Cannot load the model .*nowhere"),
        ("max_prompt_length: 8", "max_prompt_length: 60", "config.yaml:8: .*context of 64 tokens"),
        ("tensorboard: false", "callbacks: [nope.py:Callback]", "config.yaml:11: .*nope.py"),
        ("precision: float32", "device: banana", "config.yaml:1: model.device 'banana'"),
        ("n_workers: 0", "args: {colour: red}", "config.yaml:8: unknown key env.args.colour"),
        ("  eval:", "\teval:", "config.yaml:4: this is not valid YAML"),
        ("algorithm:", "run: {}\nalgorithm:", "config.yaml:12: .*duplicate key"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_before_any_weights_load(project, no_weights, old, new, message):
    (project.folder / "empty.jsonl").touch()
    assert old in project.config.read_text()
    project.config.write_text(project.config.read_text().replace(old, new))
    status, output, errors = project.run("train", project.config)
    assert (status, output) == (2, "")
    assert re.search(message, errors), errors
    assert "Traceback" not in errors
    assert not project.out.exists()


def test_sft_needs_references(project, no_weights):
    status, _, errors = project.run("train", project.config, "algorithm.id=sft", "data.ground_truth=null")
    assert status == 2 and "error: sft needs references, and no sample has one. Set data.ground_truth" in errors


def test_paths_in_the_file_are_relative_to_it_and_overrides_to_the_working_directory(project):
    config = ConfigSource(project.config, ["data.eval=other.csv", "rewards.1=more.py:f", "rewards.1.weight=2"]).config
    assert (config.data.train, config.data.eval) == (str(project.folder / "train.jsonl"), str(Path.cwd() / "other.csv"))
    assert [(entry.id, entry.weight) for entry in config.rewards] == [
        (f"{project.folder}/mine.py:goodness", 1),
        (f"{Path.cwd()}/more.py:f", 2),
    ]
    assert config.algorithm.learning_rate == 0.002


def test_overrides_reach_into_shorthands_and_replace_their_rivals():
    tree = {"model": "gpt2", "algorithm": "grpo", "data": {"train": ["a"]}, "rewards": "length", "run": {"epochs": 1}}
    config = ConfigSource(tree, ["model.lora.r=4", "algorithm.group_size=2", "run.iterations=3"]).config
    assert (config.model.name, config.model.lora, config.algorithm.id) == ("gpt2", {"r": 4}, "grpo")
    assert (config.run.iterations, config.run.epochs, tree["run"]) == (3, None, {"epochs": 1})


@pytest.mark.parametrize(
    ("text", "value"), [("5e-5", 5e-5), ("[1]", [1]), ("null", None), ("A:", "A:"), ("a=b", "a=b"), ("007", "007")]
)
def test_a_value_is_json_if_it_parses_as_json(text, value):
    assert key_and_value(f"key={text}") == ("key", value)


def test_secrets_are_saved_unexpanded(project, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    project.add_code("def keyed(completion, key): return key == 'hunter2'")
    reward = f'rewards.0={{"id": "{project.folder}/mine.py:keyed", "args": {{"key": "${{env:SECRET}}"}}}}'
    project.train(reward, "rewards.0.name=ok", "model.args.token=${env:SECRET}", "run.iterations=1")
    assert project.read("metrics.jsonl")[1]["rewards/ok"] == 1
    project.train("model.args.token=hunter2", "run.iterations=1", f"run.output={project.out}/literal")
    assert "hunter2" not in project.run("train", project.config, "run.seed=${env:SECRET}")[2]
    assert not [path for path in project.out.rglob("*.*") if b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 5000, "at most 50 levels"),
        ("a: &a [*a]", "at most 50 levels"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)), "200,000 values"),
        ("#" * 2**21, "at most 1 MiB"),
        ("- a list", "should be sections"),
        ("", "should be sections"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(7),
)
def test_a_file_past_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        ConfigSource(tmp_path / "config.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(project, encoding):
    expected = ConfigSource(project.config).config
    project.config.write_text(project.config.read_text(), encoding=encoding, newline="\r\n")
    assert ConfigSource(project.config).config == expected


def dotted_keys(section, prefix=""):
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in [field.annotation, *typing.get_args(field.annotation)]:
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from dotted_keys(inner, f"{prefix}{name}.{'0.' * (inner is not field.annotation)}")


@given(
    st.sampled_from(list(dotted_keys(Config))),
    st.sampled_from(["null", "-1", "0", "1.5", "true", "NaN", "x", "", "[]", "[1]", "[[]]", "{}", '{"a": 1}', "1e999"]),
)
def test_any_value_at_any_key_gives_a_config_that_resolves_or_a_message(key, value):
    try:
        source = ConfigSource({"model": "m", "data": {"train": "t.csv"}, "rewards": ["length"]}, [f"{key}={value}"])
        assert source.config
    except UsageError as error:
        assert "{key}" not in str(error)
    else:
        assert Config.parse(source.config.resolved()).resolved() == source.config.resolved()


def test_every_key_is_documented():
    pages = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in ("configuration", "data", "algorithms"))
    keys = [*dotted_keys(Config), *(key for cls in BUILT_IN.values() for key in cls.key_names())]
    assert [key for key in keys if f"`{key.split('.')[-1]}`" not in pages] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
@pytest.mark.filterwarnings("ignore")
def test_a_resolved_config_reads_as_its_source(path, tmp_path):
    source = ConfigSource(path)
    (tmp_path / "config.yaml").write_text(yaml_file.dump(source.resolved()))
    assert ConfigSource(tmp_path / "config.yaml").config.resolved() == source.config.resolved()


def test_only_paths_are_taken_for_paths_also_with_variables_in_them(project, monkeypatch):
    monkeypatch.setenv("JOB", "7")
    monkeypatch.setenv("ROOT", "/data")
    project.config.write_text(
        "model: org/name\n"
        "data: {train: 'part-${env:JOB}.csv', eval: '${env:ROOT}/dev.csv'}\n"
        "rewards: [{id: 'a.py:f', args: {pattern: '../..x', words: mine.py}, when: {day: 2024-01-31}}]\n"
        "run: {output: '~/runs/${env:JOB}'}\n"
    )
    source = ConfigSource(project.config)
    config = source.config
    assert (config.model.name, config.run.output) == ("org/name", f"{Path.home()}/runs/7")
    assert (config.data.train, config.data.eval) == (f"{project.folder}/part-7.csv", "/data/dev.csv")
    assert config.rewards[0].args == {"pattern": "../..x", "words": f"{project.folder}/mine.py"}
    assert config.rewards[0].when == {"day": "2024-01-31"}
    assert source.resolved()["data"]["train"] == f"{project.folder}/part-${{env:JOB}}.csv"


def test_a_choice_is_read_in_any_letter_case(project):
    keys = "sampling.engine=vLLM", "model.quantize=NF4", "run.trackers=MLflow", "algorithm.lr_schedule=Cosine"
    others = ["sampling.url=http://localhost:1", "model.lora=true", "data.system=Drop"]
    typed, clean = (ConfigSource(project.config, [*each, *others]).config for each in (keys, map(str.lower, keys)))
    assert (typed.resolved(), typed.data.system) == (clean.resolved(), "Drop")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run.epochs=1e308"], "run.epochs should be less than or equal to 1000000"),
        ([f"run.iterations={10**400}"], "run.iterations should be less than"),
        (["eval.n=1000000000"], "eval.n should be less than or equal to 10000"),
        (["algorithm.n_epochs=1000000000"], "algorithm.n_epochs should be less than"),
        (["data=null", f"env.id={ROOT}/envs/sums.py:Sums", "eval.limit=1000000000"], "at most 1,000,000 completions"),
        (["env.args.a=" + "[" * 900 + "]" * 900], "env.args is nested too deeply"),
        (["env.args.a=" + "[" * 9000 + "]" * 9000], "env.args is nested too deeply"),
        (["env.args" + ".a" * 900 + "=1"], "env.args is nested too deeply"),
        (["run.keep_checkpoints=0"], "should be all, or a whole number of at least 1"),
        (["algorithm.id=grpo", "algorithm.beta=0.1"], "For TRL's beta, set algorithm.kl_coef"),
        (["algorithm.max_completion_length=9"], "set env.max_episode_length"),
        (["algorithm.id=sft", "algorithm.beta=0.1"], "only to dpo"),
    ],
    ids=range(12),
)
def test_an_override_past_a_limit_or_by_another_name_is_refused_at_once(project, no_weights, arguments, words):
    status, _, errors = project.run("train", project.config, *arguments)
    assert (status, words in errors) == (2, True), errors
