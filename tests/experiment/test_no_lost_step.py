"""Whatever ends a run, its last whole iteration is saved, and the remedy is allowed on resume."""

import io
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from stable_baselines3.common.callbacks import BaseCallback, LogEveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import rl4text
from benchmarks.kill_and_resume import contents
from rl4text.experiment.config.changes import allowed
from rl4text.experiment.config.schema import Config
from rl4text.experiment.evaluation.figures import Evaluation
from rl4text.models.decoding.decoder import Decoder
from rl4text.models.lm import LanguageModel
from rl4text.models.model import Model, Policy
from rl4text.rewards import Reward
from rl4text.training.learner import Learner
from rl4text.training.writer import wait_for_writes
from tests import tiny
from tests.algorithms.test_learning import weights


def reward(project, name, **keys):
    return "rewards=" + json.dumps({"id": f"{project.folder}/mine.py:{name}", **keys})


def saved_steps(project):
    return sorted(int(path.name) for path in (project.out / "checkpoints").iterdir())


def final_weights(run):
    return load_file(Path(run, "model/model.safetensors"))


def test_odd_extras_and_scores_past_float32_cost_at_most_their_completion(project):
    project.add_code(
        "import sympy\n"
        "def odd(prompt):\n"
        "    circle = []\n"
        "    circle.append(circle)\n"
        "    extras = {'x': sympy.sympify('x+1'), 'huge': 2**2000, 'circle': circle, 'large': 1e308}\n"
        "    return {'score': -1e39 if prompt == 'a' else 1, **extras}\n"
    )
    project.train(reward(project, "odd"), "run.iterations=2")
    rows = project.read("rollouts/1.jsonl")
    assert [row["score"] for row in rows] == [None if row["input"] == "a" else 1 for row in rows]
    assert {row["extras"]["odd/x"] for row in rows} == {"x + 1"}
    assert project.read("metrics.jsonl")[1]["reward/failed"] == sum(row["input"] == "a" for row in rows) > 0


def test_the_count_of_an_extra_that_some_rows_lack_is_a_metric(project):
    project.add_code("def some(prompt): return {'score': 1, 'all': 2, **({'late': 1} if len(prompt) > 1 else {})}")
    project.train(reward(project, "some"), "run.iterations=1")
    line, rows = project.read("metrics.jsonl")[1], project.read("rollouts/1.jsonl")
    counts = {key: value for key, value in line.items() if "counts/" in key}
    assert counts == {"counts/some/late": sum(len(row["input"]) > 1 for row in rows), "eval/counts/some/late": 1}


class Touchy(Reward):
    def __call__(self, completions):
        return [1.0] * len(completions)

    def per_token(self, completion):
        return 0.25 / (completion.sample.prompt != "a")


@pytest.mark.parametrize("on_failure", [None, -2])
@pytest.mark.parametrize("vec_env_cls", [None, lambda fns: rl4text.TextVecEnv(fns, n_workers=0)])
def test_a_per_token_reward_that_raises_fails_its_completion(vec_env_cls, on_failure):
    kwargs = tiny.env_kwargs(reward_function=Touchy().with_options(on_failure=on_failure))
    env = make_vec_env(rl4text.TextGenEnv, 16, env_kwargs=kwargs, vec_env_cls=vec_env_cls)
    rollouts = tiny.gather(tiny.trainer(env=env)).sampled
    assert {completion.sample.prompt for completion in rollouts.completions} > {"a"}
    for completion, score, paid in zip(rollouts.completions, rollouts.scores, rollouts.rewards_BT.sum(1), strict=True):
        if completion.sample.prompt == "a":
            assert (score.value, paid) == (on_failure, on_failure or 0) and "ZeroDivisionError" in score.error
        else:
            assert (score.error, paid) == (None, 1 + 0.25 * len(completion.token_ids))


TALK = """
import os, random, time
import rl4text

class Talk(rl4text.TextGenEnv):
    def __init__(self, *, fault=None, **kwargs):
        super().__init__(**kwargs, eos_token_ids=range(4, 18), max_turns=3)
        self.fault = fault

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        if self.fault == "reset" and self.sample.prompt == "c":
            raise OSError("no database")
        return result

    def reply(self, messages):
        if self.sample.prompt == "c" and len(messages) > 2:
            if self.fault == "kill":
                os._exit(9)
            if self.fault == "raise":
                raise KeyError("no move")
            if self.fault == "huge":
                return rl4text.Reply("a", reward=1e39)
        return rl4text.Reply("a", reward=random.random())
"""


