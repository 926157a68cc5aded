"""What SFT learns from chats, and what a dry run finds."""

import importlib.util
import json

import pytest
from transformers.utils import get_json_schema

import rl4text
from rl4text import Sample
from rl4text.data.encoding.images import Pictured
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.training.stored import stored_rollouts
from tests import templates, tiny, tiny_vision
from tests.envs.talk import CHAT, add, make

BLUE = [{"role": "assistant", "content": "Blue."}]


class WithTools(rl4text.TextGenEnv):
    def __init__(self, **kwargs):
        super().__init__(**kwargs | {"tools": [add]})


def sft(tmp_path, tokenizer, truth, **env):
    """The policy, and the ids of the row that it learns from, of which the trained ones apart."""
    trainer = rl4text.train(
        model={"name": tiny.model("llama", vocab_size=len(tokenizer), eos_token_id=None), "tokenizer": tokenizer},
        data={"train": [Sample(CHAT, truth)]},
        env={"n_envs": 1, "n_workers": 0, "max_prompt_length": 900, "max_episode_length": 200, **env},
        algorithm={"id": "sft"},
        run={"iterations": 1, "output": tmp_path, "tensorboard": False},
    )
    policy = trainer.learner.policy
    row = stored_rollouts(trainer.algorithm, [trainer.loop.tasks.next()], trainer.loop.tasks.stored)
    return policy, [*row.prompt_ids[0], *row.token_ids_BT[0].tolist()], row.token_ids_BT[row.trained_BT].tolist()


@pytest.mark.parametrize("truth", [BLUE, "Blue."])
def test_sft_learns_the_answer_and_the_templates_end_of_turn_and_stops_there(tmp_path, truth):
    tokenizer = templates.tokenizer("gemma3", "sentencepiece")
    policy, ids, trained = sft(tmp_path, tokenizer, truth)
    assert tokenizer.decode(trained) == "Blue.<end_of_turn>"
    assert ids == tokenizer.apply_chat_template(CHAT + BLUE, return_dict=False)[:-1]
    assert trained[-1] in policy.vocabulary.eos_ids
    assert trained[-1] in json.loads((tmp_path / "model/generation_config.json").read_text())["eos_token_id"]


def test_sft_sees_a_subclasss_own_tools_and_learns_no_result(tmp_path):
    tokenizer, function = templates.tokenizer("qwen2_5"), {"name": "add", "arguments": {"a": 1, "b": 2}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    truth = [call, {"role": "tool", "content": "3"}, *BLUE]
    _, ids, trained = sft(tmp_path, tokenizer, truth, id=WithTools)
    assert ids == tokenizer.apply_chat_template(CHAT + truth, tools=[get_json_schema(add)], return_dict=False)[:-1]
    assert tokenizer.decode(trained) == f"<tool_call>\n{json.dumps(function)}\n</tool_call><|im_end|>Blue.<|im_end|>"


def test_a_prompt_that_was_cut_still_ends_as_the_whole_conversation_has_it():
    tokenizer, sample = templates.tokenizer("nemotron_3_nano"), Sample([{"role": "user", "content": "why " * 99}])
    encoder = PromptEncoder(tokenizer, 60)
    cut = encoder(sample).ids
    shown = encoder.demonstration(sample, cut, BLUE)
    assert shown.prompt_ids == cut[:-1] and tokenizer.decode(cut[-2:]) == "<think>\n"
    assert tokenizer.decode(shown.ids) == "</think>Blue.<|im_end|>"


def test_a_demonstration_keeps_its_prompts_images():
    _, processor = tiny_vision.qwen()
    encoder = PromptEncoder(processor.tokenizer, None, load_processor=lambda: processor)
    sample = Sample("a", images=[tiny_vision.picture("red")])
    prompt = encoder(sample).ids
    shown = encoder.demonstration(sample, prompt, [{"role": "assistant", "content": "good"}])
    assert isinstance(shown.prompt_ids, Pictured) and (shown.prompt_ids, shown.ids) == (prompt, tiny.ids("good <end>"))
    assert [one.digest for one in shown.prompt_ids.arrays] == [one.digest for one in prompt.arrays]


class Asks(rl4text.TextGenEnv):
    def reply(self, messages):
        return rl4text.Reply("b")


def test_a_text_with_images_goes_on_as_the_chat_that_it_is_shown_as():
    def after_a_turn(prompt):
        env = make(Asks, tokenizer=tiny_vision.qwen()[1], stop="good")
        env.reset(options={"sample": Sample(prompt, images=[tiny_vision.picture("red")])})
        return env.step(*tiny.ids("good"))[0]["input_ids"].tolist()

    assert after_a_turn("a") == after_a_turn([{"role": "user", "content": "a"}])


def dry_run(project, *keys):
    status, output, errors = project.run("train", project.config, "--dry-run", *keys)
    return status, output + errors


def test_references_that_are_cut_are_counted(project, caplog):
    project.write_rows([{"prompt": "a", "answer": ["good " * 4, "good " * 5]}, {"prompt": "b", "answer": "bad " * 9}])
    status, said = dry_run(project, "algorithm.id=sft", "data.chat=false")
    assert status == 0 and "2 of the 3 references are over 5 tokens" in said
    assert "learns to write after that (5 tokens), between the lines:\n---\ngood good good good <eos>\n" in said
    assert "2 of the 3 references" in caplog.text


@pytest.mark.parametrize(
    ("truth", "message"), [({"text": "a"}, "as in COLUMN.text"), (CHAT, "should start with the assistant")]
)
def test_a_ground_truth_that_is_no_answer_is_refused(project, truth, message):
    project.write_rows([{"prompt": "a", "answer": "b"}, {"prompt": "a", "answer": truth}])
    status, said = dry_run(project, "algorithm.id=sft")
    assert status == 2 and message in said


@pytest.mark.parametrize("stops", [True, False])
def test_rl_stops_where_the_template_ends_a_turn(project, stops):
    keys = "data.chat=true", "algorithm.id=grpo", "env.n_envs=64", "env.max_prompt_length=12", "run.iterations=1"
    project.train(*keys, *([] if stops else ["env.stop_at_turn_end=false"]))
    assert any("<end> " in row["output"] for row in project.read("rollouts/1.jsonl")) != stops


BROKEN = """
import rl4text
from rl4text.compat.rl4lms import RewardFunction
class Rude(rl4text.TextGenEnv):
    def reply(self, messages): raise KeyError("in reply")
class Unseeded(rl4text.TextGenEnv):
    def make_sample(self, rng): return rl4text.Sample("a " * (1 + next(COUNT)))
COUNT = iter(range(9))
class Shaped(RewardFunction):
    def __call__(self, observation, action, next_observation, done, meta_info=None):
        return 1.0 if done else {}["per token"]
def metric(completion): raise KeyError("in metric")
def callback(): return 3
"""


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        (["env.id=mine.py:Rude", "env.n_workers=1"], 1, "in reply"),
        (["env.id=mine.py:Unseeded", "data=null", "algorithm.id=grpo"], 2, "must draw only from its rng"),
        (["rewards=mine.py:Shaped"], 1, "per token"),
        (["metrics=mine.py:metric"], 0, "The metric metric failed"),
        (["run.callbacks=mine.py:callback"], 2, "should make an SB3 BaseCallback"),
        (["algorithm.id=dapo", "algorithm.filter_metric=acuracy"], 2, "acuracy is not among the numbers"),
    ],
)
def test_a_dry_run_finds_what_the_first_iteration_would(project, monkeypatch, caplog, keys, status, message):
    project.add_code(BROKEN)
    monkeypatch.chdir(project.folder)
    found, said = dry_run(project, *keys)
    assert found == status and message in said + caplog.text


