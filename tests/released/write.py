"""Writes what a release stores, with the weights that it goes on to, for `test_released.py`.

Run it once for a release, in a checkout of that release: tools/loopback-only python write.py FOLDER
What it wrote is never written again, and this script uses only the public API.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import stable_baselines3
import torch
from safetensors.torch import save_file
from stable_baselines3.common.callbacks import BaseCallback

import rl4text
from rl4text.cli import main
from tests import tiny
from tests.agents.endpoint import plain

# A large `adam_eps`, as Adam would otherwise make a whole step of a gradient that is only a rounding error.
COMMON = """\
rewards: [mine.py:goodness]
env: {n_envs: 8, n_workers: 0, max_prompt_length: 8, max_episode_length: 5}
run: {iterations: 4, eval_every: 2, save_every: 2, output: out, tensorboard: false}
"""
ADAM = "learning_rate: 1e-2, adam_eps: 1e-3"
RUNS = {
    "ppo-separate-critic": ("critic: separate", f"id: ppo, kl_target: 0.01, lr_schedule: linear, {ADAM}", "train"),
    "grpo-lora": ("lora: {r: 2}", f"id: grpo, group_size: 4, kl_coef: 0.02, n_epochs: 2, {ADAM}", "train"),
    "nlpo": ("", f"id: nlpo, top_mask: 12, min_tokens_to_keep: 2, target_update_iterations: 3, {ADAM}", "train"),
    "repeated-prompts": ("", f"id: dapo, group_size: 4, {ADAM}", "repeated"),
    "sft": ("", f"id: sft, {ADAM}", "train"),
}
MODEL = "name: ./tiny, precision: float32, device: cpu"
DATA = "data: {train: train.jsonl, ground_truth: answer, eval_size: 3}"
PAIRS = "data: {train: pairs.jsonl, eval_size: 3}"
GROUPS = f"algorithm: {{id: grpo, group_size: 4, {ADAM}}}"
NO_REWARDS = COMMON.partition("\n")[2]
OTHER_RUNS = {
    "defaults": f"model: {{{MODEL.replace('tiny', 'roomy')}, lora: true}}\n{DATA}\nrewards: [mine.py:goodness]\n"
    "algorithm: {id: dapo, adam_eps: 1e-6}\nrun: {iterations: 4, eval_every: 2, output: out, tensorboard: false}\n",
    "dpo": f"model: {{{MODEL}}}\n{PAIRS}\nalgorithm: {{id: dpo, {ADAM}}}\n{NO_REWARDS}",
    "reward-model": f"model: {{{MODEL}}}\n{PAIRS}\nalgorithm: {{id: reward_model, {ADAM}}}\n{NO_REWARDS}",
    "distill": f"model: {{{MODEL}}}\n{DATA}\nalgorithm: {{id: distill, teacher: ./roomy, {ADAM}}}\n{COMMON}",
    "second-stage": f"model: {{{MODEL.replace('tiny', 'sft')}, lora: {{r: 2}}}}\n{DATA}\n{GROUPS}\n{COMMON}",
    "several-turns": f"model: {{{MODEL.replace('tiny', 'roomy')}}}\n{DATA.replace('}', ', chat: true}')}\n{GROUPS}\n"
    + COMMON.replace("max_episode_length: 5", "max_episode_length: 24, max_turn_length: 3, id: echo.py:Echo"),
    "sharded": f"model: {{{MODEL}, shard: true}}\n{DATA}\n{GROUPS}\n{COMMON}",
}
"""Whole configs, from format 2 on."""
AGENT = f"model: {{{MODEL.replace('tiny', 'roomy')}}}\n{DATA}\n{GROUPS}\n" + NO_REWARDS.replace(
    "8, max_episode_length: 5", "48, max_episode_length: 48, agent: plain.py:summarising"
)
"""From format 3 on."""
MINE = """\
def goodness(completion):
    return completion.split().count("good") / 5
"""
ECHO = """\
import rl4text


class Echo(rl4text.TextGenEnv):
    def reply(self, messages):
        return rl4text.Reply("a")