@pytest.mark.parametrize(
    ("fault", "n_workers", "error"),
    [("kill", 1, "9"), ("raise", 0, "KeyError"), ("reset", 0, "no database"), ("huge", 0, "add up to")],
)
def test_an_environment_that_fails_loses_that_episode_and_no_other(project, fault, n_workers, error):
    project.add_code(TALK)
    keys = f"env.id={project.folder}/mine.py:Talk", "env.n_envs=6", "env.max_episode_length=12", "run.iterations=1"
    keys += "data.eval=null", "sampling.top_k=12"
    project.train(*keys, "run.output=sound")
    project.train(*keys, f"env.args.fault={fault}", f"env.n_workers={n_workers}")
    rows, sound = project.read("rollouts/1.jsonl"), project.read(Path.cwd() / "sound/rollouts/1.jsonl")
    if fault == "kill":  # New episodes take the place of those that were lost with the worker.
        assert [row["input"] for row in rows if not row["error"]] == [r["input"] for r in sound if r["input"] != "c"]
    else:
        assert [row for row in rows if row["input"] != "c"] == [row for row in sound if row["input"] != "c"]
    (failed,) = (row for row in rows if row["input"] == "c")
    assert failed["score"] is None and error in failed["error"]
    assert project.read("metrics.jsonl")[0]["reward/failed"] == 1


def test_an_environment_that_never_starts_ends_the_run_whatever_the_rate(project):
    project.add_code(TALK)
    project.write_rows([{"prompt": "c", "answer": "a"}])
    keys = f"env.id={project.folder}/mine.py:Talk", "env.args.fault=reset", "run.max_failure_rate=1"
    status, _, errors = project.run("train", project.config, *keys)
    assert status == 1 and "The environment failed on 8 of 8" in errors and "no database" in errors


def test_rewards_and_replies_that_draw_random_numbers_resume_exactly(project):
    project.add_code(TALK + "import numpy\ndef noisy(completion): return random.random() + numpy.random.rand()")
    keys = reward(project, "noisy"), f"env.id={project.folder}/mine.py:Talk", "env.max_episode_length=12"
    project.train(*keys, "run.output=whole")
    project.train(*keys, "run.iterations=2")
    project.train(*keys, "--resume")
    assert contents(project.out) == contents(Path("whole"))
    assert len({row["score"] for step in (1, 2) for row in project.read(f"rollouts/{step}.jsonl")}) == 16


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_it_saves_before_it_evaluates_and_resume_makes_up_the_evaluation(project, monkeypatch, request, number):
    before = signal.signal(number, signal.SIG_DFL)  # The tests may run under nohup.
    request.addfinalizer(lambda: signal.signal(number, before))
    keys = "run.save_every=0", "run.iterations=6"
    project.train(*keys, "run.output=whole")
    on_disk = []

    def stopped(evaluation, collector, passes, step, evaluate=Evaluation.__call__):
        if step == 4:
            wait_for_writes()
            on_disk.extend(saved_steps(project))
            os.kill(os.getpid(), number)
        return evaluate(evaluation, collector, passes, step)

    with monkeypatch.context() as patch:
        patch.setattr(Evaluation, "__call__", stopped)
        assert project.run("train", project.config, *keys)[0] == 128 + number
    *earlier, last = project.read("metrics.jsonl")
    assert on_disk == [2, 4] and last["step"] == 4 and "eval/reward" not in last

    for file, lines in ("metrics.jsonl", earlier), (".pending.jsonl", [last]):  # As a SIGKILL would have left them.
        (project.out / file).write_text("".join(json.dumps(line) + "\n" for line in lines))
    project.train(*keys, "--resume")
    assert contents(project.out) == contents(Path("whole"))


def test_a_signal_before_the_first_step_of_an_update_does_not_wait_for_it(project, monkeypatch):
    project.train("run.output=whole")

    def stopped(model, *arguments, forward=Model.forward, **keys):
        if torch.is_grad_enabled() and (project.out / "rollouts/4.jsonl").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        return forward(model, *arguments, **keys)

    with monkeypatch.context() as patch:
        patch.setattr(Model, "forward", stopped)
        assert project.run("train", project.config)[0] == 143
    assert saved_steps(project) == [2, 3]
    project.train("--resume")
    assert contents(project.out) == contents(Path("whole"))


