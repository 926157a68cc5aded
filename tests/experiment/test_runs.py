import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import nbformat
import peft
import pytest
import sacrebleu
import torch
from nbclient import NotebookClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import rl4text
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.training.summary import CORE
from tests import tiny
from tests.processes import alive, descendants, wait_until
from tests.rewards import unruly

ROOT = Path(__file__).parents[2]


def test_a_run_leaves_its_folder_and_its_config_runs_again(project):
    status, output, errors = project.run("train", project.config, "run.iterations=5", "run.tensorboard=true")
    assert (status, output) == (0, f"{project.out}\n")
    assert re.search(r"step +reward +KL .* left\n 1/5 +\d.\d+ +-?\d.\d+ .* \d:\d\d:\d\d\n", errors)
    metrics = project.read("metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(6))
    assert [line["step"] for line in metrics if "eval/reward" in line] == [0, 2, 4, 5]
    for line in metrics[1:]:
        assert set(CORE) <= line.keys()
        rows = project.read(f"rollouts/{line['step']}.jsonl")
        assert [row["score"] for row in rows] == [row["output"].split().count("good") / 5 for row in rows]
        assert line["reward/mean"] == pytest.approx(line["rewards/goodness"]) == sum(row["score"] for row in rows) / 8
    assert AutoModelForCausalLM.from_pretrained(project.out / "model").config.n_embd == 32
    assert len(AutoTokenizer.from_pretrained(project.out / "model")) == len(tiny.TOKENS)
    logged = EventAccumulator(str(project.out / "tensorboard")).Reload().Scalars("reward/mean")
    assert [event.value for event in logged] == pytest.approx([line["reward/mean"] for line in metrics[1:]])

    assert project.run("train", project.out / "config.yaml", "run.output=again")[0] == 0
    assert Path("again/model/model.safetensors").read_bytes() == (project.out / "model/model.safetensors").read_bytes()
    assert project.run("report", project.out, "again")[:2] == (0, f"{project.out}/report.html\n")


def test_every_sample_comes_once_an_epoch(project):
    project.train("run.epochs=4", "env.n_envs=3")
    ids = [row["id"] for step in range(1, 9) for row in project.read(f"rollouts/{step}.jsonl")]
    epochs = [ids[start : start + 6] for start in range(0, 24, 6)]
    assert all(sorted(epoch) == [1, 2, 3, 4, 5, 6] for epoch in epochs)
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("algorithm", ["ppo", "dapo"])
@pytest.mark.parametrize("truths", [{"a": "A", "c": ["C", "see"]}, {}])
def test_each_dumped_row_has_its_own_ground_truth(project, algorithm, truths):
    project.write_rows([{"prompt": p, **({"answer": truths[p]} if p in truths else {})} for p in "abcd"])
    project.train(f"algorithm.id={algorithm}", "env.n_envs=16", *([] if truths else ["data.ground_truth=null"]))
    rows = [row for step in range(1, 5) for row in project.read(f"rollouts/{step}.jsonl")]
    assert {row["input"] for row in rows} == set("abcd")
    assert [row["gts"] for row in rows] == [truths.get(row["input"]) for row in rows]


def test_odd_extras_are_valid_json_and_averaged_where_present(project):
    project.add_code(
        "import numpy as np\n"
        "def odd(prompt):\n"
        "    extras = {'some': np.float32(3), 'flag': np.bool_(True)} if prompt == 'a' else {'text': '\\ud800'}\n"
        "    return {'score': np.int64(1), 'nan': np.nan, 'array': np.array([1, np.inf]), **extras}\n"
    )
    project.train(f"rewards={project.folder}/mine.py:odd", "run.iterations=1")
    row = next(row for row in project.read("rollouts/1.jsonl") if row["input"] == "a")
    assert row["extras"] == {"odd": 1, "odd/nan": None, "odd/array": [1, None], "odd/some": 3, "odd/flag": True}
    named = {key: value for key, value in project.read("metrics.jsonl")[1].items() if key.startswith("rewards/")}
    assert named == {"rewards/odd": 1, "rewards/odd/some": 3, "rewards/odd/flag": 1}


@pytest.mark.slow
def test_of_a_thousand_in_training_exactly_the_faulty_fail_and_the_run_goes_on(project):
    faults = dict(zip([0, 333, 334, 500, 777, 999], unruly.FAULTS, strict=True))
    project.write_rows([{"prompt": "a", "id": row, "order": faults.get(row, str(row))} for row in range(1000)])
    reward = json.dumps({"id": "tests.rewards.unruly:by_prompt", "timeout": 5})
    data = json.dumps({"train": str(project.folder / "train.jsonl")})
    project.train(f"rewards={reward}", f"data={data}", "env.n_envs=250", "env.n_workers=2")
    rows = {row["id"]: row for step in range(1, 5) for row in project.read(f"rollouts/{step}.jsonl")}
    assert [rows[id]["score"] for id in range(1000)] == [None if id in faults else id for id in range(1000)]
    assert all(unruly.FAULTS[fault] in rows[id]["error"] for id, fault in faults.items())
    assert sum(line["reward/failed"] for line in project.read("metrics.jsonl")) == len(faults)


def test_too_many_failures_stop_the_run_with_a_checkpoint_and_the_traceback(project):
    project.add_code(
        "import os\n"
        "def brittle(completions, trainer_state):\n"
        "    if trainer_state.global_step == 3 and not os.path.exists('mended'):\n"
        "        raise KeyError('\\x1b[2J[bold]')\n"
        "    return [len(text) for text in completions]\n"
    )
    status, _, errors = project.run("train", project.config, reward := f"rewards={project.folder}/mine.py:brittle")
    assert status == 1
    assert re.search(r"(?s)failed on 8 of 8.*mine.py.*in brittle.*\[2J\[bold\].*prompt: '", errors)
    assert "\x1b" not in errors
    assert (project.out / "checkpoints/3").exists()
    assert all(row["error"] for row in project.read("rollouts/4.jsonl"))
    Path("mended").touch()
    project.train(reward, "--resume")
    assert not any(row["error"] for row in project.read("rollouts/4.jsonl"))


def test_workers_of_a_rule_reward_load_nothing_heavy_even_for_chats(project):
    project.add_code(
        "import sys\ndef heavy(completion): return len({'torch', 'transformers', 'tensorflow'} & set(sys.modules))"
    )
    project.train(
        f"rewards={project.folder}/mine.py:heavy",
        "env.n_workers=1",
        "data.chat=true",
        "env.max_prompt_length=12",
        "run.iterations=1",
    )
    rows = project.read("rollouts/1.jsonl")
    assert {row["score"] for row in rows} == {0}
    assert [message["role"] for message in rows[0]["messages"]] == ["user", "assistant"]


def test_a_folder_with_another_run_or_a_running_one_is_refused(project):
    project.train("run.iterations=1")
    before = {path: path.read_bytes() for path in project.out.rglob("*") if path.is_file() and path.name != ".lock"}
    status, _, errors = project.run("train", project.config)
    assert status == 2 and "holds another run" in errors
    with RunFolder.claim(str(project.out), "", resume=True):
        status, _, errors = project.run("train", project.config, "--resume")
    assert status == 2 and "still going" in errors
    assert {path: path.read_bytes() for path in before} == before


def test_without_an_output_each_run_gets_a_new_folder_and_resume_takes_the_last(project):
    arguments = "train", project.config, "run.output=null", "run.iterations=1"
    folders = [Path(project.run(*arguments, *flag)[1].strip()).name for flag in ([], [], ["--resume"])]
    assert folders == ["config", "config-2", "config-2"]
    shutil.rmtree("runs/config")
    with (
        RunFolder.claim(None, "config", resume=False) as first,
        RunFolder.claim(None, "config", resume=False) as second,
    ):
        assert (first.path.name, second.path.name) == ("config-3", "config-4")


def test_sft_then_rl_with_lora_then_more_of_that_adapter(project):
    project.train(
        "algorithm.id=sft", "run.iterations=25", "run.output=sft", "metrics=reference_perplexity", "run.eval_every=0"
    )
    first, *_, last = project.read(Path.cwd() / "sft/metrics.jsonl")
    assert last["eval/reward"] > first["eval/reward"] and last["loss"] < 1.5
    assert last["reward/mean"] is None and set(CORE) <= last.keys()

    project.train("model.name=sft/model", "model.lora.r=2", "algorithm.id=grpo", "algorithm.learning_rate=0.01")
    assert project.read("metrics.jsonl")[0]["eval/reward"] == last["eval/reward"]
    ids, base = torch.tensor([[4, 5, 6]]), AutoModelForCausalLM.from_pretrained("sft/model")
    plain = base(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(project.out / "model")(ids).logits
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, project.out / "adapter")(ids).logits, merged)
    assert not torch.allclose(plain, merged)

    project.train("model.name=sft/model", f"model.adapter={project.out}/adapter", "run.output=more")
    more = project.read(Path.cwd() / "more/metrics.jsonl")
    assert more[0]["eval/length/mean"] == project.read("metrics.jsonl")[-1]["eval/length/mean"]
    assert more[1]["kl"] == pytest.approx(0, abs=1e-5)