"""


class StopAfterTwo(BaseCallback):
    begun = 0

    def _on_rollout_start(self):
        self.begun += 1

    def _on_step(self):
        return self.begun <= 2


def save_weights(policy, file):
    save_file({name: weight.detach() for name, weight in policy.named_parameters() if weight.requires_grad}, file)


def write_inputs():
    tiny.model(n_embd=8, n_layer=1, n_positions=16, initializer_range=0.3).save_pretrained("tiny")
    tiny.tokenizer().save_pretrained("tiny")
    tiny.model(seed=1, n_embd=8, n_layer=1, n_positions=160, initializer_range=0.3).save_pretrained("roomy")
    tiny.tokenizer().save_pretrained("roomy")
    Path("mine.py").write_text(MINE)
    Path("echo.py").write_text(ECHO)
    shutil.copy(plain.__file__, "plain.py")
    prompts = [*tiny.PROMPTS, "c", "d a", "h", "g f"]
    for name, rows in ("train", prompts), ("repeated", prompts * 3):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"prompt": p, "answer": f"good {p}"}) + "\n" for p in rows))
    pairs = ({"prompt": p, "chosen": f" good {p}", "rejected": " bad"} for p in prompts)
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def config_of(model, algorithm, data):
    return (
        f"model: {{{MODEL}, {model}}}\n"
        f"data: {{train: {data}.jsonl, ground_truth: answer, eval_size: 3}}\nalgorithm: {{{algorithm}}}\n{COMMON}"
    )


def write_run(name, config):
    Path(f"{name}.yaml").write_text(config)
    if name == "sharded":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "-m", "rl4text"]
        subprocess.run([*torchrun, "train", f"{name}.yaml", f"run.output={name}", "run.iterations=2"], check=True)
    else:
        rl4text.train(f"{name}.yaml", run={"output": name, "callbacks": [StopAfterTwo()]})
    shutil.copytree(name, "out")
    save_weights(rl4text.train(f"{name}.yaml", resume=True).policy, f"{name}.safetensors")
    shutil.rmtree("out")


def write_zips():
    settings = {"name": "./tiny", "precision": "float32", "device": "cpu"}
    ours = {"policy_kwargs": {"model": settings}, "adam_eps": 1e-3}
    stock = {"policy_kwargs": {"model": settings, "optimizer_kwargs": {"eps": 1e-3}}, "n_steps": 8, "batch_size": 32}
    for name, cls, keys in ("ours", rl4text.PPO, ours), ("stock", stable_baselines3.PPO, stock):
        trainer = cls(rl4text.TextPolicy, tiny.vec_env(), learning_rate=1e-2, seed=0, n_epochs=1, **keys)
        trainer.learn(64).save(f"{name}.zip")
        trainer = cls.load(f"{name}.zip", tiny.vec_env()).learn(64, reset_num_timesteps=False)
        save_weights(trainer.policy, f"{name}.safetensors")
    trainer.policy.save("policy.pt")


def new_learner():
    model = {"name": "./tiny", "precision": "float32", "device": "cpu"}
    return rl4text.Learner(model, algorithm={"id": "grpo", "learning_rate": 1e-2, "adam_eps": 1e-3})


def take_a_step(learner):
    rollouts = learner.sample(tiny.PROMPTS, n=8, max_new_tokens=5)
    learner.backward(learner.score(rollouts, rewards=["mine.py:goodness"]))
    learner.step()


def write_learner():
    with new_learner() as learner:
        take_a_step(learner)
        learner.save("learner")
        take_a_step(learner)
        save_weights(learner.policy, "learner.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_inputs()
        for name, settings in RUNS.items():
            write_run(name, config_of(*settings))
        for name, config in OTHER_RUNS.items():
            write_run(name, config)
        write_run("agent", AGENT)
        write_learner()
        assert main(["export", "grpo-lora", "exported"]) == 0
        assert (
            main(["sweep", "sft.yaml", "algorithm.learning_rate=[1e-2,2e-2]", "run.iterations=1", "run.output=sweep"])
            == 0
        )
        write_zips()
        Path("written-in.txt").write_text(f"{Path.cwd()}\n")
        shutil.copytree(scratch, target, ignore=shutil.ignore_patterns("__pycache__", ".lock", "report.html"))