def short_of_memory(monkeypatch, method, too_large):
    """The allocator's own error, whenever `method` gets more rows than there is room for."""
    owner = Decoder if method == "decode" else LanguageModel
    original = getattr(owner, method)

    def limited(lm, prompts, *arguments, **keys):
        result = original(lm, prompts, *arguments, **keys)
        if hasattr(getattr(lm, "model", lm), "fuses") and too_large(len(prompts)):
            torch.empty(2**60, dtype=torch.uint8)
        return result

    monkeypatch.setattr(owner, method, limited)


@pytest.mark.parametrize(
    ("method", "key"), [("states", "algorithm.micro_batch_size"), ("decode", "sampling.max_batch")]
)
def test_out_of_memory_it_goes_on_with_fewer_rows_to_the_same_weights(project, monkeypatch, caplog, method, key):
    keys = "algorithm.minibatch_size=8", "algorithm.adam_eps=1e-3", "model.critic=separate"
    project.train(*keys, "run.output=roomy")
    short_of_memory(monkeypatch, method, lambda rows: rows > 3)
    project.train(*keys)
    assert f"on 4 completions at once, and goes on with 2. To start so, set {key}." in caplog.text
    assert caplog.text.count("ran out of memory") == 2
    torch.testing.assert_close(final_weights(project.out), final_weights("roomy"), atol=1e-5, rtol=0)


def test_a_gradient_that_was_half_added_when_memory_ran_out_is_not_counted(monkeypatch):
    trainer, calls = tiny.trainer(micro_batch_size=4), iter(range(100))
    rollouts = tiny.annotated(trainer)
    expected = tiny.backward(trainer, rollouts), [weight.grad.clone() for weight in trainer.policy.parameters()]
    short_of_memory(monkeypatch, "states", lambda rows: next(calls) == 1)
    found = tiny.backward(trainer, rollouts), [weight.grad for weight in trainer.policy.parameters()]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("steps_made", "saved"), [(12, 3), (14, 4)])
def test_out_of_memory_on_one_row_it_saves_and_advises(project, monkeypatch, steps_made, saved):
    """An iteration has four steps. Those that were made cannot be taken back, and count as a shorter one."""
    steps = []
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "step", lambda *arguments, step=Policy.step: steps.append(1) or step(*arguments))
        short_of_memory(patch, "states", lambda rows: len(steps) == steps_made and torch.is_grad_enabled())
        status, _, errors = project.run("train", project.config, "run.iterations=5", "run.eval_every=0")
    assert status == 1 and "even on one completion. Lower env.max_episode_length" in errors
    assert saved_steps(project)[-1] == project.read("metrics.jsonl")[-1]["step"] == saved
    project.train("--resume", "run.iterations=5", "model.gradient_checkpointing=true")


def test_an_evaluation_that_mostly_failed_decides_nothing(project, caplog):
    project.add_code(
        "def flaky(prompts, trainer_state):\n"
        "    if trainer_state.global_step == 3 and prompts[0] in ('h', 'g f', 'e'):\n"
        "        return [1 / (prompt == 'h') for prompt in prompts]\n"
        "    return [0.5 * (trainer_state.global_step == 1)] * len(prompts)\n"
    )
    keys = reward(project, "flaky", scope="completion"), "run.eval_every=1", "run.iterations=6"
    _, _, errors = project.run("train", project.config, *keys)
    assert [line["eval/reward"] for line in project.read("metrics.jsonl")] == [0, 0.5, 0, None, 0, 0, 0]
    assert "2 of 3 evaluated completions. That is over max_failure_rate" in caplog.text
    assert saved_steps(project) == [1, 5, 6] and "The best by eval/reward was step 1" in errors


def test_it_says_when_nothing_beat_the_start(project):
    project.add_code("def sinking(prompts, trainer_state): return [-trainer_state.global_step] * len(prompts)")
    _, _, errors = project.run("train", project.config, reward(project, "sinking"))
    assert "No step beat the start: eval/reward was 0 ± 0, and later at most -2 ± 0." in errors and "best" not in errors