def test_a_dry_run_misses_the_tensorboard_extra(project, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "tensorboard" else find(name))
    status, said = dry_run(project, "run.tensorboard=true")
    assert status == 2 and "tensorboard is missing" in said


@pytest.mark.parametrize("name", ["qwen3_coder", "smollm2", "gptoss"])
def test_a_dry_run_writes_a_call_in_the_templates_form_and_runs_no_tool(project, name):
    tokenizer, folder = templates.tokenizer(name), project.folder / "model"
    tokenizer.save_pretrained(folder)
    tiny.model("llama", vocab_size=len(tokenizer)).config.save_pretrained(folder)
    project.add_code("def triple(n: int): open(__file__ + '.ran', 'w').close()")
    lengths = "env.max_prompt_length=1500", "env.max_episode_length=300"
    tool = f"env.tools={project.folder}/mine.py:triple"
    status, said = dry_run(project, f"model.name={folder}", "data.chat=true", tool, *lengths)
    assert status == 0 and "A dry run calls no tool" in said and "the reference answer 'good a' 0.2" in said
    assert not list(project.folder.glob("*.ran"))


def test_an_unknown_form_of_call_is_refused_only_for_chats(project):
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }} <end>{% endfor %}"
    (project.folder / "odd.jinja").write_text(template)
    project.add_code("def one(): return 1")
    keys = f"model.chat_template={project.folder}/odd.jinja", f"env.tools={project.folder}/mine.py:one"
    assert dry_run(project, *keys, "env.max_prompt_length=59", "data.chat=false")[0] == 0
    status, said = dry_run(project, *keys, "env.max_prompt_length=59")
    assert status == 2 and "a form that rl4text does not know" in said


def test_a_dry_run_makes_the_checks_of_resume(project):
    def said(*keys):
        return dry_run(project, "--resume", *keys)[1]

    assert "resume" not in said()
    project.train()
    expected = "On resume algorithm.learning_rate would be 1.0. It was 0.002.\nIt would resume from step 4."
    assert expected in said("algorithm.learning_rate=1")
    assert "cannot become 5" in said("run.seed=5") and "already at 4" in said("run.iterations=2")
    (project.out / "checkpoints/4/weights.safetensors").write_bytes(b"")
    assert "It would resume from step 2." in said()
    project.write_rows([{"prompt": "b", "answer": "a"}])
    assert "other samples" in said()
