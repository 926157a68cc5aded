"""The sampler. It reads the policy only in `sync_weights`, which all ranks call together."""

import asyncio
import functools
import threading
from collections.abc import Hashable
from concurrent.futures import Future

from rl4text.data.encoding.images import Pictured
from rl4text.models.model import Policy
from rl4text.parallel import ranks
from rl4text.sampling.sampler import Request, Sampler, Turn
from rl4text.sampling.vllm import checks, limits
from rl4text.sampling.vllm.balancer import Balancer
from rl4text.sampling.vllm.client import Client
from rl4text.sampling.vllm.command import ServeCommand
from rl4text.sampling.vllm.server import Server
from rl4text.sampling.vllm.turns import write_turn
from rl4text.sampling.vllm.weights import Exports
from rl4text.support import event_loop

_MOMENT = 0.005
"""The longest that `step` keeps the main thread from new requests, and from tools that run on it."""


class VllmSampler(Sampler):
    """No server is contacted before the first `sync_weights`."""

    is_remote = True

    def __init__(self, policy: Policy) -> None:
        limits.check_model(policy.lm.net.config, policy.vocabulary.size)
        limits.check_sampling(policy.sampling)
        self.policy, self.settings = policy, policy.sampling
        self._version, self._is_synced = 0, False
        self._opened: tuple[Exports, Balancer] | None = None
        self._unanswered: set[Future[Turn]] = set()
        self._answered = threading.Event()
        self._places = functools.cache(asyncio.Semaphore)

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    @property
    def is_draining(self) -> bool:
        """The servers go on sampling during an update."""
        return True

    def submit(self, request: Request) -> Future[Turn]:
        assert self._opened is not None and self._is_synced, "sync_weights comes before any request."
        if isinstance(request.prompt, Pictured):
            raise limits.refusal("take prompts with images")
        complete = functools.partial(self._opened[1].complete, episode=request.episode)
        places = self._places(self.max_batch(request.params))

        async def write() -> Turn:
            async with places:
                return await write_turn(request, self.policy.lm.vocabulary_size, complete)

        future = asyncio.run_coroutine_threadsafe(write(), event_loop.Caller().loop)
        self._unanswered.add(future)
        future.add_done_callback(self._note_answer)
        return future

    def step(self) -> None:
        self._answered.wait(_MOMENT)
        self._answered.clear()

    def release(self, episode: Hashable) -> None:
        if self._opened is not None:
            self._opened[1].release(episode)

    def rest(self) -> None:
        for future in self._unanswered.copy():
            future.cancel()

    def set_weights(self, version: int) -> None:
        self._version, self._is_synced = version, False

    def sync_weights(self) -> None:
        if self._is_synced:
            return
        exports, balancer = self._opened = self._opened or self._open()
        ranks.gather(event_loop.run(balancer.withdraw()))
        weights = exports.write(self._version)
        ranks.gather(event_loop.run(balancer.interrupt()))
        ranks.from_first(lambda: event_loop.run(balancer.provide(weights)))
        if not ranks.is_first():  # It finds them there.
            event_loop.run(balancer.provide(weights))
        self._is_synced = True

    def close(self) -> None:
        self.rest()
        opened, self._opened, self._is_synced = self._opened, None, False
        if opened is not None:
            try:
                event_loop.run(opened[1].close())
            finally:
                opened[0].remove()

    def _note_answer(self, future: Future[Turn]) -> None:
        self._unanswered.discard(future)
        self._answered.set()

    def _open(self) -> tuple[Exports, Balancer]:
        settings, expected = self.settings, _expected(self.policy)
        exports = Exports(self.policy, settings.weights_folder, as_adapter=expected.command.lora_rank is not None)
        servers = [Server(Client(url, settings.max_wait), expected, exports.run) for url in settings.url]
        return exports, Balancer(servers, settings.max_wait)


def _expected(policy: Policy) -> checks.Expected:
    lm, given = policy.lm, policy.sampling.tolerance
    trained = [name for name, weight in lm.named_parameters() if weight.requires_grad]
    is_all_in_adapter = lm.has_adapter and all(".lora_A." in name or ".lora_B." in name for name in trained)
    adapter = lm.net.active_peft_config.to_dict() if is_all_in_adapter else None
    context = policy.max_prompt_length + policy.max_episode_length
    command = ServeCommand.of(policy.settings, policy.sampling, context, adapter)
    rounding = checks.FLOAT32_TOLERANCE if lm.precise else checks.HALF_TOLERANCE
    tolerance = given or (checks.QUANTIZED_TOLERANCE if policy.settings.quantize else rounding)
    return checks.Expected(command, lm.net.config, lm.vocabulary_size, tolerance, given is not None)
