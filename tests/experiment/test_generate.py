import io
import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl4text.experiment.commands import generate
from rl4text.experiment.commands.prompting import read_arguments
from tests import tiny

GREEDY = "sampling.temperature=0"


def by_transformers(folder, prompt, length):
    net, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(prompt)])
    written = net.generate(ids, do_sample=False, max_new_tokens=length)[0, ids.shape[1] :]
    return tokenizer.decode(written).removesuffix(tokenizer.eos_token).split()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def asked(monkeypatch):
    """The prompts and the sampling settings that reach the sampler."""
    calls, real = [], generate.generate

    def spy(policy, samples, limit, settings):
        calls.extend((sample.prompt, settings) for sample in samples)
        return real(policy, samples, limit, settings)

    monkeypatch.setattr(generate, "generate", spy)
    return calls


@pytest.fixture
def chat_model(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tiny.model(vocab_size=len(tokenizer), n_positions=160, eos_token_id=0).save_pretrained(tmp_path / "chat")
    tokenizer.save_pretrained(tmp_path / "chat")
    return tmp_path / "chat"


def test_greedy_completions_are_transformers_from_arguments_or_standard_input(project, tiny_folder, monkeypatch):
    keys = [GREEDY, "env.max_episode_length=4", "model.precision=float32", "data.chat=false"]
    expected = [by_transformers(tiny_folder, prompt, 4) for prompt in ("a b", "c =")]
    status, output, _ = project.run("generate", tiny_folder, "a b", *keys, "c =")
    assert (status, [line.split() for line in output.splitlines()]) == (0, expected)

    monkeypatch.setattr("sys.stdin", io.StringIO("\N{BYTE ORDER MARK}a b\r\n\r\nc ="))
    rows = map(
        json.loads, project.run("generate", tiny_folder, "--jsonl", *keys, "sampling.max_batch=1")[1].splitlines()
    )
    assert [(row["input"], row["output"].split()) for row in rows] == list(zip(["a b", "c ="], expected, strict=True))


def test_a_seed_repeats_the_completions(project, tiny_folder):
    first, again, other = (project.run("generate", tiny_folder, *"abcd", f"run.seed={seed}")[1] for seed in (1, 1, 2))
    assert first == again != other


def test_a_run_is_prompted_as_in_training_even_if_it_was_killed(project, asked):
    project.write_rows([{"prompt": "a", "answer": "b"}])
    project.train(
        "data.prompt=c {prompt} d", "data.chat=false", "sampling.stop=bad", "model.lora.r=2", "run.iterations=1"
    )
    expected = by_transformers(project.out / "model", "c a d", 1)
    for model in project.out, project.out / "adapter", project.out / "checkpoints/1":
        assert project.run("generate", model, "a", GREEDY, "env.max_episode_length=1")[1].split() == expected
    shutil.rmtree(project.out / "model")
    assert project.run("generate", project.out, '{"x": 1, "y": "b"}', "data.prompt={y} {x}")[0] == 0
    assert [(prompt, settings.stop) for prompt, settings in asked] == [("c a d", ["bad"])] * 3 + [("b 1", ["bad"])]


def test_a_chat_has_its_runs_system_message_and_its_history(project, chat_model, asked, monkeypatch):
    system = {"role": "system", "content": "Be brief."}
    project.write_rows([{"prompt": [system, {"role": "user", "content": "a"}], "answer": "b"}])
    project.train(f"model={chat_model}", "env.max_prompt_length=80", "data.eval=null", "run.iterations=1")
    monkeypatch.setattr("sys.stdin", Terminal(f"one\n\ntwo\n{'x' * 200}\nthree\n"))
    status, output, errors = project.run("generate", project.out, "--jsonl", "run.seed=0")
    answer = {"role": "assistant", "content": json.loads(output.split("\n")[0])["output"]}
    one, two, three = ({"role": "user", "content": text} for text in ("one", "two", "three"))
    assert [prompt for prompt, _ in asked] == [[system, one], [system, one, answer, two], [system, three]]
    assert (status, "starts afresh" in errors) == (0, True)


def test_a_chat_model_gets_plain_text_only_where_its_run_did(project, chat_model, asked):
    project.train(f"model={chat_model}", "data.eval=null", "data.chat=false", "run.iterations=1")
    outputs = [project.run("generate", model, "a", "run.seed=0")[1] for model in (project.out, chat_model)]
    assert [prompt for prompt, _ in asked] == ["a", [{"role": "user", "content": "a"}]]
    assert "\\x" in outputs[1] and not re.search("[\x00-\x08\x1b]", outputs[1])  # A random model writes control bytes.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "temperature=0"], "Did you mean sampling.temperature?"),
        (["a", "sampling.temprature=0"], "Did you mean temperature?"),
        (["a", "data.prompt={x} {y}"], 'should be {"x": "...", "y": "..."}'),
        (["a " * 2000], "leaves no room"),
    ],
)
def test_a_mistake_is_explained(project, tiny_folder, words, message):
    status, _, errors = project.run("generate", tiny_folder, *words)
    assert (status, message in errors) == (2, True), errors


def test_a_checkpoint_needs_no_optimiser_to_generate_and_stray_files_do_it_no_harm(project):
    project.train()
    checkpoint = project.out / "checkpoints/4"
    expected = project.run("generate", checkpoint, "a b", "sampling.temperature=0")[:2]
    (checkpoint / "._weights.safetensors").write_bytes(b"as macOS leaves")
    project.train("--resume", "run.iterations=5")
    assert expected[0] == 0 and not (project.out / "unusable").exists()
    (checkpoint / "optimizer.safetensors").unlink()
    assert project.run("generate", checkpoint, "a b", "sampling.temperature=0")[:2] == expected


def test_a_run_that_was_resumed_and_killed_generates_from_its_last_checkpoint(project):
    project.train("run.iterations=1")
    assert read_arguments(str(project.out), [])[0].model.name == str(project.out / "model")
    (project.out / "model").rename("first")
    project.train("--resume")
    shutil.rmtree(project.out / "model")
    shutil.move("first", project.out / "model")
    assert "checkpoints/4" in read_arguments(str(project.out), [])[0].model.adapter


def test_an_export_and_a_copied_model_prompt_and_stop_as_in_training(project, asked):
    ends = [tiny.EOS, *tiny.ids("a b c")]
    keys = "data.prompt=d {prompt}", "sampling.stop=bad", f"env.args.eos_token_ids={ends[1:]}", "run.iterations=1"
    project.train(*keys, "data.chat=false")
    project.run("export", project.out, "made")
    shutil.copytree(project.out / "model", "copied")
    outputs = [project.run("generate", model, *"e" * 20, "run.seed=0")[1] for model in (project.out, "made", "copied")]
    assert outputs[0] == outputs[1] == outputs[2] and not {*"abc"} & {*outputs[0].split()}
    assert {(prompt, *settings.stop) for prompt, settings in asked} == {("d e", "bad")}
    for folder in "made", "copied":
        assert AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == ends