def test_a_chat_template_and_eos_token_are_used_and_saved(project):
    template = "{% for m in messages %}{{ m.content }} : {% endfor %}"
    project.train(f"model.chat_template={template}", "model.eos_token=bad", "data.chat=true", "env.n_envs=32")
    assert not any("bad" in row["output"] for row in project.read("rollouts/1.jsonl"))
    tokenizer = AutoTokenizer.from_pretrained(project.out / "model")
    assert (tokenizer.chat_template, tokenizer.eos_token) == (template, "bad")
    assert tiny.BAD in AutoModelForCausalLM.from_pretrained(project.out / "model").generation_config.eos_token_id


def test_evaluation_gives_corpus_figures_pass_at_n_and_splits(project):
    project.write_rows(
        [{"prompt": p, "answer": "good a b c d e f", "data_source": s} for p, s in zip("abc", "xxy", strict=True)],
        "more.jsonl",
    )
    files = json.dumps([str(project.folder / name) for name in ("held-out.csv", "more.jsonl")])
    keys = (
        f"data.eval={files}",
        'metrics=["chrf", "length", "reference_perplexity"]',
        "eval.n=4",
        "eval.pass_threshold=0.2",
    )
    project.train(*keys, "run.iterations=1")
    figures, rows = project.read("metrics.jsonl")[0], project.read("evaluations/0.jsonl")
    corpus = sacrebleu.corpus_chrf([row["output"] for row in rows], [[row["gts"] for row in rows]])
    assert figures["eval/chrf"] == pytest.approx(corpus.score)
    assert figures["eval/pass@4"] == sum(any(row["score"] for row in rows[n : n + 4]) for n in range(0, 24, 4)) / 6
    for name, part in {"held-out": rows[:12], "more": rows[12:], "x": rows[12:20], "y": rows[20:]}.items():
        assert figures[f"eval/{name}/reward"] == pytest.approx(sum(row["score"] for row in part) / len(part))
    assert figures["eval/length"] == pytest.approx(sum(len(row["output"].split()) for row in rows) / 24)
    net = tiny.model().eval()
    logp = torch.cat(
        [
            tiny.plain_logp(net, tiny.ids(f"user : {row['input']} <end> assistant :"), tiny.ids(row["gts"] + " <end>"))
            for row in rows[::4]
        ]
    )
    assert figures["eval/reference_perplexity"] == pytest.approx(math.exp(-logp.mean().item()), rel=1e-4)

    status, output, _ = project.run("eval", project.config, *keys)
    assert status == 0
    assert json.loads(output) == {key: value for key, value in figures.items() if key.startswith("eval/")}
    assert project.run("eval", project.config, "eval.sampling.num_beams=3")[0] == 0


