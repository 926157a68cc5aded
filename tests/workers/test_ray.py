"""What only Ray has: nodes that are lost, or lack files or room. tests/rewards/test_pool.py has the other faults."""

import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

from rl4text import RewardError, Sample, TextGenEnv, TextVecEnv, UsageError
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards import RewardPool, load_reward
from rl4text.support.user_code import load_object
from tests import tiny
from tests.backends import HEAD_CPUS, cluster, on_ray
from tests.processes import alive, descendants, wait_until
from tests.rewards import unruly
from tests.rewards.test_pool import completions, values
from tests.tiny import BAD, EOS, GOOD

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def env_fn(env_class, **kwargs):
    return functools.partial(env_class, max_prompt_length=32, max_episode_length=5, **kwargs)


class Node:
    def __init__(self, cpus):
        self.node = cluster().add_node(num_cpus=cpus)
        self.raylet = self.node.all_processes["raylet"][0].process.pid

    def processes(self):
        return descendants(self.raylet)

    def kill(self):
        """All of it at once, as when the power fails."""
        if self.node in cluster().worker_nodes:
            for order, pid in itertools.product([signal.SIGSTOP, signal.SIGKILL], [self.raylet, *self.processes()]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, order)
            cluster().remove_node(self.node, allow_graceful=False)


@pytest.fixture
def add_node():
    with contextlib.ExitStack() as nodes:

        def add(cpus=HEAD_CPUS):
            node = Node(cpus)
            nodes.callback(node.kill)
            return node

        yield add


def test_a_node_killed_during_a_run_costs_no_score_though_no_cpu_is_free(add_node, tmp_path, capfd):
    node = add_node()

    def reward(completion):
        with (tmp_path / str(os.getpid())).open("a") as log:
            print(completion, file=log)
        time.sleep(0.01)
        return {"score": int(completion), "pid": os.getpid()}

    settings = on_ray(cpus_per_worker=HEAD_CPUS, dispatch_size=50)
    with RewardPool(reward, timeout=2, **settings) as pool, ThreadPoolExecutor(1) as thread:
        doomed = node.processes()
        run = thread.submit(pool, completions(*range(400)))
        wait_until(
            lambda: any(len(log.read_text().split()) > 60 for log in tmp_path.iterdir() if int(log.name) in doomed)
        )
        node.kill()
        scores = run.result()
        assert [(score.value, score.error) for score in scores] == [(row, None) for row in range(400)]
        assert {score.extras["pid"] in doomed for score in scores} == {True, False}
        (survivor,) = {score.extras["pid"] for score in scores} - doomed
        done = (tmp_path / str(survivor)).read_text().split()
        assert len(done) == sum(score.extras["pid"] == survivor for score in scores)

        heard = []
        wait_until(lambda: heard.append(capfd.readouterr()) or "marked dead" in "".join(heard[-1]))
    assert "".join(output for output, _ in heard) + capfd.readouterr().out == ""


def test_a_lost_nodes_environments_go_on_elsewhere_and_move_to_a_new_node_between_episodes(add_node, tmp_path):
    start = {"sample": Sample("a"), "prompt_ids": tiny.ids("a")}

    class Held(TextGenEnv):
        def reset(self, *, seed=None):
            return super().reset(seed=seed, options=start)

        def step(self, action):
            if action == BAD and (tmp_path / f"hold {os.getpid()}").exists():
                (tmp_path / "held").touch()
                time.sleep(600)
            return super().step(action)

        def pid(self):
            return os.getpid()

    node, make = (
        add_node(),
        env_fn(Held, tokenizer=Vocabulary.of(tiny.tokenizer()), reward_function=lambda completion: 0),
    )
    with contextlib.closing(TextVecEnv([make] * 4, n_workers=2, **on_ray(cpus_per_worker=HEAD_CPUS))) as env:
        env.reset(), env.step([GOOD] * 4)
        (doomed,) = set(env.env_method("pid")) & node.processes()
        (tmp_path / f"hold {doomed}").touch()
        with ThreadPoolExecutor(1) as thread:
            step = thread.submit(env.step, [BAD] * 4)
            wait_until((tmp_path / "held").exists)
            node.kill()
            is_lost = step.result()[2].tolist()
        assert sorted(is_lost) == [False, False, True, True] and len(set(env.env_method("pid"))) == 1
        env.step([GOOD] * 4)

        newcomer = add_node()
        wait_until(lambda: len(env.environments.pool._supervisor._backend.present()) == 2)
        outputs = [info["output"].split() for info in env.step([EOS] * 4)[-1]]
        assert outputs == [["good"] if lost else ["good", "bad", "good"] for lost in is_lost]
        assert set(env.env_method("pid")) & newcomer.processes()


def test_workers_have_the_priority_of_the_process_that_started_ray():
    with RewardPool(lambda completion: os.nice(0), n_workers=1, **on_ray()) as pool:
        assert values(pool(completions(1))) == [os.nice(0)]


