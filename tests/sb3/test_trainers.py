"""TextPolicy under stock SB3, and our trainers as SB3 algorithms."""

import contextlib
import json
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import stable_baselines3 as sb3
import torch
from safetensors import safe_open
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv
from transformers import AutoModelForCausalLM, AutoTokenizer

import rl4text
from rl4text import RunError, TextGenEnv, TextPolicy, UsageError
from rl4text.training import archive
from tests import tiny
from tests.algorithms.test_learning import Scripted, iterate, weights


def stock(env, model, **kwargs):
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "learning_rate": 2e-3, "seed": 0, "device": "cpu"}
    return sb3.PPO(
        TextPolicy, env, policy_kwargs={"model": {"name": model, "precision": "float32"}, **kwargs}, **settings
    )


@pytest.fixture(scope="module")
def subprocess_env(tiny_folder):
    env = make_vec_env(TextGenEnv, 2, vec_env_cls=SubprocVecEnv, env_kwargs=tiny.env_kwargs(tokenizer=tiny_folder))
    with contextlib.closing(env):
        yield env


def test_stock_ppo_learns_in_subprocesses_and_all_its_tools_work(subprocess_env, tiny_folder, tmp_path):
    model = stock(subprocess_env, tiny_folder)
    before, _ = evaluate_policy(model, subprocess_env, 20, deterministic=False)
    after, _ = evaluate_policy(model.learn(1000), subprocess_env, 20, deterministic=False)
    assert after > before + 0.3

    model.save(tmp_path / "saved")
    loaded = sb3.PPO.load(tmp_path / "saved", device="cpu")
    assert torch.equal(weights(loaded.policy), weights(model.policy))
    assert loaded.predict(tiny.env().reset(seed=0)[0], deterministic=True)[0] == tiny.GOOD

    model.policy.save_pretrained(tmp_path / "tuned")
    net, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"),
        AutoTokenizer.from_pretrained(tmp_path / "tuned"),
    )
    expected = net.generate(torch.tensor([tiny.ids("b c")]), max_new_tokens=3)[0, 2:]
    assert model.policy.generate(["b c"], temperature=0, max_new_tokens=3) == [f" {tokenizer.decode(expected)}"]


def test_our_ppo_learns_on_stock_subprocesses(subprocess_env, tiny_folder):
    model = rl4text.PPO(
        TextPolicy, subprocess_env, 2e-3, 32, 32, policy_kwargs={"model": tiny_folder}, kl_coef=0, seed=0
    )
    assert (model.n_steps, model.batch_size, model.loop.n_episodes) == (35, 35, 14)
    assert evaluate_policy(model.learn(1200), subprocess_env, 20, deterministic=False)[0] > 0.5


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "bart"])
@pytest.mark.filterwarnings("ignore:You are trying to run")
def test_stock_sb3_sees_the_pretrained_models_probabilities(architecture):
    net = tiny.model(architecture)
    model = stock(tiny.vec_env(2), net, sampling={"temperature": 0.7, "top_k": 6, "min_new_tokens": 2})
    model.n_epochs, model.lr_schedule = 1, lambda _: 0.0
    model.learn(1)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-8
    buffer, pretrained = model.rollout_buffer, tiny.model(architecture).eval()
    for row in range(0, 64, 5):
        ids, mask, (start,) = (
            buffer.observations[key][row].astype(int) for key in ("input_ids", "attention_mask", "prompt_length")
        )
        tokens = [*ids[start : mask.sum()].tolist(), int(buffer.actions[row, 0])]
        expected = tiny.plain_logp(pretrained, ids[:start].tolist(), tokens, 0.7)[-1].item()
        assert buffer.log_probs[row].item() == pytest.approx(expected, abs=1e-4)
        assert tiny.EOS not in tokens[:2]


def test_stock_sb3_saves_a_loaded_model_with_lora_and_a2c_trains_it(tmp_path):
    policy_kwargs = {"model": {"name": tiny.model("t5"), "lora": {"r": 2}, "critic": "separate"}}
    env = tiny.vec_env(2, reward_function=Scripted(1))
    model = sb3.A2C(TextPolicy, env, policy_kwargs=policy_kwargs, device="cpu")
    before = weights(model.policy.lm)
    model.learn(20).save(tmp_path / "saved")
    assert not torch.equal(weights(model.policy.lm), before)
    assert torch.equal(weights(sb3.A2C.load(tmp_path / "saved", device="cpu").policy), weights(model.policy))