def test_rewards_see_the_runs_own_progress_everywhere(project):
    project.add_code(
        "import rl4text\n"
        "def share(prompts, trainer_state):\n"
        "    return [trainer_state.global_step / trainer_state.max_steps] * len(prompts)\n"
        "class Scoring(rl4text.TextGenEnv):\n"
        "    def step(self, action): return super().step(action)\n"
    )
    in_step = f"env.id={project.folder}/mine.py:Scoring", "env.n_workers=1"
    for output, keys in ("first", ()), ("second", ()), ("in-step", in_step):
        project.train(reward(project, "share"), f"run.output={output}", *keys)
        lines = project.read(Path.cwd() / output / "metrics.jsonl")
        assert [line["reward/mean"] for line in lines] == [None, 0, 0.25, 0.5, 0.75]
        assert [line["eval/reward"] for line in lines[::2]] == [0, 0.5, 1]
    assert "'good a' 0.0" in project.run("train", project.config, reward(project, "share"), "--dry-run")[1]


def test_a_remedy_is_allowed_on_resume_and_recorded(project):
    project.add_code("def patient(completion, retries=1): return len(completion)")
    project.train(reward(project, "patient"), "run.iterations=2")
    changes = "algorithm.learning_rate=1e-4", "sampling.temperature=0.5", "rewards.0.args.retries=5"
    project.train(reward(project, "patient"), "--resume", *changes)
    assert [line["learning_rate"] for line in project.read("metrics.jsonl")[1:]] == [2e-3, 2e-3, 1e-4, 1e-4]
    assert project.read("changes.jsonl") == [
        {"step": 2, "key": "rewards.0.args.retries", "before": None, "now": 5, "evaluated_until": 2},
        {"step": 2, "key": "sampling.temperature", "before": 1.0, "now": 0.5, "evaluated_until": 2},
        {"step": 2, "key": "algorithm.learning_rate", "before": 2e-3, "now": 1e-4},
    ]


def test_what_a_built_ins_score_means_cannot_change_on_resume(project):
    project.train('rewards={"id": "regex", "args": {"pattern": "good"}}')
    status, _, errors = project.run(
        "train", project.config, "--resume", 'rewards={"id": "regex", "args": {"pattern": "a"}}'
    )
    assert status == 2 and "rewards.0.args.pattern was 'good'" in errors


def test_a_judge_may_be_given_more_retries_but_not_another_rubric():
    def config(**args):
        return Config.parse({"model": "m", "data": {"train": ["a"]}, "rewards": {"id": "judge", "args": args}})

    before, patient, strict = config(max_retries=1), config(max_retries=9, max_wait=900), config(rubric="Be strict.")
    found = allowed(before.resolved(), patient.resolved(), patient, "run")
    assert [(change.key[-1], change.now) for change in found] == [("max_retries", 9), ("max_wait", 900)]
    with pytest.raises(rl4text.UsageError, match=r"rewards\.0\.args\.rubric was None"):
        allowed(before.resolved(), strict.resolved(), strict, "run")


def test_resume_warns_of_code_that_has_changed(project, caplog):
    project.train("run.iterations=1")
    project.train("run.iterations=2", "--resume")
    assert "has changed" not in caplog.text
    project.add_code("# Edited.")
    project.train("--resume")
    assert f"{project.folder}/mine.py has changed" in caplog.text
    assert [(line["step"], line["file"]) for line in project.read("changes.jsonl")] == [
        (2, f"{project.folder}/mine.py")
    ]


def test_weights_that_diverged_are_not_what_a_lower_learning_rate_resumes(project, monkeypatch):
    def wrecking(policy, *arguments, step=Policy.step):
        if (project.out / "rollouts/4.jsonl").exists():
            next(policy.parameters()).data.fill_(1e38)
        return step(policy, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Policy, "step", wrecking)
        status, _, errors = project.run("train", project.config, "run.iterations=6")
    assert status == 1 and "Lower the learning rate" in errors and "Step 2 of 6 is saved" in errors
    project.train("--resume", "run.iterations=6", "algorithm.learning_rate=1e-4")
    assert all(weight.abs().max() < 10 for weight in final_weights(project.out).values())


def zero_the_end(file):
    file.write_bytes(file.read_bytes()[:-4000] + bytes(4000))


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "weights.safetensors", 5000),
    "zeroed": lambda folder: zero_the_end(folder / "optimizer.safetensors"),
    "no JSON": lambda folder: (folder / "checkpoint.json").unlink(),
    "zeroed JSON": lambda folder: (folder / "checkpoint.json").write_bytes(bytes(900)),
    "another step": lambda folder: (file := folder / "checkpoint.json").write_text(
        file.read_text().replace('"iterations": 4', '"iterations": 0')
    ),
    "no weights": lambda folder: (folder / "weights.safetensors").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_found_and_the_one_before_is_used(project, damage, caplog):
    project.train()
    whole = contents(project.out)
    DAMAGE[damage](project.out / "checkpoints/4")
    if damage != "another step":  # Which only the run's folder can tell.
        with pytest.raises(rl4text.UsageError, match="damaged"):
            rl4text.PPO.load(project.out / "checkpoints/4")
    assert "Resuming from step 2." in project.run("train", project.config, "--resume")[2]
    assert "damaged" in caplog.text and (project.out / "unusable/4").exists()
    assert {name: value for name, value in contents(project.out).items() if "unusable" not in name} == whole


