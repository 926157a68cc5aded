"""The stages around RL as whole runs."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

import rl4text
from tests import tiny

CONFIG = """\
model: {{name: {model}, precision: float32}}
data: {{train: train.jsonl, eval: held-out.jsonl}}
env: {{n_envs: 8, n_workers: 0, max_prompt_length: 8, max_episode_length: 12}}
algorithm: {{id: {id}, learning_rate: 3e-3}}
run: {{iterations: 4, eval_every: 2, save_every: 2, output: out, tensorboard: false}}
"""


def pair(prompt):
    return {"prompt": prompt, "chosen": " good good", "rejected": " bad"}


def transcript(prompt):
    turns = [("user", prompt), ("assistant", "good"), ("user", "a"), ("assistant", "good good")]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def set_up(project, model, id, held_out=None):
    row = transcript if id == "sft" else pair
    if id == "distill":
        tiny.model("llama", seed=1).save_pretrained(project.folder / "teacher")
        tiny.tokenizer().save_pretrained(project.folder / "teacher")
    project.config.write_text(CONFIG.format(model=model, id="distill, teacher: teacher" if id == "distill" else id))
    project.write_rows(map(row, tiny.PROMPTS))
    project.write_rows(held_out or map(row, ["h", "g f", "e"]), "held-out.jsonl")


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("chat"), tiny.tokenizer()
    tiny.model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    template = tiny.TEMPLATE.removesuffix("assistant :") + "{% if add_generation_prompt %}assistant :{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    ("id", "lora"), [("dpo", "null"), ("dpo", "true"), ("reward_model", "null"), ("sft", "null"), ("distill", "true")]
)
def test_it_learns_resumes_and_is_evaluated_again(project, chat_model, id, lora):
    set_up(project, chat_model, id)
    project.train(f"model.lora={lora}")
    first, *_, last = project.read("metrics.jsonl")
    assert last["eval/loss"] < first["eval/loss"]
    if id in ("dpo", "reward_model"):
        assert (first["eval/loss"], last["eval/accuracy"]) == (pytest.approx(math.log(2)), 1)
        assert [row["extras"]["side"] for row in project.read("evaluations/4.jsonl")] == ["chosen", "rejected"] * 3
    assert json.loads(project.run("eval", project.out)[1])["eval/loss"] == pytest.approx(last["eval/loss"], abs=1e-5)

    stopped = project.folder / "stopped"
    project.train(f"model.lora={lora}", f"run.output={stopped}", "run.iterations=2")
    project.train(f"model.lora={lora}", f"run.output={stopped}", "--resume")
    weights = (load_file(run / "model/model.safetensors") for run in (project.out, stopped))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_held_out_loss_of_transcripts_is_the_mean_over_the_assistants_tokens(project, chat_model):
    short = {"messages": transcript("b")["messages"][:2]}
    set_up(project, chat_model, "sft", [transcript("h"), short])
    project.train("run.iterations=1")
    ids, net = (
        tiny.ids("user : h <end> assistant : good <end> user : a <end> assistant : good good <end>"),
        tiny.model().eval(),
    )
    long_T, short_T = (
        tiny.plain_logp(net, ids[:6], ids[6:]),
        tiny.plain_logp(net, tiny.ids("user : b <end> assistant :"), ids[6:8]),
    )
    expected = -torch.cat([long_T[:2], long_T[-3:], short_T]).mean().item()
    assert project.read("metrics.jsonl")[0]["eval/loss"] == pytest.approx(expected, abs=1e-5)


def test_without_a_reward_the_best_step_has_the_lowest_held_out_loss(project, chat_model):
    set_up(project, chat_model, "dpo", [{"prompt": "h", "chosen": " bad", "rejected": " good good"}])
    _, _, errors = project.run("train", project.config, "run.eval_every=1", "run.iterations=5")
    assert sorted(path.name for path in project.out.glob("checkpoints/*")) == ["1", "4", "5"]
    assert "No step beat the start: eval/loss was 0.6931, and later at least" in errors
    assert project.run("report", project.out)[0] == 0
    assert "<th>Held-out accuracy</th>" in (project.out / "report.html").read_text()


@pytest.mark.parametrize(("id", "kind"), [("dpo", "pairs"), ("reward_model", "pairs"), ("sft", "transcripts")])
def test_a_dry_run_shows_the_rows_and_counts_the_cuts(project, chat_model, id, kind):
    set_up(project, chat_model, id)
    project.write_rows(map(transcript if id == "sft" else pair, ["a", "b " * 30]))
    status, output, errors = project.run("train", project.config, "--dry-run")
    assert status == 0, errors
    assert f"1 of the 2 training {kind} are over 20 tokens" in output
    assert ("assistant's 5 tokens alone" if id == "sft" else "bad <end>") in output
    assert "Samples: 1 for training" in project.run("train", project.config, "--dry-run", "data.overlong=drop")[1]
    assert "sample 2 is over 20 tokens" in project.run("train", project.config, "data.overlong=error")[2]


@pytest.mark.parametrize(
    ("id", "key", "message"),
    [
        ("dpo", "env.n_envs=7", "env.n_envs (7) must be even"),
        ("dpo", "algorithm.micro_batch_size=3", "micro_batch_size (3) must be even"),
        ("distill", "algorithm.teacher=null", "algorithm.teacher.name is required"),
        ("reward_model", "rewards=length", "rewards does not apply to reward_model"),
    ],
)
def test_what_cannot_work_is_refused(project, chat_model, id, key, message):
    set_up(project, chat_model, id)
    status, _, errors = project.run("train", project.config, key)
    assert status == 2 and message in errors


def test_a_loss_of_ones_own_gets_the_old_log_probabilities_under_sft(project):
    seen = []

    def loss(rollouts, logp_BT):
        seen.append([column[rollouts.trained_BT].sum().item() for column in (rollouts.logp_BT, logp_BT)])
        return -logp_BT

    algorithm = {"id": "sft", "loss": loss, "n_epochs": 2, "learning_rate": 1e-2}
    rl4text.train(project.config, algorithm=algorithm, sampling={"temperature": 0.5}, run={"iterations": 1})
    (first_old, first), (second_old, second) = seen
    assert [first_old, second_old] == pytest.approx([first, first])
    assert second > first
