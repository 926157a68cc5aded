"""Under rl4text 0.1, `lora: true` adapted a mixture's routers too. What it stored keeps that adapter."""

import shutil
from pathlib import Path

import pytest
import stable_baselines3
import torch
from transformers import AutoModelForCausalLM

import rl4text
from rl4text.cli import main
from tests import tiny
from tests.models.test_experts import plain_logp
from tests.models.test_lm import SHARED, load, logp_of
from tests.released.test_released import assert_has_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-2-experts"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    old, new = Path("written-in.txt").read_bytes().strip(), bytes(tmp_path)
    for file in [*Path().rglob("*.json"), *Path().rglob("*.yaml")]:
        file.write_bytes(file.read_bytes().replace(old, new))


def test_a_run_resumes_twice_to_the_same_weights():
    rl4text.train("run.yaml", run={"output": "run", "iterations": 3}, resume=True)
    assert_has_weights(rl4text.train("run.yaml", run={"output": "run"}, resume=True).policy, "run")
    assert not Path("run/changes.jsonl").exists()


def test_its_checkpoint_and_its_adapter_give_the_model_that_it_merged():
    expected = plain_logp(AutoModelForCausalLM.from_pretrained("run/model"))
    assert main(["export", "run", "again", "--step", "2"]) == 0
    models = (
        load("run/checkpoints/2"),
        load("run/adapter"),
        load("again"),
        rl4text.PPO.load("run/checkpoints/2").policy.lm,
    )
    for model in models:
        torch.testing.assert_close(logp_of(model, SHARED), expected, atol=1e-4, rtol=0)


def test_a_zip_of_stock_sb3_trains_on_to_the_same_weights():
    trainer = stable_baselines3.PPO.load("stock.zip", tiny.vec_env())
    trainer.set_random_seed(1)
    assert_has_weights(trainer.learn(64, reset_num_timesteps=False).policy, "stock")