def test_with_no_whole_checkpoint_nothing_is_touched(project):
    project.train("run.iterations=1")
    DAMAGE["zeroed"](project.out / "checkpoints/1")
    before = contents(project.out)
    status, _, errors = project.run("train", project.config, "--resume")
    assert status == 2 and "There is no whole one before it" in errors
    assert contents(project.out) == before


def test_a_full_disk_under_the_model_gives_a_message_and_resume_writes_it(project, monkeypatch):
    def full(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch:
        patch.setattr(Policy, "save_pretrained", full)
        status, _, errors = project.run("train", project.config)
    assert status == 1 and f"error: Cannot write {project.out}/model: " in errors and "No space left" in errors
    project.train("--resume")
    assert final_weights(project.out)


def test_tensorboard_has_each_step_once_after_a_resume(project):
    project.train("run.tensorboard=true")
    DAMAGE["no JSON"](project.out / "checkpoints/4")
    project.train("run.tensorboard=true", "--resume")
    events = [event for file in (project.out / "tensorboard").iterdir() for event in EventFileLoader(str(file)).Load()]
    for tag, count in ("reward/mean", 4), ("eval/reward", 3):
        steps = [event.step for event in events for value in event.summary.value if value.tag == tag]
        assert len(steps) == len(set(steps)) == count


def test_sb3s_logging_callback_and_file_objects_work_as_there(tmp_path):
    trainer = tiny.trainer(learning_rate=1e-2)
    trainer.set_logger(configure(str(tmp_path), ["json"]))
    trainer.learn(64, LogEveryNTimesteps(16), log_interval=None)
    logged = [
        json.loads(line)["time/total_timesteps"] for line in (tmp_path / "progress.json").read_text().splitlines()
    ]
    assert logged == list(range(16, trainer.num_timesteps + 1, 16))

    trainer.save(file := io.BytesIO())
    assert torch.equal(weights(rl4text.PPO.load(file).policy), weights(trainer.policy))
    (other := tiny.trainer()).set_parameters(file)
    assert torch.equal(weights(other.policy), weights(trainer.policy))


def test_a_run_that_fails_in_its_first_iteration_resumes_from_step_0(project):
    project.add_code(
        "import os\ndef shy(prompt): return len(prompt) / (prompt in 'h g f e' or os.path.exists('mended'))"
    )
    assert project.run("train", project.config, reward(project, "shy"))[0] == 1
    assert saved_steps(project) == [0] and not (project.out / "model").exists()
    Path("mended").touch()
    project.train(reward(project, "shy"), "--resume")
    project.train(reward(project, "shy"), "run.output=whole")
    assert contents(project.out) == contents(Path("whole"))


def test_a_logger_that_fails_costs_no_step(project):
    class Breaking(BaseCallback):
        def _on_step(self):
            if self.model.learner.state.iterations == 2:
                self.logger.dump = lambda *_: 1 / 0
            return True

    with pytest.raises(ZeroDivisionError):
        rl4text.train(project.config, run={"callbacks": [Breaking()]})
    assert saved_steps(project) == [2, 3]


@pytest.mark.parametrize(
    ("numbers", "status", "n_steps", "saved"), [([signal.SIGTERM], 143, 12, [2, 3]), ([signal.SIGINT] * 2, 130, 9, [2])]
)
def test_a_signal_between_two_steps_of_an_update_changes_no_byte(project, monkeypatch, numbers, status, n_steps, saved):
    project.train("run.output=whole")
    steps, numbers = [], list(numbers)

    def stopped(model, *arguments, forward=Model.forward, **keys):
        while len(steps) == 9 and numbers:
            os.kill(os.getpid(), numbers.pop())
            patch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
        return forward(model, *arguments, **keys)

    with monkeypatch.context() as patch:
        patch.setattr(Policy, "step", lambda *arguments, step=Policy.step: steps.append(1) or step(*arguments))
        patch.setattr(Model, "forward", stopped)
        assert project.run("train", project.config)[0] == status
    assert (len(steps), saved_steps(project)) == (n_steps, saved)
    project.train("--resume")
    assert contents(project.out) == contents(Path("whole"))


def test_edits_to_the_runs_own_config_are_changes_too(project):
    project.train("run.iterations=2")
    config = project.out / "config.yaml"
    text = config.read_text().replace("iterations: 2", "iterations: 3")
    config.write_text(text.replace("id: ppo", "id: a2c"))
    assert "algorithm.id was 'ppo'" in project.run("train", config, "--resume")[2]
    config.write_text(text.replace("learning_rate: 0.002", "learning_rate: 0.001"))
    assert project.run("train", config, "--resume")[0] == 0
    assert [line["key"] for line in project.read("changes.jsonl")] == ["algorithm.learning_rate"]


def test_a_first_evaluation_that_failed_is_made_again_once_the_reward_is_mended(project):
    project.add_code("import os\ndef broken(prompt): return 1 / os.path.exists('mended')")
    assert project.run("train", project.config, reward(project, "broken"))[0] == 1
    Path("mended").touch()
    project.train(reward(project, "broken"), "--resume")
    assert [(line["step"], line["eval/reward"]) for line in project.read("metrics.jsonl")[::2]] == [
        (0, 1),
        (2, 1),
        (4, 1),
    ]


def test_a_run_that_ended_on_diverged_weights_starts_again_with_a_lower_rate(project, monkeypatch):
    keys = "train", project.config, "data.eval=null", "algorithm.minibatch_size=8", "--resume"
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "step", lambda policy, *_: next(policy.parameters()).data.fill_(1e38).max().item())
        patch.setattr(Learner, "check_weights", lambda _: None)  # As if the one row that it tries were still finite.
        assert project.run(*keys, "run.iterations=1")[0] == 0
    assert "have diverged" in project.run(*keys)[2]
    assert project.run(*keys, "algorithm.learning_rate=1e-4")[0] == 0
    assert sorted(path.name for path in (project.out / "unusable").iterdir()) == ["1", "model"]


