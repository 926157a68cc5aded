"""Runs whose sources have their own columns, environments, rewards and metrics."""

import shutil
from statistics import fmean

import pytest
import yaml

from rl4text import UsageError
from rl4text.data.settings import DataSettings, sources_in
from rl4text.experiment.config import changes
from rl4text.experiment.config.schema import Config
from rl4text.experiment.config.shareable import shareable
from tests import tiny
from tests.agents.endpoint import plain

CODE = """
from rl4text import Reply, TextGenEnv

def badness(completion, ground_truth):
    assert ground_truth == "bad"
    return 10 + completion.split().count("bad")

def words(completion, key=None):
    return len(completion.split())

class Asks(TextGenEnv):
    def reply(self, messages):
        return Reply("h")
"""
SOURCES = {
    "plain": "train.jsonl",
    "talk": {
        "source": "talk.csv",
        "prompt": "a {word}",
        "ground_truth": "wanted",
        "env": {"id": "mine.py:Asks", "max_turns": 2, "max_turn_length": 2},
        "rewards": ["mine.py:badness"],
        "metrics": [{"id": "mine.py:words", "args": {"key": "hunter2"}}],
    },
    "own": {"source": "own.jsonl", "prompt": "task", "system": None, "env": {"agent": "plain.py:summarising"}},
}


@pytest.fixture
def tasks(project):
    def configure(sources=SOURCES, **data):
        config = yaml.safe_load(project.config.read_text())
        config["data"] = {"train": sources, "ground_truth": "answer", **data}
        config["env"] = {"n_envs": 24, "n_workers": 0, "max_prompt_length": 30, "max_episode_length": 16}
        config["algorithm"] = {"id": "grpo", "group_size": 2}
        config["run"]["iterations"] = 1
        project.config.write_text(yaml.safe_dump(config))
        return project

    project.add_code(CODE)
    shutil.copy(plain.__file__, project.folder)
    (project.folder / "talk.csv").write_text("word,wanted\nb,bad\nc,bad\nd,bad\n")
    (project.folder / "talk-test.csv").write_text("word,wanted\ng,bad\n")
    project.write_rows([{"task": f"f {word}", "answer": "good"} for word in "abc"], "own.jsonl")
    return configure


def test_each_source_is_read_played_scored_and_reported_in_its_own_way(tasks):
    project = tasks(eval={"talk": "talk-test.csv", "other": "held-out.csv"})
    project.train("run.tensorboard=true")
    rows, last = project.read("rollouts/1.jsonl"), project.read("metrics.jsonl")[-1]
    by_source = {name: [row for row in rows if row["id"].startswith(f"{name}:")] for name in SOURCES}
    assert {row["input"] for row in by_source["talk"]} == {"a b", "a c", "a d"}
    assert all(row["score"] == 10 + row["output"].split().count("bad") for row in by_source["talk"])
    assert all(row["score"] == row["output"].split().count("good") / 5 for row in by_source["plain"] + by_source["own"])
    for (name, own), turns in zip(by_source.items(), [1, 2, 3], strict=True):
        assert (last[f"sources/{name}/episodes"], last[f"sources/{name}/turns/mean"]) == (len(own), turns)
        assert last[f"sources/{name}/reward/mean"] == pytest.approx(fmean(row["score"] for row in own))
    assert last["eval/talk/reward"] >= 10 > last["eval/other/reward"]
    assert [key for key in last if key.endswith("/words")] == ["eval/talk/words"]

    assert project.run("report", project.out)[0] == 0 and "hunter2" not in (project.out / "report.html").read_text()
    shared = str(shareable(yaml.safe_load((project.out / "config.yaml").read_text())))
    assert "./mine.py:badness" in shared and "a {word}" in shared and str(project.folder) not in shared


