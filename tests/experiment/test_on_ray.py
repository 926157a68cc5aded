import pytest

from tests.backends import cluster
from tests.experiment.test_sharding import assert_same_but_for_checkpoints
from tests.experiment.test_torchrun import SMOOTH, TRAIN, torchrun


@pytest.mark.cluster
def test_a_run_on_ray_has_the_metrics_and_rollouts_of_a_local_one(project):
    project.add_code(
        "def flaky(completion):\n"
        "    assert 'b' not in completion.split()\n"
        "    return {'score': len(completion), 'good': goodness(completion)}\n"
    )
    common = "algorithm.id=grpo", "algorithm.group_size=4", "rewards=" + str(project.folder / "mine.py:flaky")
    on_ray = "env.backend=ray", f"env.address={cluster().address}", "env.dispatch_size=4", "env.n_workers=2"
    runs = []
    for name, keys in ("local", ["env.n_workers=1"]), ("ray", on_ray):
        project.out = project.folder / name
        project.train(*common, *keys, "run.max_failure_rate=1", f"run.output={project.out}")
        metrics = [
            {k: v for k, v in line.items() if not k.startswith("time/")} for line in project.read("metrics.jsonl")
        ]
        runs.append((metrics, [project.read(f"rollouts/{step}.jsonl") for step in range(1, 5)]))
    assert runs[0] == runs[1]
    assert all(any(line.get(key) for line in runs[0][0]) for key in ("grad_norm", "reward/failed", "reward/mean"))


@pytest.mark.cluster
@pytest.mark.slow
def test_two_ranks_with_workers_on_one_cluster_give_the_run_of_one_process(project, tmp_path):
    keys = SMOOTH, "algorithm.id=grpo", "algorithm.group_size=4", "model.shard=true"
    project.train(*keys, "run.output=whole")
    on_ray = "env.backend=ray", f"env.address={cluster().address}", "env.n_workers=2"
    with torchrun(2, *TRAIN, project.config, *keys, *on_ray) as process:
        errors = process.communicate(timeout=550)[1]
    assert process.returncode == 0, errors
    assert_same_but_for_checkpoints(project.out, tmp_path / "whole", tmp_path)
