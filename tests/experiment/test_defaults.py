"""A config that names only a model, data and rewards does what its writer meant."""

import json
import pickle
import random
from pathlib import Path

import pytest
import transformers

import rl4text
from rl4text import Sample, TextGenEnv, UsageError
from rl4text.algorithms import GRPOAlgorithm
from rl4text.algorithms.registry import load_algorithm
from rl4text.cli import main
from rl4text.data.chats.by_default import ShownAsChat
from rl4text.data.encoding.classifier_input import RewardModelInput
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.envs.turns import Task
from rl4text.experiment.checks import limits
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.schema import Config
from tests import tiny

AS_CHAT = "user : {} <end> assistant :"
"""The tiny template adds 5 tokens, and the tiny GPT-2 has a context of 64."""


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model with a context of 8,192 tokens."""
    folder = tmp_path_factory.mktemp("roomy")
    tiny.model("llama", max_position_embeddings=8192).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def words(count, word="a"):
    return " ".join([word] * count)


def plan_of(model, rows, algorithm="ppo", data=None, **sections):
    rewards = [tiny.goodness] * (algorithm not in ("sft", "dpo", "reward_model"))
    keys = {"model": model, "data": {"train": rows, **(data or {})}, "algorithm": algorithm, "rewards": rewards}
    return Plan(Config.parse(keys | sections))


def train(output, model, **sections):
    sections["env"] = {"n_envs": 8, "n_workers": 0, **sections.get("env", {})}
    run = {"iterations": 1, "output": output, "tensorboard": False, **sections.pop("run", {})}
    return rl4text.train(model=model, run=run, **{"rewards": [tiny.goodness]} | sections)


def stored_rows(plan):
    return plan.config.algorithm.stored_rows(Task(0, plan.train[0]), plan.stored)


def test_text_prompts_go_through_the_chat_template_and_the_run_says_so(tiny_folder, capsys):
    plan = plan_of(tiny_folder, ["b c"])
    assert plan.encoder(plan.train[0]).ids == tiny.ids(AS_CHAT.format("b c"))
    assert "set data.chat to false" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("prompt", "data", "template"),
    [("b c", {"chat": False}, tiny.TEMPLATE), ("b c", {}, None), (AS_CHAT.format("b c"), {}, tiny.TEMPLATE)],
    ids=["turned off", "no template", "already rendered"],
)
def test_other_text_prompts_stay_text(tiny_folder, prompt, data, template, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    tokenizer.chat_template = template
    plan = plan_of({"name": tiny_folder, "tokenizer": tokenizer}, [prompt], data=data)
    assert plan.encoder(plan.train[0]).ids == tiny.ids(prompt)
    assert "chat template" not in capsys.readouterr().err


def test_rewards_get_the_text(tiny_folder, tmp_path):
    def ours(completion, prompt):
        return prompt.split() == ["a", "b"]

    def trls(prompts, completions):
        return [float(isinstance(text, str)) for text in completions]

    train(tmp_path, tiny_folder, data={"train": ["a b"]}, rewards=[ours, trls])
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["reward/mean"] == 2


@pytest.mark.parametrize(("chat", "start"), [(None, "user : a b <end>"), (False, "a b good")])
def test_a_reward_model_reads_a_text_prompt_as_it_did_in_training(tiny_folder, tmp_path, chat, start):
    data = {"train": [{"prompt": "a b", "chosen": " good", "rejected": " bad"}], "chat": chat}
    train(tmp_path / "run", tiny_folder, data=data, algorithm="reward_model", rewards=[])
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "made")]) == 0
    for folder, prompt in ("run/model", "a b"), ("made", ShownAsChat("a b")):
        reader = RewardModelInput(transformers.AutoTokenizer.from_pretrained(tmp_path / folder), 64)
        assert reader.encode(Sample(prompt), " good")["input_ids"][: len(start.split())] == tiny.ids(start)


def test_a_pair_of_texts_is_a_chat_only_if_it_has_a_prompt(tiny_folder):
    whole = plan_of(tiny_folder, [{"chosen": "a b good", "rejected": "a b bad"}], "dpo")
    assert [row.prompt_ids + row.ids for row in stored_rows(whole)] == [
        tiny.ids(f"a b {word} <eos>") for word in ("good", "bad")
    ]
    apart = plan_of(tiny_folder, [{"prompt": "a b", "chosen": "good", "rejected": "bad"}], "dpo")
    assert stored_rows(apart)[0].prompt_ids == tiny.ids(AS_CHAT.format("a b"))


def test_a_second_stage_is_prompted_as_the_first_was_also_on_resume(tiny_folder, tmp_path):
    train(tmp_path / "first", tiny_folder, data={"train": ["a"], "chat": False})
    for iterations in 1, 2:
        keys = {"data": {"train": ["b"]}, "run": {"iterations": iterations}, "resume": True}
        tasks = train(tmp_path / "second", tmp_path / "first", **keys).loop.tasks
        assert tasks.next().prompt_ids == tiny.ids("b")


class Asks(TextGenEnv):
    def __init__(self, *, length=1, **kwargs):
        super().__init__(**kwargs)
        self.length = length

    def make_sample(self, rng):
        return Sample(words(self.length))


@pytest.mark.parametrize(("data", "form"), [({}, AS_CHAT), ({"chat": False}, "{}")])
def test_an_environments_own_text_prompt_is_a_chat_and_is_whole(roomy, data, form):
    plan = plan_of(roomy, None, data=data, env={"id": Asks, "args": {"length": 3000}})
    assert Task(0).reset(plan._env_fn()()) == tiny.ids(form.format(words(3000)))


class Hints(TextGenEnv):
    def begin_episode(self):
        self.sample = Sample(self.sample.prompt + " good")


def test_an_environment_gets_the_text_of_its_data_and_may_change_it(roomy):
    plan = plan_of(roomy, ["a"], env={"id": Hints})
    task = Task(0, plan.train[0], plan.encoder(plan.train[0]).ids)
    assert task.reset(plan._env_fn()()) == tiny.ids(AS_CHAT.format("a good"))


def test_an_environment_with_tools_keeps_the_fixed_text_of_a_template_that_it_cuts(roomy):
    def one():
        return 1

    env = {"tools": [one], "max_prompt_length": 100}
    plan = plan_of(roomy, [words(200)], data={"prompt": "good {prompt}"}, env=env)
    ids = Task(0, pickle.loads(pickle.dumps(plan.train[0]))).reset(plan._env_fn()())
    assert len(ids) == 100 and tiny.GOOD in ids


def test_an_environments_own_prompt_is_cut_only_if_the_user_sets_a_limit(roomy):
    env = {"id": Asks, "args": {"length": 5000}}
    with pytest.raises(UsageError, match=r"over the 4096 tokens .* Set env\.max_prompt_length"):
        Task(0).reset(plan_of(roomy, None, env=env)._env_fn()())
    assert len(Task(0).reset(plan_of(roomy, None, env=env | {"max_prompt_length": 4096})._env_fn()())) == 4096


class WithoutKwargs(TextGenEnv):
    """It takes exactly the arguments that release 0.1 gave."""

    def __init__(
        self,
        tokenizer,
        reward_function,
        max_prompt_length,
        max_episode_length,
        prompt_truncation_side,
        chat_template_kwargs,
    ):
        limits = {"max_prompt_length": max_prompt_length, "max_episode_length": max_episode_length}
        super().__init__(tokenizer=tokenizer, reward_function=reward_function, **limits)

    def make_sample(self, rng):
        return Sample([{"role": "user", "content": "a"}])


@pytest.mark.parametrize("stops", [True, False])
def test_a_subclass_without_kwargs_gets_stop_at_turn_end_too(roomy, stops):
    env = plan_of(roomy, None, env={"id": WithoutKwargs, "stop_at_turn_end": stops})._env_fn()()
    assert (tiny.END in env.vocabulary.eos_ids) == stops


def test_no_prompt_is_cut_and_few_are_tokenised(roomy, monkeypatch):
    """The prompt with the most tokens is far from having the most bytes."""
    prompts = [f"{words(100, 'assistant')} {n}" for n in range(3000)]
    prompts[1234] = words(400)
    counted, length = [], PromptEncoder.length
    monkeypatch.setattr(PromptEncoder, "length", lambda *args: counted.append(1) or length(*args))
    plan = plan_of(roomy, prompts)
    assert plan.encoder(plan.train[1234]).ids == tiny.ids(AS_CHAT.format(words(400)))
    assert len(counted) <= 1000 and plan.config.env.max_episode_length == 512


@pytest.mark.parametrize("seed", range(5))
def test_the_limits_hold_every_stored_row_whole(roomy, monkeypatch, seed):
    monkeypatch.setattr(limits, "MAX_CHECKED", 3)
    rng = random.Random(seed)

    def text():
        return words(rng.randint(1, 700), rng.choice(["a", "good"]))

    rows = [{"prompt": text(), "ground_truth": [text(), text()]} for _ in range(12)]
    plan = plan_of(roomy, rows, "sft")
    for sample, given in zip(plan.train, rows, strict=True):
        for number, answer in enumerate(given["ground_truth"]):
            [row] = plan.config.algorithm.stored_rows(Task(number, sample), plan.stored)
            assert row.prompt_ids + row.ids[:-1] == tiny.ids(f"{AS_CHAT.format(given['prompt'])} {answer}")
            assert row.finished


def test_sampling_gets_what_the_context_leaves(tiny_folder, tmp_path, capsys):
    train(tmp_path, tiny_folder, data={"train": ["a", words(40)]}, sampling={"min_new_tokens": 64})
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["length/mean"] == 64 - 45
    assert "leaves 19 tokens for a completion. The longest prompt is that of sample 2" in capsys.readouterr().err
    assert yaml_file.read(tmp_path / "config.yaml")[0]["env"]["max_episode_length"] == 19


@pytest.mark.parametrize(
    ("algorithm", "row", "env", "problem"),
    [
        ("ppo", {"prompt": words(59)}, {}, "does not fit"),
        ("ppo", {"prompt": words(40)}, {"max_episode_length": 20}, r"\(45 tokens\) and env.max_episode_length \(20\)"),
        ("sft", {"prompt": "a", "ground_truth": words(60)}, {}, r"\(6 tokens\) and its answer \(61\)"),
    ],
)
def test_what_the_context_cannot_hold_is_refused_by_name_or_dropped(tiny_folder, algorithm, row, env, problem):
    rows = [{"prompt": "b", "ground_truth": "good"}, {"id": "long", **row}]
    with pytest.raises(UsageError, match=f"sample long {problem}.* context of 64 tokens"):
        plan_of(tiny_folder, rows, algorithm, env=env)
    assert [sample.id for sample in plan_of(tiny_folder, rows, algorithm, {"overlong": "drop"}, env=env).train] == [1]


def chat(prompt, answer):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        ("sft", lambda prompt, answer: {"prompt": prompt, "ground_truth": answer}),
        ("sft", chat),
        ("dpo", lambda prompt, answer: {"prompt": prompt, "chosen": answer, "rejected": "bad"}),
        ("reward_model", lambda prompt, answer: {"prompt": prompt, "chosen": answer, "rejected": "bad"}),
    ],
)
def test_stored_text_is_learnt_whole_for_one_epoch(tiny_folder, tmp_path, caplog, algorithm, make):
    """The longest prompt and the longest answer together would not fit the context."""
    rows = [make("a", words(50, "good")), make(words(50), "good"), *(make(f"b {n}", "good") for n in range(48))]
    plan = plan_of(tiny_folder, rows, algorithm)
    for sample in plan.train[:2]:
        row = plan.config.algorithm.stored_rows(Task(0, sample), plan.stored)[0]
        assert sum(id in tiny.ids("a good") for id in row.prompt_ids + row.ids) == 51 and row.finished
    keys = {"data": {"train": rows}, "algorithm": algorithm, "rewards": [], "env": {"n_envs": 10}}
    assert train(tmp_path, tiny_folder, run={"iterations": None}, **keys).loop.tasks.drawn == 50
    assert not caplog.text


@pytest.mark.parametrize(
    ("env", "lengths"), [({"max_prompt_length": 8}, (8, 21)), ({"max_episode_length": 4}, (25, 4))]
)
def test_one_limit_cuts_only_its_own_part_of_a_transcript(tiny_folder, caplog, env, lengths):
    [row] = stored_rows(plan_of(tiny_folder, [chat(words(20), words(20, "good"))], "sft", env=env))
    assert (len(row.prompt_ids), len(row.ids)) == lengths
    assert f"over env.{next(iter(env))}" in caplog.text


def test_eval_of_a_run_cuts_no_prompt_of_other_data_and_reports_the_share_cut(roomy, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("a\n")
    (tmp_path / "long.txt").write_text(words(300) + "\n")
    keys = {"data": {"train": tmp_path / "short.txt"}, "rewards": "length", "env": {"max_episode_length": 3}}
    train(tmp_path / "run", roomy, **keys)
    assert main(["eval", str(tmp_path / "run"), f"data.eval={tmp_path}/long.txt", "sampling.min_new_tokens=3"]) == 0
    output, errors = capsys.readouterr()
    assert json.loads(output)["eval/length/unfinished"] == 1 and "are cut" not in errors


class OwnRate(GRPOAlgorithm):
    learning_rate: float = 3e-6


@pytest.mark.parametrize(
    ("id", "width", "has_adapter", "rate"),
    [
        ("grpo", 4096, False, 1e-6),
        ("grpo", 8192, False, 1e-6),
        ("grpo", 4096, True, 4e-5),
        ("grpo", 1024, False, 4e-6),
        ("sft", 1024, False, 1e-5),
        ("sft", 1024, True, 1e-4),
        (OwnRate, 1024, True, 3e-6),
    ],
)
def test_the_default_rate_follows_the_model(id, width, has_adapter, rate):
    config = transformers.LlamaConfig(hidden_size=width)
    assert load_algorithm(id).default_learning_rate(config, has_adapter=has_adapter) == rate


def test_lora_gets_ten_times_the_rate_which_a_resumed_run_keeps(tiny_folder, tmp_path, monkeypatch):
    keys = {"data": {"train": [{"prompt": "a", "ground_truth": "good"}]}, "algorithm": "sft", "resume": True}
    model = {"name": tiny_folder, "lora": True}
    train(tmp_path / "whole", tiny_folder, **keys)
    train(tmp_path / "lora", model, **keys)
    train(tmp_path / "given", model, **keys | {"algorithm": {"id": "sft", "learning_rate": 1e-5}})
    monkeypatch.setattr("rl4text.algorithms.base.Algorithm.default_learning_rate", lambda *_, **__: 0.5)
    train(tmp_path / "whole", tiny_folder, run={"iterations": 2}, **keys)
    train(tmp_path / "lora", model, run={"iterations": 2}, **keys)

    def rates(name):
        return [
            json.loads(line)["learning_rate"] for line in Path(tmp_path, name, "metrics.jsonl").read_text().splitlines()
        ]

    assert (rates("whole"), rates("lora"), rates("given")) == ([1e-5] * 2, [1e-4] * 2, [1e-5])
