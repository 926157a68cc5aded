"""The configs and the README's example, each for a step with a tiny model and a local file."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[2]
SST2 = ["data.train={data}/sst2/dev.tsv", 'data.columns=["sentence", "label"]']
E2E = ["data.train={data}/e2e/devset.csv"]
SUMS = ["data.train.args.size=20", "data.eval_size=2"]
LOCAL = {
    "sentiment": SST2,
    "e2e-sft": E2E,
    "e2e-grpo": E2E,
    "e2e-bleurt": [*E2E, "rewards.0.args.checkpoint={data}/bleurt/wordpiece", "env.n_workers=1"],
    "sums": [],
    "code": ["env.max_prompt_length=59"],
    "calculator-sft": ["data.train=rows.jsonl", "data.eval_size=2", "rewards=math", "env.max_prompt_length=59"],
    "calculator": [],
    "guessing-game": [],
    "guess-the-number": [],
    "inventory": ["env.max_prompt_length=59"],
    "chain-sum-sft": SUMS,
    "chain-sum": SUMS,
    "gsm8k": ["data.train={data}/gsm8k/train.jsonl", "data.eval={data}/gsm8k/test.jsonl"],
}
CHAIN = {
    "reviews-sft": [],
    "reviews-reward-model": ["model=reviews-sft/model"],
    "reviews-ppo": ["model=reviews-sft/model", "rewards.0.args.model=reviews-reward-model/model"],
    "reviews-dpo": ["model=reviews-sft/model"],
}
AGENTS = {"parcels": 1, "stories": 3}
"""The fewest conversations in an episode of each."""
SMALL = ["env.n_envs=8", "env.n_workers=0", "env.max_prompt_length=56", "env.max_episode_length=5", "eval.limit=2"]


def test_every_config_is_tried():
    assert {path.stem for path in ROOT.glob("configs/*.yaml")} == {
        *LOCAL,
        "rl4lms-increasing-numbers",
        "image-questions",
        *CHAIN,
        *AGENTS,
        "agents-sft",
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if "bleurt" in name else name for name in LOCAL]
)
def test_a_config_takes_a_local_file_and_trains(name, project, tiny_folder, shared_data, request):
    if name == "code":
        request.getfixturevalue("bwrap")
    keys = [f"model={tiny_folder}", "run.iterations=1", f"run.output={project.out}", *SMALL]
    local = [key.replace("{data}", str(shared_data)) for key in LOCAL[name]]
    if name == "calculator-sft":
        Path("rows.jsonl").write_bytes(subprocess.check_output([sys.executable, ROOT / "envs/calculator_rows.py"]))
    status, _, errors = project.run("train", ROOT / f"configs/{name}.yaml", *keys, *local)
    assert status == 0, errors
    last = project.read("metrics.jsonl")[-1]
    assert (last["step"], last["reward/failed"], last["eval/failed"]) == (1, 0, 0)
    assert last["eval/reward"] is not None


@pytest.mark.cluster
@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_an_agents_config_trains(name, project):
    subprocess.check_call([sys.executable, ROOT / "envs/agent_rows.py", "."])
    tiny.model(n_positions=2048).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    start = ["model=model", "data.train=agents-sft.jsonl", "run.iterations=1", "run.output=start"]
    status, _, errors = project.run("train", ROOT / "configs/agents-sft.yaml", *start)
    assert status == 0, errors
    keys = ["model=start/model", f"data.train={name}.jsonl", "data.eval_size=null", f"run.output={project.out}"]
    sizes = ["env.n_envs=2", "algorithm.group_size=2", "env.n_workers=1", "run.iterations=1"]
    status, _, errors = project.run("train", ROOT / f"configs/{name}.yaml", *keys, *sizes)
    assert status == 0, errors
    last = project.read("metrics.jsonl")[-1]
    assert (last["step"], last["reward/failed"]) == (1, 0) and last["segments/mean"] >= AGENTS[name]
    assert all(isinstance(row["result"], str) for row in project.read("rollouts/1.jsonl"))


def test_each_stage_of_the_chains_starts_from_those_before(project, tiny_folder):
    subprocess.check_call([sys.executable, ROOT / "configs/reviews.py", "."])
    for name, own in CHAIN.items():
        keys = [f"model={tiny_folder}", "data.train=train.jsonl", "data.eval=eval.jsonl", "run.iterations=1", *SMALL]
        status, _, errors = project.run("train", ROOT / f"configs/{name}.yaml", *keys, *own, f"run.output={name}")
        assert status == 0, errors
        last = project.read(Path(name, "metrics.jsonl").absolute())[-1]
        assert (
            last["eval/failed"] == 0 and last["eval/accuracy" if "reward-model" in name else "eval/praise"] is not None
        )


def test_the_readmes_example_trains(project, tiny_folder):
    blocks = dict(re.findall(r"(?s)```(python|yaml)\n(.*?)```", (ROOT / "README.md").read_text()))
    Path("my_rewards.py").write_text(blocks["python"])
    Path("short.yaml").write_text(blocks["yaml"])
    Path("questions.csv").write_text("question\n" + "".join(f"What is {n}?\n" for n in range(20)))
    assert project.run("train", "short.yaml", f"model={tiny_folder}", "run.iterations=1", *SMALL)[0] == 0
    assert 0 <= project.read(Path.cwd() / "runs/short/metrics.jsonl")[-1]["rewards/brevity"] <= 1