def test_a_dry_run_shows_the_prompt_the_cuts_a_score_and_the_sizes(project):
    project.write_rows([{"prompt": "a b c d e f g h", "answer": "good good"}, {"prompt": "a"}])
    status, output, _ = project.run(
        "train", project.config, "--dry-run", "data.chat=true", "algorithm.id=dapo", "algorithm.group_size=4"
    )
    assert status == 0
    assert "---\nuser : f g h <end> assistant :\n---" in output
    assert "1 of the 2 training prompts are over 8 tokens" in output
    assert "the reference answer 'good good' 0.4" in output
    assert "2 prompts x 4 = 8 completions" in output and "Updates an iteration: 4" in output
    assert not project.out.exists()


def test_callbacks_from_the_config(project):
    callback = {
        "id": "stable_baselines3.common.callbacks:CheckpointCallback",
        "args": {"save_freq": 9, "save_path": "zips"},
    }
    project.train(f"run.callbacks={json.dumps(callback)}")
    assert rl4text.PPO.load("zips/rl_model_72_steps.zip").num_timesteps == 72


def test_an_environment_that_makes_its_own_samples(project):
    keys = (
        "data=null",
        f"env.id={ROOT}/envs/sums.py:Sums",
        "env.args.largest=3",
        "env.max_prompt_length=12",
        "eval.limit=5",
    )
    project.train(*keys, "algorithm.id=grpo", "algorithm.group_size=2", "run.iterations=2")
    rows = project.read("rollouts/1.jsonl")
    assert [row["input"] for row in rows[::2]] == [row["input"] for row in rows[1::2]]
    assert all(row["gts"] == sum(map(int, re.findall(r"\d", row["input"]))) for row in rows)
    before, after = ([row["input"] for row in project.read(f"evaluations/{step}.jsonl")] for step in (0, 2))
    assert before == after and len(before) == 5