def test_held_out_samples_keep_their_source_and_a_resumed_run_its_rewards(tasks):
    sources = {"plain": "train.jsonl", "talk": SOURCES["talk"]}
    (project := tasks(sources, eval_size=7)).train()
    project.train("--resume", "run.iterations=2", "data.train.talk.env.max_turns=1")
    first, second = project.read("metrics.jsonl")[1:]
    assert first["eval/talk/reward"] >= 10 > first["eval/plain/reward"] and "eval/talk/words" in second
    assert first["eval/talk/length/mean"] > 2 >= second["eval/talk/length/mean"]
    for change in "data.train.talk.rewards=length", "data.train.talk.env.id=null":
        status, _, errors = project.run("train", project.config, "--resume", "run.iterations=3", change)
        assert status == 2 and "on resume" in errors


def test_a_dry_run_tries_each_source(tasks):
    project = tasks(eval={"talk": "talk-test.csv"})
    status, output, errors = project.run("train", project.config, "--dry-run")
    assert status == 0, errors
    others, own, talk = sorted(output.split("\nThe source "))
    assert "goodness" in others and "Calls: 3" in own and '"badness": 1' in talk and '{"words": ' in talk


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train.talk.env.n_envs=3", "unknown key data.train.talk.env.n_envs"),
        ("data.train.talk.env.max_turns=0", "data.train.talk.env.max_turns should be"),
        ("data.train.talk.rewards.0.wieght=1", "Did you mean weight"),
        ("data.train.talk.last_turn=no", "data.train.talk.last_turn should be"),
        ("data.train.talk.env.args.x=1", "data.train.talk.env.args.x"),
        ("rewards=null", "data.train.plain.rewards is required"),
        ('data.eval={"talk": {"source": "a.csv", "rewards": "length"}}', "give this source another name"),
        ('algorithm={"id": "sft"}', "env does not apply to sft"),
    ],
)
def test_a_mistake_in_a_source_is_named_at_its_key(tasks, override, message):
    status, _, errors = (project := tasks()).run("train", project.config, "--dry-run", override)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    ("items", "are_sources"),
    [
        ([{"source": "a.csv", "prompt": "question", "system": "Be brief, please."}], True),
        ([{"source": "a.csv", "rewards": ["math"]}, {"source": "a.csv", "env": {"max_turns": 2}}], True),
        ([{"source": "a.csv", "map": "rows.py:opening"}], True),
        ([{"source": "a.csv", "prompt": "What is it?", "ground_truth": "4"}], False),
        ([{"source": "example.org", "prompt": "Hi", "env": "maths"}], False),
    ],
)
def test_a_list_of_rows_is_not_taken_for_sources(items, are_sources):
    assert bool(sources_in(DataSettings(train=items).train)) == are_sources


def test_only_its_own_source_is_told_of_a_tool(tasks, tmp_path):
    tiny.byte_tokenizer().save_pretrained(model := tmp_path / "bytes")
    tiny.model(n_positions=1024, vocab_size=272).save_pretrained(model)
    project = tasks({"plain": "train.jsonl", "tool": {"source": "held-out.csv", "env": {"tools": "mine.py:words"}}})
    limits = "env.max_prompt_length=null", "env.max_episode_length=200"
    status, output, errors = project.run("train", project.config, "--dry-run", f"model={model}", *limits)
    assert status == 0, errors
    assert ['"name": "words"' in part for part in output.split("The source tool:")] == [False, True]


def test_a_sources_rewards_cannot_leave_with_it_on_resume():
    def tree(train):
        return Config.parse({"model": "any", "data": {"train": train}, "rewards": "length"}).resolved()

    before, now = tree([{"source": "a.csv", "rewards": ["math"]}]), tree("a.csv")
    with pytest.raises(UsageError, match=r"data\.train\.rewards was .* on resume"):
        changes.allowed(before, now, Config.parse(now), "out")


def test_a_when_of_the_configs_may_match_only_a_source_with_its_own_environment(tasks):
    project = tasks({"plain": "train.jsonl", "talk": {**SOURCES["talk"], "rewards": None, "metrics": None}})
    rewards = 'rewards=[{"id": "project/mine.py:badness", "when": {"wanted": "bad"}}, "length"]'
    status, _, errors = project.run("train", project.config, "--dry-run", rewards)
    assert status == 0, errors
