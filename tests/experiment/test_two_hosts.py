"""A sharded run on two hosts, which are network namespaces of the test's own, joined by one cable."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import needs
from tests.experiment.test_sharding import assert_same_but_for_checkpoints
from tests.experiment.test_torchrun import ROOT, SMOOTH, STALLING
from tests.processes import descendants, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


class Host:
    def __init__(self, number, stack):
        self.number, self.address, self.stack = number, f"10.77.0.{number + 1}", stack
        self.holder = self._started(["unshare", "--net", "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE)
        self.holder.stdout.readline()
        self.inside = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def ip(self, command):
        subprocess.run([*self.inside, "ip", *command.split()], check=True)

    def train(self, first, *arguments):
        places = "--nnodes=2", f"--node-rank={self.number}", f"--master-addr={first.address}", "--master-port=29500"
        command = [*self.inside, sys.executable, "-m", "torch.distributed.run", *places, "-m", "rl4text", "train"]
        variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "cable"}
        self.log = Path(f"host-{self.number}.log")
        with self.log.open("w") as log:
            return self._started([*command, *map(str, arguments)], env=variables, stderr=log)

    def _started(self, command, **options):
        process = self.stack.enter_context(subprocess.Popen(command, **options))
        self.stack.callback(kill_all, process)
        return process


def kill_all(process):
    for pid in [process.pid, *descendants(process.pid)] if process.poll() is None else ():
        with contextlib.suppress(psutil.Error):
            psutil.Process(pid).kill()


@pytest.fixture
def hosts():
    if shutil.which("ip") is None:
        needs.missing("There is no ip command, which comes with iproute2.")
    with contextlib.ExitStack() as stack:
        first, second = Host(0, stack), Host(1, stack)
        first.ip(f"link add cable type veth peer name cable netns {second.holder.pid}")
        for host in first, second:
            for command in "link set lo up", f"address add {host.address}/24 dev cable", "link set cable up":
                host.ip(command)
        yield first, second


def test_when_one_host_is_killed_the_other_stops_and_one_process_resumes(hosts, project, tmp_path):
    project.add_code(STALLING)
    keys = SMOOTH, f"rewards={project.folder}/mine.py:stalling", "model.shard=true"
    project.train(*keys, "run.output=whole")
    Path("stall").touch()
    workers = "env.n_workers=2", "env.timeout=600", "run.max_failure_rate=1"
    first, second = (host.train(hosts[0], project.config, *keys, *workers) for host in hosts)
    wait_until(lambda: len(list(Path().glob("stalled-*"))) == 2 or first.poll() is not None)
    kill_all(second)
    Path("stall").unlink()
    assert first.wait(200) != 0 and "lost contact" in hosts[0].log.read_text(), hosts[0].log.read_text()
    assert [path.name for path in (project.out / "checkpoints").iterdir()] == ["2"]
    assert len(list((project.out / "checkpoints/2").glob("weights/*"))) == 2
    project.train(*keys, "--resume")
    assert_same_but_for_checkpoints(project.out, Path("whole"), tmp_path)