@pytest.mark.slow
def test_the_documented_script_runs_as_it_stands(shared_data, tmp_path):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    script = page.split("## With Stable-Baselines3")[1].split("```python\n")[1].split("```")[0]
    (tmp_path / "script.py").write_text(script.replace("learn(256)", "learn(64)"))
    shutil.copytree(shared_data / "bleurt/sentencepiece", tmp_path / "checkpoints/BLEURT-20")
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "tuned/model.safetensors").exists()


def test_callbacks_are_called_once_for_every_n_envs_tokens(tmp_path):
    class Watching(BaseCallback):
        rewards, episodes = 0, ()

        def _on_step(self):
            assert self.num_timesteps == 8 * self.n_calls
            self.rewards += self.locals["rewards"].sum()
            self.episodes += tuple(info["episode"]["r"] for info in self.locals["infos"] if info)
            return True

    watching = Watching()
    saving = CheckpointCallback(10, str(tmp_path))
    evaluating = EvalCallback(tiny.vec_env(2), best_model_save_path=str(tmp_path), eval_freq=10, verbose=0)
    trainer = tiny.trainer(tensorboard_log=str(tmp_path)).learn(200, [watching, saving, evaluating])
    assert 200 <= trainer.num_timesteps < 240
    assert watching.rewards == pytest.approx(sum(watching.episodes)) and watching.rewards > 0
    assert rl4text.PPO.load(tmp_path / "rl_model_160_steps.zip").num_timesteps == 160
    assert rl4text.PPO.load(tmp_path / "best_model.zip", custom_objects={"n_epochs": 2}).policy.generate("a")
    assert list(tmp_path.glob("PPO_1/events.*"))
    assert tiny.trainer().learn(10_000, StopTrainingOnMaxEpisodes(2)).num_timesteps < 100


def test_sb3s_schedules_and_target_kl_keep_their_meaning():
    trainer = tiny.trainer(learning_rate=lambda left: 1e-3 * left, sampling={"min_new_tokens": 5}).learn(160)
    assert trainer.policy.optimizer.param_groups[0]["lr"] == pytest.approx(2.5e-4)
    env = tiny.vec_env(reward_function=Scripted(0, 1))
    trainer = tiny.trainer(env=env, learning_rate=0.05, n_epochs=10, target_kl=1e-3).learn(1)
    assert 1 <= next(iter(trainer.policy.optimizer.state.values()))["step"] < 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"id": "grpo", "group_size": 3}, r"group_size \(3\) must divide n_envs"),
        ({"id": "grpo", "group_size": 1}, "group_size must be at least 2"),
        ({"id": "grpo", "vf_coef": 1}, "vf_coef does not apply to grpo"),
        ({"id": "grpo", "model_keys": {"critic": "shared"}}, r"model\.critic does not apply"),
        ({"learning_rte": 1}, "Did you mean learning_rate"),
        ({"model_keys": {"lora": {"rank": 2}}}, r"unknown key model\.lora\.rank"),
        ({"model_keys": {"device": "cuda:99"}}, r"model\.device 'cuda:99' cannot be used"),
        ({"net": "no/such/model"}, "Cannot load the model no/such/model"),
    ],
)
def test_a_mistake_names_its_key(keys, message):
    with pytest.raises(UsageError, match=message):
        tiny.trainer(**keys)


def test_limits_past_the_models_context_are_refused():
    with pytest.raises(UsageError, match="do not fit the model's context of 64 tokens"):
        tiny.trainer(env=tiny.vec_env(max_prompt_length=60))


@pytest.mark.parametrize("name", ["folder", "file.zip"])
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_loaded_checkpoint_goes_on_exactly(name, named, lora, tiny_folder, tmp_path):
    model_keys = {"lora": lora, "critic": "separate"}
    trainer = tiny.trainer(
        net=tiny_folder if named else None, model_keys=model_keys, learning_rate=1e-2, kl_target=0.01
    )
    trainer.learn(60).save(tmp_path / name)
    loaded = rl4text.PPO.load(tmp_path / name, tiny.vec_env(), device="cpu")
    for one in trainer, loaded:
        one.learn(60, reset_num_timesteps=False)
    assert loaded.num_timesteps == trainer.num_timesteps
    assert torch.equal(weights(loaded.policy), weights(trainer.policy))
    files = zipfile.ZipFile(tmp_path / name).namelist() if name.endswith(".zip") else (tmp_path / name).rglob("*.*")
    assert {Path(file).suffix for file in files} <= {".json", ".safetensors", ".jinja", ""}