def test_from_python_with_objects(tmp_path):
    trainer = rl4text.train(
        model={"name": tiny.model(), "tokenizer": tiny.tokenizer()},
        data={"train": datasets.Dataset.from_dict({"prompt": tiny.PROMPTS}), "eval": [rl4text.Sample("c")]},
        rewards=[tiny.goodness],
        env={"n_envs": 32, "n_workers": 0, "max_prompt_length": 6, "max_episode_length": 5},
        algorithm={"id": "grpo", "learning_rate": 3e-3},
        run={"iterations": 12, "output": tmp_path},
    )
    assert isinstance(trainer, rl4text.GRPO)
    assert "good good" in trainer.policy.generate(["a"], temperature=0)[0]
    assert all(name in (tmp_path / "config.yaml").read_text() for name in ("<goodness>", "<4 rows from Python>"))


@pytest.mark.slow
def test_in_a_notebook_with_a_reward_defined_there(tiny_folder, tmp_path):
    cells = [
        "import rl4text\nBONUS = 2\nasync def mine(completion): return BONUS",
        f"trainer = rl4text.train(model={tiny_folder!r}, data={{'train': ['a', 'b']}}, rewards=[mine],"
        "    env={'max_episode_length': 8}, run={'iterations': 2})",
        "print(trainer.ep_info_buffer[0]['r'], len(trainer.policy.generate(['a', 'b'])))",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[2].outputs[0].text == "2.0 2\n"
    assert re.search(r"2/2 +2.000", "".join(output.get("text", "") for output in notebook.cells[1].outputs))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_leaves_no_worker(project, number):
    project.add_code(
        "import pathlib, time\n"
        "def stalling(completions, trainer_state):\n"
        "    if trainer_state.global_step == 3:\n"
        "        pathlib.Path('stalled').touch()\n"
        "        time.sleep(600)\n"
        "    return [1] * len(completions)\n"
    )
    keys = f"rewards={project.folder}/mine.py:stalling", "env.n_workers=2"
    command = [sys.executable, "-m", "rl4text", "train", project.config, *keys]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            wait_until(Path("stalled").exists, 120)
            workers = descendants(process.pid)
            os.killpg(process.pid, number)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors) == (128 + number, False)
    assert workers and not any(map(alive, workers))
    assert (project.out / "checkpoints/3").exists() and (project.out / "model").exists()


def test_the_demo_prints_completions_before_and_after_as_text(project, tiny_folder):
    keys = f"model={tiny_folder}", 'rewards=["length"]', "env.n_workers=0", "run.iterations=1"
    project.write_rows([{"prompt": "a \x1b[31m [bold]"}], "odd.jsonl")
    status, output, _ = project.run("demo", *keys, f"data.eval={project.folder}/odd.jsonl")
    assert status == 0
    assert re.fullmatch(r"\na \\x1b\[31m \[bold\] ...\n  before .*\n  after .*\n\nReward on 1 held-out .*\n", output)


def test_an_rl4lms_config_converts_and_trains(project, tiny_folder):
    config = ROOT / "configs/rl4lms-increasing-numbers.yaml"
    status, output, _ = project.run("convert", config)
    assert status == 0
    Path("converted.yaml").write_text(output)
    keys = f"model.name={tiny_folder}", "model.tokenizer=null", "env.n_workers=0", "run.iterations=1"
    folders = [Path(project.run("train", path, *keys)[1].strip()) for path in (config, "converted.yaml")]
    assert len({(folder / "rollouts/1.jsonl").read_bytes() for folder in folders}) == 1
