import asyncio
import contextlib
import http.client
import json
import threading

import pytest

from rl4text.agents.base import Episode
from rl4text.agents.endpoint.history import CallHistory, Encoders
from rl4text.agents.endpoint.server import Endpoint
from rl4text.agents.endpoint.session import EpisodeSession
from rl4text.agents.trace import chains_of
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.envs.settings import EnvSettings
from rl4text.envs.turns import Task
from rl4text.models.settings import Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.sampler import SamplingParams, Turn
from rl4text.support import event_loop
from tests import tiny


class Served:
    """An episode at the endpoint, whose turns come from a script. A turn is ids, or a text that the EOS follows."""

    def __init__(self, address, script, tokenizer, env):
        self.address, self.script, self.tokenizer = address, list(script), tokenizer
        self.url, self.key = "http://{}:{}".format(*address), None
        self.requests, self.may_answer = [], threading.Event()
        self.may_answer.set()
        encoders = Encoders(ChatEncoder(tokenizer, {}))
        vocabulary = Vocabulary.of(tokenizer).ending_on(encoders.with_a_tool.end_ids())
        env = EnvSettings(**{"max_prompt_length": 6000, "max_episode_length": 3000} | env)
        episode = Episode(Task(0), 0, 0, SamplingParams(Sampling(), vocabulary), None)
        self.history = CallHistory(encoders, vocabulary, env.max_prompt_length)
        self.session = EpisodeSession(episode, self._sample, self.history, env)

    async def _sample(self, request):
        turn = self.script[len(self.requests) % len(self.script)]
        self.requests.append(request)
        while not self.may_answer.is_set():
            await asyncio.sleep(0.01)
        if isinstance(turn, str):
            turn = [*self.tokenizer.encode(turn, add_special_tokens=False), self.tokenizer.eos_token_id]
        length = next(n for n in range(1, len(turn) + 1) if request.params.ends(turn[:n], request.max_tokens))
        return Turn(turn[:length])

    @property
    def prompts(self):
        return [self.tokenizer.decode(list(request.prompt)) for request in self.requests]

    @property
    def segments(self):
        """The numbers of the calls in each."""
        return chains_of(self.history.calls)

    def send(self, body, route="/v1/chat/completions", **headers):
        """Returns the connection, without waiting for an answer."""
        connection = http.client.HTTPConnection(*self.address, timeout=60)
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", route, data, {"Authorization": f"Bearer {self.key}"} | headers)
        return connection

    def post(self, *request, **headers):
        """Returns the status and the JSON."""
        with contextlib.closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def chat(self, *messages, **keys):
        """Returns the assistant's message."""
        status, answer = self.post({"messages": messages, **keys})
        assert status == 200, answer
        return answer["choices"][0]["message"]


@pytest.fixture(scope="package")
def endpoint():
    with contextlib.closing(Endpoint("127.0.0.1")) as endpoint:
        yield endpoint


@pytest.fixture
def serve(endpoint):
    def serve(*script, tokenizer=None, **env):
        served = Served(endpoint.address, script, tokenizer or tiny.byte_tokenizer(), env)
        served.key = stack.enter_context(endpoint.serving(served.session))
        return served

    async def close():
        stack.close()

    stack = contextlib.ExitStack()
    yield serve
    event_loop.run(close())
