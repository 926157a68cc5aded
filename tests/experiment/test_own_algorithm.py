import json
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

import rl4text
from benchmarks.kill_and_resume import contents
from rl4text.algorithms import GRPOAlgorithm, PPOAlgorithm
from tests import tiny
from tests.algorithms.test_learning import Scripted, iterate, weights

EXAMPLE = Path(__file__).parents[2] / "configs/own_algorithm.py"


@pytest.fixture
def median(project):
    shutil.copy(EXAMPLE, project.folder)
    own = "  id: own_algorithm.py:Median\n  group_size: 4\n  margin: 0.05\n  learning_rate"
    project.config.write_text(project.config.read_text().replace("  learning_rate", own))
    return project


def test_a_class_in_a_file_trains_with_its_keys_and_its_metric_reaches_the_report(median):
    median.train()
    for line in median.read("metrics.jsonl")[1:]:
        scores = [row["score"] for row in median.read(f"rollouts/{line['step']}.jsonl")]
        counted = [abs(score - statistics.median(scores[n // 4 * 4 :][:4])) > 0.05 for n, score in enumerate(scores)]
        assert line["median/counted"] == statistics.mean(counted)
    assert any(line.get("median/counted") for line in median.read("metrics.jsonl"))
    assert median.run("report", median.out)[0] == 0
    assert "median/counted" in (median.out / "report.html").read_text()

    median.train("run.output=halves", "run.iterations=2")
    assert median.run("train", "halves/config.yaml", "--resume", "run.iterations=4")[0] == 0
    assert contents(Path("halves")) == contents(median.out)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("algorithm.margn=1", "unknown key algorithm.margn. Did you mean margin?"),
        ("algorithm.margin=wide", "algorithm.margin should be a valid number"),
        ("algorithm.vf_coef=1", "algorithm.vf_coef does not apply to"),
        ("algorithm.id=project/mine.py:goodness", "algorithm.id should be a subclass of"),
        ("algorithm.id=project/own_algorithm.py:Medain", "Did you mean Median?"),
    ],
)
def test_a_mistake_in_it_names_its_key(median, key, message):
    status, _, errors = median.run("train", median.config, key)
    assert status == 2 and message in errors


def test_load_runs_the_class_only_when_it_is_given_again(median):
    median.train("run.iterations=1")
    with pytest.warns(UserWarning, match=r"own_algorithm\.py:Median.*pass it to load"):
        plain = rl4text.GRPO.load(median.out / "checkpoints/1")
    assert (type(plain.algorithm), plain.algorithm.group_size) == (GRPOAlgorithm, 4)
    assert rl4text.GRPO.load(median.out / "checkpoints/1", id=f"{EXAMPLE}:Median").algorithm.margin == 0.05


class Imitating(GRPOAlgorithm):
    strength: float = 1.0

    def compute_loss(self, rollouts, logp_BT):
        self.log("logp", logp_BT[rollouts.trained_BT])
        return -self.strength * logp_BT


@pytest.mark.parametrize("keys", [{"id": Imitating, "strength": 2}, {"id": Imitating(strength=2)}])
def test_an_own_loss_gets_rows_without_an_advantage_and_logs_over_micro_batches(keys):
    trainer = tiny.trainer(env=tiny.vec_env(reward_function=Scripted(1)), micro_batch_size=3, **keys)
    batch, before = tiny.gather(trainer), weights(trainer.policy)
    metrics, rollouts = tiny.learn(trainer, batch), batch.sampled
    assert metrics["logp"] == pytest.approx(rollouts.logp_BT[rollouts.trained_BT].mean().item(), abs=1e-5)
    assert metrics["loss"] == pytest.approx(-2 * (rollouts.logp_BT.sum(1) / rollouts.length_B).mean().item(), abs=1e-4)
    assert not torch.equal(weights(trainer.policy), before)


def forgetful(self, rollouts):
    self._count = 1


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"compute_advantages": lambda self, _: self.log("reward/mean", 3)}, "'reward/mean' is taken by a built-in"),
        ({"compute_loss": lambda self, *_: self.log("kl", 3)}, "'kl' is taken by a built-in"),
        ({"compute_loss": lambda self, rollouts, _: rollouts.logp_BT}, "compute_loss has no gradient"),
        ({"compute_advantages": lambda self, _: torch.zeros(3)}, r"of shape \(8, 5\), or one a row"),
        ({"compute_advantages": forgetful}, r"cannot set self\._count.*self\.state\['count'\]"),
        ({"__annotations__": {"ratio": float}, "ratio": 2.0}, "cannot have the key ratio"),
    ],
)
def test_a_mistake_in_the_class_is_named(methods, message):
    with pytest.raises(rl4text.UsageError, match=message):
        iterate(tiny.trainer(type("Own", (PPOAlgorithm,), {"__module__": __name__, **methods})))