def test_a_killed_actor_is_replaced_and_only_work_that_kills_every_one_fails(tmp_path):
    def reward(completion):
        if completion == "always" or (completion == "2" and not (tmp_path / "once").exists()):
            (tmp_path / "once").touch()
            os.kill(os.getppid(), signal.SIGKILL)  # As Ray does when memory runs out.
            time.sleep(600)
        return int(completion)

    with RewardPool(reward, n_workers=1, **on_ray()) as pool:
        assert values(pool(completions(1, 2, 3))) == [1, 2, 3]
        assert "lost 3 times" in pool(completions("always"))[0].error
        assert values(pool(completions(4))) == [4]


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A working directory, and the settings for workers to whom it does not exist."""
    folder = tmp_path / "home" / "project"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    python = tmp_path / "python"
    hide = f'mount -t tmpfs none {folder.parent} && cd / && exec {sys.executable} "$@"'
    python.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{hide}' - \"$@\"\n")
    python.chmod(0o700)
    return folder, on_ray(runtime_env={"py_executable": str(python)})


SIDE_FILES = {
    "reward.py": """
        import os, pathlib
        from helper import Mark

        def score(completion, times, home):
            import lib.deep
            words = (pathlib.Path(__file__).parent / "data" / "words.txt").read_text().split()
            value = times * lib.deep.N * sum(word in words for word in completion.split())
            return {"score": value, "mark": Mark(), "found": os.path.exists(home), "file": __file__}
    """,
    "helper.py": "class Mark: pass",
    "lib/__init__.py": "",
    "lib/deep.py": "from .constants import N",
    "lib/constants.py": "N = 10",
    "data/words.txt": "good",
    "game/env.py": """
        from rl4text import TextGenEnv

        class Game(TextGenEnv):
            def use(self, name):
                return self._toolbox.tools[name].bind({})()
    """,
    "other/late.py": "import helper\ndef score(completion): return helper.N",
    "other/tools.py": "import helper\ndef number():\n 'Gives a number.'\n return helper.N + 1",
    "other/helper.py": "N = 7",
}


def write_side_files(folder):
    for name, source in SIDE_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


def test_a_reward_travels_with_its_neighbours_to_a_node_that_lacks_them(elsewhere):
    folder, settings = elsewhere
    write_side_files(folder)
    with RewardPool(load_reward("reward.py:score", times=2, home=str(folder)), n_workers=1, **settings) as pool:
        (score,) = pool(completions("good bad good"))
    assert (score.value, score.error, score.extras["found"]) == (40, None, False)
    assert isinstance(score.extras["mark"], load_object("helper.py:Mark"))
    assert not Path(score.extras["file"]).exists()


def test_so_do_an_environment_and_the_tool_and_reward_that_only_the_worker_loads(elsewhere):
    folder, settings = elsewhere
    write_side_files(folder)
    specs = {"reward_function": "other/late.py:score", "tools": ["other/tools.py:number"]}
    make = env_fn(load_object("game/env.py:Game"), tokenizer=tiny.tokenizer(), samples=["a"], **specs)
    with contextlib.closing(TextVecEnv([make], n_workers=1, **settings)) as env:
        env.reset()
        assert env.step([EOS])[1].tolist() == [7]
        assert env.env_method("use", "number") == [8]


def test_a_ray_that_is_already_up_is_used_and_left_running(capfd):
    def inside(completion):
        print("from the reward")
        return {"score": 0, "pids": [os.getpid(), os.getppid()], "mine": os.environ["MINE"]}

    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ray.init(cluster().address):
        signal.signal(signal.SIGTERM, on_sigterm)
        with RewardPool(inside, n_workers=1, backend="ray", runtime_env={"env_vars": {"MINE": "x"}}) as pool:
            extras = pool(completions(1))[0].extras
            assert extras["mine"] == "x"
            wait_until(lambda: ray.available_resources().get("CPU") == HEAD_CPUS - 1)
            wait_until(lambda: "from the reward" in capfd.readouterr().err)
        assert ray.is_initialized()
        wait_until(lambda: not any(map(alive, extras["pids"])))
        wait_until(lambda: ray.available_resources().get("CPU") == HEAD_CPUS)


def test_the_command_starts_a_ray_of_its_own_and_leaves_nothing_of_it(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import psutil\n"
        "def score(completion):\n"
        "    print('noise')\n"
        "    return {'score': int(completion), 'above': [p.pid for p in psutil.Process().parents()[:2]]}\n"
    )
    rows = "".join(json.dumps({"output": str(row)}) + "\n" for row in range(20))
    command = [sys.executable, "-m", "rl4text", "score", "-", "--reward", "mine.py:score", "--workers", "1"]
    done = subprocess.run([*command, "--backend", "ray"], input=rows, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["score"] for line in lines] == list(range(20))
    wait_until(lambda: not any(map(alive, lines[0]["extras"]["above"])))


def test_a_cluster_that_cannot_be_reached_says_so_within_a_minute():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address, start = f"127.0.0.1:{closed.getsockname()[1]}", time.monotonic()
        with pytest.raises(UsageError, match=f"{address} cannot be joined: .*refused"):
            RewardPool(unruly.single, backend="ray", address=address)(completions(1))
    assert time.monotonic() - start < 60
    assert not ray.is_initialized()


def test_a_cluster_that_lacks_the_resources_says_what_it_has(monkeypatch):
    monkeypatch.setattr("rl4text.workers.ray._PATIENCE", 1)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with pytest.raises(UsageError, match=r"no room for 2 worker\(s\) of 1 CPU and 0.5 GPU. It has \d CPU and 0 GPU"):
        RewardPool(unruly.single, **on_ray(gpus_per_worker=0.5))(completions(1))
    assert not ray.is_initialized()
    assert signal.getsignal(signal.SIGTERM) is on_sigterm


def test_when_every_worker_is_lost_and_there_is_no_room_the_run_ends_with_a_message(add_node, monkeypatch):
    node = add_node(HEAD_CPUS + 1)
    with RewardPool(unruly.single, n_workers=1, on_failure=0, **on_ray(cpus_per_worker=HEAD_CPUS + 1)) as pool:
        monkeypatch.setattr("rl4text.workers.ray._PATIENCE", 1)
        node.kill()
        with pytest.raises(RewardError, match="Every Ray worker is lost"):
            pool(completions(1))
