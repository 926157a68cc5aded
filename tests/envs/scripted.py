"""Whole rounds of episodes, played by the code that trains, with a script in the place of the model."""

import contextlib
import functools
import itertools
import socket
import subprocess
from concurrent.futures import Future

from rl4text.agents.environment import EnvironmentAgent
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Task
from rl4text.models.settings import Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.sampler import Sampler, Turn
from rl4text.training.collect import Collector
from rl4text.training.summary import Clock
from rl4text.workers.settings import WorkerSettings
from tests import tiny
from tests.envs import talk
from tests.processes import wait_until


class Script(Sampler):
    """Writes the `turns` in order. One that is a function is called for its text."""

    needs_waves, is_busy = True, False

    def __init__(self, turns):
        self.turns, self.tokenizer = turns, tiny.byte_tokenizer()

    def rest(self):
        pass

    def submit(self, request):
        turn = self.turns[self.tokenizer.decode(list(request.prompt)).count("<|im_start|>assistant") - 1]
        text = (turn() if callable(turn) else turn) + "<|im_end|>"
        (future := Future()).set_result(Turn(self.tokenizer.encode(text, add_special_tokens=False)))
        return future


@contextlib.contextmanager
def playing(*, n_envs=2, n_workers=1, timeout=120, workers=(), **arguments):
    """Gives a function that plays one episode in each environment, and returns their traces."""

    def play(*turns, sample=None, n_episodes=n_envs):
        collector = Collector(agent, Vocabulary.of(tiny.byte_tokenizer()), Script(turns))
        round = collector.start([Task(7, sample)], n_episodes, collector.params(Sampling()))
        collector.wait(round, Clock())
        return round.groups[0]

    env_fns = [functools.partial(talk.make, **arguments)] * n_envs
    envs = PooledEnvironments(env_fns, n_workers, timeout, WorkerSettings(**dict(workers)))
    play.envs = envs
    with contextlib.closing(EnvironmentAgent(envs)) as agent:
        yield play


def answers(trace):
    assert trace.score.error is None, trace.score.error
    later = itertools.dropwhile(lambda message: message["role"] != "assistant", trace.completion.messages)
    return [message["content"] for message in later if message["role"] != "assistant"]


def paid(trace):
    return [0 if call.paid is None else call.paid.sum() for call in trace.calls]


class Server:
    """A program that listens on a port of loopback, which it gets as its last argument."""

    def __init__(self, *command):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.command, self.url = [*map(str, command), str(self.port)], f"http://127.0.0.1:{self.port}"
        self.start()
        wait_until(self.is_up, 180)

    def start(self):
        self.process = subprocess.Popen(self.command)

    def is_up(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def close(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """Returns while the server is still down."""
        self.close()
        self.start()


def files_with(text, folder):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]