def test_a_damaged_line_of_the_metrics_does_not_block_a_resume(project, caplog):
    project.train()
    lines = (project.out / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (project.out / "metrics.jsonl").write_bytes(b"".join([lines[0], bytes(40) + b"\n", *lines[2:]]))
    project.train("--resume", "run.iterations=5")
    assert [line["step"] for line in project.read("metrics.jsonl")] == [0, 2, 3, 4, 5] and "is damaged" in caplog.text


@pytest.mark.parametrize("id", ["sft", "dpo", "reward_model"])
@pytest.mark.parametrize("ruined_at", [3, 4, 5], ids=["between saves", "at a save", "at the end"])
def test_a_stage_that_diverges_stops_with_its_last_good_weights(project, monkeypatch, id, ruined_at):
    project.write_rows([{"prompt": prompt, "answer": "good", "chosen": "good", "rejected": "bad"} for prompt in "abcd"])
    keys, good = (f"algorithm.id={id}", "rewards=[]", "data.eval=null"), 4 if ruined_at == 5 else 2
    project.train(*keys, f"run.iterations={good}", "run.output=good")
    steps = []

    def ruining(policy, *arguments, step=Policy.step):
        steps.append(step(policy, *arguments))
        for weight in policy.lm.parameters() if len(steps) == ruined_at else ():
            weight.data.mul_(1e30)
        return steps[-1]

    monkeypatch.setattr(Policy, "step", ruining)
    status, _, errors = project.run("train", project.config, *keys, "run.iterations=5")
    assert (status, "has diverged" in errors, saved_steps(project)[-1]) == (1, True, good)
    torch.testing.assert_close(final_weights(project.out), final_weights("good"), atol=0, rtol=0)


def test_one_loss_that_is_not_finite_is_skipped_and_five_in_a_row_stop_the_run_with_a_save(project):
    project.add_code(
        "calls = iter(range(99))\n"
        "def loss(rollouts, logp_BT): return -logp_BT * (1 if next(calls) in (0, 2) else float('nan'))"
    )
    keys = "algorithm.id=sft", "algorithm.loss=project/mine.py:loss", "run.save_every=0", "run.eval_every=0"
    status, _, errors = project.run("train", project.config, *keys, "run.iterations=30")
    assert (status, "not finite in the last 5 updates" in errors, saved_steps(project)) == (1, True, [7])