def test_a_checkpoint_holds_no_frozen_weights(tiny_folder, tmp_path):
    tiny.trainer("grpo", tiny_folder, model_keys={"lora": {"r": 2}}, kl_coef=0.1).save(tmp_path / "saved")
    names = safe_open(tmp_path / "saved" / "weights.safetensors", "pt").keys()
    assert names and all("lora_" in name and name.startswith("policy.") for name in names)


def test_loading_runs_no_code_that_a_checkpoint_names(tiny_folder, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef loss(rollouts, logp): ...")
    tiny.trainer(net=tiny_folder).save(tmp_path / "saved")
    record = json.loads((path := tmp_path / "saved" / archive.RECORD).read_text())
    record["algorithm"]["loss"] = f"{tmp_path}/own.py:loss"
    record["model"]["args"] = {"trust_remote_code": True}
    path.write_text(json.dumps(record))
    with pytest.warns(UserWarning) as warnings:
        loaded = rl4text.PPO.load(tmp_path / "saved")
    assert "own.py:loss" in str([str(warning.message) for warning in warnings])
    assert not (tmp_path / "ran").exists()
    assert loaded.policy.settings.args == {"trust_remote_code": False}


@pytest.mark.parametrize("name", ["folder", "file.zip"])
def test_a_full_disk_leaves_the_previous_checkpoint(name, tmp_path):
    trainer = tiny.trainer(learning_rate=1e-2)
    trainer.save(tmp_path / name)
    saved = weights(trainer.policy)
    iterate(trainer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(RunError, match="Cannot write the checkpoint"):
            trainer.save(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert torch.equal(weights(rl4text.PPO.load(tmp_path / name).policy), saved)


def test_what_is_no_checkpoint_is_neither_loaded_nor_overwritten(tmp_path):
    (tmp_path / "notes.zip").write_text("mine")
    for path, message in (
        (tmp_path, "is no checkpoint"),
        (tmp_path / "notes", "damaged"),
        (tmp_path / "x", "no checkpoint at"),
    ):
        with pytest.raises(UsageError, match=message):
            rl4text.PPO.load(path)
    with pytest.raises(UsageError, match="holds other files"):
        tiny.trainer().save(tmp_path)
    assert (tmp_path / "notes.zip").read_text() == "mine"


def test_a_checkpoint_of_format_1_opens_whole():
    """The folder and these figures were written once, and must never be made again."""
    folder = Path(__file__).parents[1] / "algorithms/format-1"
    expected = json.loads((folder / "expected.json").read_text())
    trainer = rl4text.NLPO.load(folder / "checkpoint", tiny.vec_env())
    loop, state = trainer.loop, trainer.policy.optimizer.state.values()
    found = {
        "policy": weights(trainer.policy).abs().sum().item(),
        "reference": weights(loop.learner.passes.frozen["reference"]).abs().sum().item(),
        "mask": weights(loop.learner.passes.frozen["mask"]).abs().sum().item(),
        "moments": sum(moments["exp_avg"].abs().sum().item() for moments in state),
        "kl_coef": loop.learner.state.adapted["kl_coef"],
        "iterations": loop.learner.state.iterations,
        "prompts": loop.learner.state.tasks["drawn"],
        "timesteps": trainer.num_timesteps,
    }
    assert found == pytest.approx(expected, rel=1e-5)
    assert iterate(trainer)[0]["step"] == expected["iterations"] + 1


@pytest.mark.parametrize(("architecture", "target"), [("gpt2", "lm_head"), ("gpt2", "wte"), ("llama", "lm_head")])
@pytest.mark.filterwarnings("ignore")
def test_lora_on_tied_weights_is_merged_into_its_own_side(architecture, target, tmp_path):
    net, lora = tiny.model(architecture, tie_word_embeddings=True), {"r": 2, "target_modules": [target]}
    trainer = tiny.trainer(
        net=net, env=tiny.vec_env(reward_function=Scripted(0, 1)), model_keys={"lora": lora}, learning_rate=0.1
    )
    trainer.learn(1).policy.save_pretrained(tmp_path)
    ids = torch.tensor([[4, 5, 6]])
    found = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    torch.testing.assert_close(found, trainer.policy.lm.net(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_reference_or_mask_that_the_checkpoint_lacks_starts_as_its_policy(tmp_path):
    tiny.trainer(kl_coef=0).save(tmp_path / "saved")
    loaded = rl4text.PPO.load(tmp_path / "saved", id="nlpo", kl_coef=0.1)
    for model in loaded.learner.passes.frozen["reference"], loaded.learner.passes.frozen["mask"]:
        assert torch.equal(weights(model), weights(tiny.model()))


def test_a_warmup_carries_over_calls_of_learn_and_a_dropped_schedule_is_pointed_out(tmp_path):
    trainer, rates = tiny.trainer(learning_rate=lambda _: 1e-4, warmup=4), []
    for _ in range(5):
        rates.append(trainer.learn(8, reset_num_timesteps=False).policy.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([2.5e-5, 5e-5, 7.5e-5, 1e-4, 1e-4])
    trainer.save(tmp_path / "saved")
    with pytest.warns(UserWarning, match="learning_rate was a function"):
        rl4text.PPO.load(tmp_path / "saved")


def test_after_too_many_failures_callbacks_see_neither_the_steps_nor_an_end():
    class Counting(BaseCallback):
        def _on_step(self):
            return True

        def _on_training_end(self):
            pytest.fail("SB3 does not end its callbacks after an error")

    trainer, counting = tiny.trainer(env=tiny.vec_env(reward_function=lambda completion: 1 / 0)), Counting()
    with pytest.raises(rl4text.RewardError):
        trainer.learn(1, counting)
    assert (counting.n_calls, trainer.num_timesteps) == (0, 0)


def test_a_subclass_of_the_policy_may_bring_its_own_value_head():
    class Deeper(TextPolicy):
        def __init__(self, *arguments, **keys):
            super().__init__(*arguments, **keys)
            self.value_head = torch.nn.Sequential(torch.nn.Linear(32, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
            self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

    trainer = rl4text.PPO(Deeper, tiny.vec_env(), 0.1, policy_kwargs={"model": tiny.model()})
    before = weights(trainer.policy.value_head)
    assert not torch.equal(weights(trainer.learn(1).policy.value_head), before)


def test_a_weight_that_is_frozen_halfway_is_saved_with_its_moments(tiny_folder, tmp_path):
    trainer = tiny.trainer(net=tiny_folder, learning_rate=1e-2).learn(60)
    trainer.policy.lm.net.get_input_embeddings().requires_grad_(False)
    trainer.save(tmp_path / "saved")
    before = {weight: state["exp_avg"].clone() for weight, state in trainer.policy.optimizer.state.items()}
    assert torch.equal(weights(rl4text.PPO.load(tmp_path / "saved", device="cpu").policy), weights(trainer.policy))
    trainer.set_parameters(tmp_path / "saved")
    assert all(torch.equal(trainer.policy.optimizer.state[weight]["exp_avg"], old) for weight, old in before.items())


def test_what_was_frozen_in_a_model_object_stays_frozen_after_loading(tmp_path):
    (net := tiny.model()).get_input_embeddings().requires_grad_(False)
    trainer = tiny.trainer(net=net, learning_rate=1e-2)
    trainer.learn(60).save(tmp_path / "saved")
    loaded = rl4text.PPO.load(tmp_path / "saved", tiny.vec_env(), device="cpu")
    for one in trainer, loaded:
        one.learn(60, reset_num_timesteps=False)
    assert torch.equal(weights(loaded.policy), weights(trainer.policy))


def test_after_ctrl_c_in_a_turn_a_failing_reward_raises_again():
    errors = [KeyboardInterrupt, ZeroDivisionError]

    def reward(completion):
        raise errors[0]

    env = make_vec_env(TextGenEnv, 2, env_kwargs=tiny.env_kwargs(reward_function=reward))
    trainer = tiny.trainer(env=env)
    with pytest.raises(KeyboardInterrupt):
        trainer.learn(60)
    del errors[0]
    assert all(env.get_attr("_raises_failures"))
    with pytest.raises(rl4text.RewardError):
        evaluate_policy(trainer, env, n_eval_episodes=2)


def test_the_default_learning_rate_is_that_of_a_config():
    assert tiny.trainer(model_keys={"lora": True}).learn(1).policy.optimizer.param_groups[0]["lr"] == 4e-4
    assert tiny.trainer(model_keys={"lora": True}, learning_rate=1e-5).algorithm.learning_rate == 1e-5
