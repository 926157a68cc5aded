"""Sampling in this process, on the policy's own weights."""

from collections.abc import Hashable
from concurrent.futures import Future

from rl4text.data.images import Pictured
from rl4text.models.decoder import rounds_rows_alike
from rl4text.models.memory import RowLimit
from rl4text.models.model import Model
from rl4text.sampling import batches
from rl4text.sampling.continuous import ContinuousBatch
from rl4text.sampling.sampler import Request, Sampler, SamplingParams, Turn, answer


class BuiltinSampler(Sampler):
    """A request goes to continuous batching if that can take it, and otherwise into a whole batch."""

    def __init__(self, model: Model) -> None:
        self.model = self._policy = model
        self._version = 0
        self._continuous: dict[Model | None, ContinuousBatch] = {}
        """By the mask's model."""
        self._batched: dict[SamplingParams, list[tuple[Request, Future[Turn]]]] = {}
        advice = "Lower env.max_prompt_length or env.max_episode_length, or set model.precision to bfloat16."
        self._limit = RowLimit("Sampling", "sampling.max_batch", advice)

    @property
    def is_busy(self) -> bool:
        return bool(self._batched) or any(batch.is_busy for batch in self._continuous.values())

    def needs_waves(self, params: SamplingParams) -> bool:
        """Only a CPU in float32 is held to giving the same tokens again."""
        lm = self.model.lm
        is_exact = lm.pages and params.n_beams == 1 and not lm.image_ids and rounds_rows_alike(lm)
        return lm.device.type == "cpu" and lm.precise and not is_exact

    def submit(self, request: Request) -> Future[Turn]:
        future: Future[Turn] = Future()
        params = request.params
        if not self.model.lm.pages or params.n_beams > 1 or isinstance(request.prompt, Pictured):
            self._batched.setdefault(params, []).append((request, future))
            return future
        if (mask_model := params.mask.model if params.mask else None) not in self._continuous:
            self._continuous[mask_model] = ContinuousBatch(self.model, mask_model, self._limit)
        self._continuous[mask_model].submit(request, future)
        return future

    def step(self) -> None:
        if batch := next((batch for batch in self._continuous.values() if batch.is_busy), None):
            batch.step(self._version)
        elif self._batched:
            self._answer_a_batch()

    def release(self, episode: Hashable) -> None:
        for batch in self._continuous.values():
            batch.release(episode)

    def rest(self) -> None:
        futures = [row.future for batch in self._continuous.values() for row in batch.rows]
        futures += [future for waiting in self._batched.values() for _, future in waiting]
        self._continuous.clear()
        self._batched.clear()
        for future in futures:
            future.cancel()

    def set_weights(self, version: int) -> None:
        self.model, self._version = self._policy, version

    def sync_weights(self) -> None:
        self.model = self.model.for_sampling()

    def _answer_a_batch(self) -> None:
        """All that wait with the same `params`, like lengths together."""
        params = next(iter(self._batched))
        waiting = sorted(
            (one for one in self._batched[params] if not one[1].done()), key=lambda one: len(one[0].prompt)
        )
        turns = batches.sample(self.model, [request for request, _ in waiting], self._limit) if waiting else []
        del self._batched[params]
        for (_, future), turn in zip(waiting, turns, strict=True):
            turn.version = self._version
            answer(future, turn)