@pytest.mark.parametrize("base", [GRPOAlgorithm, PPOAlgorithm])
@pytest.mark.parametrize(
    ("method", "status", "said"),
    [
        ("compute_advantages(self, rollouts): return rollouts.rewards_BT.sum(1).view(-1, 8).flatten()", 0, ""),
        ("compute_advantages(self, rollouts): return rollouts.rewards_BT.sum()", 2, "or one a row"),
        ("compute_loss(self, rollouts, logp_BT): return rollouts.logp_BT", 2, "has no gradient"),
    ],
)
def test_a_dry_run_tries_the_class(project, base, method, status, said):
    project.add_code(f"from rl4text.algorithms import *\nclass Own({base.__name__}):\n    def {method}\n")
    found, _, errors = project.run("train", project.config, f"algorithm.id={project.folder}/mine.py:Own", "--dry-run")
    assert found == status and said in errors


def test_its_state_its_random_numbers_and_an_enum_key_go_on_through_a_resume(project):
    project.add_code(
        "import enum, torch\n"
        "from rl4text.algorithms import GRPOAlgorithm\n"
        "Kind = enum.Enum('Kind', {'A': 'a'})\n"
        "class Noisy(GRPOAlgorithm):\n"
        "    kind: Kind = Kind.A\n"
        "    def compute_advantages(self, rollouts):\n"
        "        self.state['seen'] = self.state.get('seen', 0) + len(rollouts)\n"
        "        self.log('seen', self.state['seen'])\n"
        "        return torch.randn(len(rollouts))\n"
    )
    own = f"algorithm.id={project.folder}/mine.py:Noisy"
    project.train(own, "run.output=whole")
    project.train(own, "run.iterations=2")
    assert project.run("train", project.out / "config.yaml", "--resume", "run.iterations=4")[0] == 0
    assert [line["seen"] for line in project.read("metrics.jsonl")[1:]] == [8, 16, 24, 32]
    assert contents(project.out) == contents(Path("whole"))


@pytest.mark.parametrize("n_epochs", [1, 2])
def test_the_samplers_and_the_old_log_probabilities_are_separate_columns(n_epochs):
    seen = []

    class Watching(GRPOAlgorithm):
        def compute_loss(self, rollouts, logp_BT):
            seen.append(rollouts)
            return super().compute_loss(rollouts, logp_BT)

    class Marking(BaseCallback):
        def _on_step(self):
            rollouts = self.locals["rollouts"]
            assert rollouts.old_logp_BT is None and torch.equal(rollouts.logp_BT, rollouts.sampler_logp_BT)
            return True

    net, env = tiny.model("llama", hidden_size=128), tiny.vec_env(reward_function=Scripted(0, 1))
    keys = {"n_epochs": n_epochs, "micro_batch_size": 3, "learning_rate": 0}
    tiny.trainer(Watching, net, env, {"precision": "bfloat16"}, **keys).learn(50, Marking())
    assert all(torch.equal(rollouts.logp_BT, rollouts.old_logp_BT) for rollouts in seen)
    gaps = [(rollouts.sampler_logp_BT - rollouts.old_logp_BT).abs().max() for rollouts in seen]
    assert 0 < max(gaps) < 0.2  # bfloat16 rounds otherwise in another batch.
    assert {version for rollouts in seen for version in rollouts.version_B.tolist()} == {0, 1}


def test_no_file_but_the_registry_names_an_id():
    package = Path(rl4text.__file__).parent
    files = [path for folder in ("training", "experiment", "envs", "models") for path in package.glob(f"{folder}/*.py")]
    ids = [json.dumps(id) for id in rl4text.algorithms.registry.BUILT_IN]
    assert files and [(path.name, id) for path in files for id in ids if id in path.read_text()] == []
