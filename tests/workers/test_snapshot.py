"""Files that are edited while their workers are in use."""

import contextlib
import functools
import hashlib
import importlib
import os
import pickle
import signal
import sys

import pytest

from rl4text import Completion, Sample
from rl4text.rewards import RewardPool, load_reward
from rl4text.support import user_files
from rl4text.support.user_code import load_object
from rl4text.workers.jobs import MethodCall, Service
from rl4text.workers.pool import Pool
from tests.backends import each_backend  # noqa: F401

REWARD = """
import os
from near import N
def score(completion):
    if completion == "die":
        os._exit(1)
    if completion == "raise":
        raise ValueError("version {0}")
    from lib.late import M
    return {0} + N + M
"""


def write(folder, version):
    (folder / "lib").mkdir(exist_ok=True)
    (folder / "reward.py").write_text(REWARD.format(version))
    (folder / "near.py").write_text(f"N = {10 * version}")
    (folder / "lib/late.py").write_text(f"M = {100 * version}")
    return f"{folder}/reward.py:score"


def score(pool, *texts):
    return pool([Completion(Sample("p"), text) for text in texts])[-1]


def test_a_worker_that_starts_after_an_edit_runs_the_code_that_was_loaded(tmp_path, backend):
    reward = load_reward(write(tmp_path, 1))
    write(tmp_path, 2)
    pickle.loads(pickle.dumps(reward))
    with RewardPool(reward, n_workers=1, **backend) as pool:
        assert score(pool, "").value == 111
        load_reward(write(tmp_path, 3))
        assert 'raise ValueError("version 1")' in score(pool, "die", "raise").error
        for file in tmp_path.rglob("*.py"):
            file.unlink()
        assert score(pool, "die", "").value == 111


def test_loading_a_file_again_gives_the_next_pool_its_new_code(tmp_path):
    for version in 1, 2:
        with RewardPool(write(tmp_path, version), n_workers=1) as pool:
            assert score(pool, "").value == 111 * version


def test_an_edit_to_a_module_that_was_imported_by_name_reaches_no_worker(tmp_path, monkeypatch, backend):
    file = tmp_path / "imported_by_name.py"
    file.write_text("import os\ndef score(completion): return os._exit(1) if completion else 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, file.stem, raising=False)
    with RewardPool(importlib.import_module(file.stem).score, n_workers=1, **backend) as pool:
        file.write_text("def score(completion): return 2")
        assert score(pool, "die", "").value == 1


@pytest.mark.parametrize("depth", [0, 30], ids=["short path", "long path"])
def test_a_file_that_only_workers_load_is_kept_from_the_first_job(tmp_path, depth):
    class Loads:
        def __init__(self, spec, slot):
            self.function = load_object(spec)

        def run(self, _):
            return self.function(""), os.getpid()

    folder = tmp_path.joinpath(*["subfolder"] * depth)
    folder.mkdir(parents=True, exist_ok=True)
    service = Service(functools.partial(Loads, write(folder, 1)), "A tool")
    with contextlib.closing(Pool(1)) as pool:
        ((first, pid),) = pool.map(service, MethodCall("run"), [None])
        write(folder, 2)
        os.kill(pid, signal.SIGKILL)
        ((second, _),) = pool.map(service, MethodCall("run"), [None])
    assert first == second == 111


def test_digests_are_of_the_loaded_file_and_its_neighbours_as_they_were(tmp_path, monkeypatch):
    spec = write(tmp_path, 1)
    (tmp_path / "by_module_name.py").write_text("N = 1")
    monkeypatch.syspath_prepend(tmp_path)
    expected = {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in tmp_path.rglob("*.py")}
    (tmp_path / "unused.py").touch()
    load_object(spec), load_object("by_module_name:N")
    write(tmp_path, 2)
    assert {file: digest for file, digest in user_files.digests().items() if str(tmp_path) in file} == expected
