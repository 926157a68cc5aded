"""Sampling in this process, on the policy's own weights."""

from collections.abc import Hashable
from concurrent.futures import Future

from rl4text.data.encoding.images import Pictured
from rl4text.errors import UsageError
from rl4text.models.memory.out_of_memory import RowLimit
from rl4text.models.model import Model
from rl4text.sampling.backends import choice, whole_batches
from rl4text.sampling.sampler import Request, Sampler, SamplingParams, Turn, answer
from rl4text.sampling.scheduler import Scheduler


class BuiltinSampler(Sampler):
    """A request goes to a scheduler if continuous batching can take it, and otherwise into a whole batch."""

    def __init__(self, model: Model) -> None:
        self.model = self._policy = model
        self._version, self._n_embeddings = 0, len(model.lm.net.get_input_embeddings().weight)
        self.schedulers: dict[Model | None, Scheduler] = {}
        """By the mask's model."""
        self._batched: dict[Hashable, list[tuple[Request, Future[Turn]]]] = {}
        advice = "Lower env.max_prompt_length or env.max_episode_length, or set model.precision to bfloat16."
        self._limit = RowLimit("Sampling", "sampling.max_batch", advice)

    @property
    def is_busy(self) -> bool:
        return bool(self._batched) or any(scheduler.is_busy for scheduler in self.schedulers.values())

    @property
    def is_draining(self) -> bool:
        return not self._batched and all(scheduler.is_draining for scheduler in self.schedulers.values())

    def max_batch(self, params: SamplingParams) -> int:
        scheduler = self.schedulers.get(params.mask.model if params.mask else None)
        return params.settings.max_batch or (scheduler.backend.limits.rows if scheduler else super().max_batch(params))

    @property
    def needs_waves(self) -> bool:
        """Only a CPU in float32 is held to giving the same tokens again."""
        return self.model.lm.device.type == "cpu" and self.model.lm.precise

    def submit(self, request: Request) -> Future[Turn]:
        future: Future[Turn] = Future()
        params = request.params
        if not isinstance(request.prompt, Pictured) and (largest := max(request.prompt)) >= self._n_embeddings:
            token = params.vocabulary.token(largest)
            raise UsageError(
                f"A prompt has the token {token}, which the tokenizer has and the model's embedding lacks."
            )
        problem = self.model.lm.obstacle("continuous batching", [request.prompt])
        if problem := problem or ("beam search takes whole batches" if params.n_beams > 1 else None):
            choice.report_without_graphs(self.model.lm, problem)
        if problem or not choice.takes_images(self.model, request.prompt):
            kind = id(params.settings), id(params.mask), params.vocabulary.eos_ids  # Stop texts may differ in a batch.
            self._batched.setdefault(kind, []).append((request, future))
            return future
        if (mask_model := params.mask.model if params.mask else None) not in self.schedulers:
            self.schedulers[mask_model] = Scheduler(choice.backend_for(self.model, mask_model), self._limit)
        self.schedulers[mask_model].submit(request, future)
        return future

    def step(self) -> None:
        if scheduler := next((scheduler for scheduler in self.schedulers.values() if scheduler.is_busy), None):
            if self._policy.lm.compiler.is_wanted and not scheduler.is_awake:
                choice.use_compiler(scheduler.backend)
            scheduler.step(self._version)
        elif self._batched:
            self._answer_a_batch()

    def release(self, episode: Hashable) -> None:
        for scheduler in self.schedulers.values():
            scheduler.release(episode)

    def pause(self) -> None:
        for scheduler in self.schedulers.values():
            scheduler.pause()

    def rest(self) -> None:
        for scheduler in self.schedulers.values():
            scheduler.cancel()
        futures = [future for waiting in self._batched.values() for _, future in waiting]
        self._batched.clear()
        for future in futures:
            future.cancel()

    def close(self) -> None:
        self.rest()

    def set_weights(self, version: int) -> None:
        self.model, self._version = self._policy, version

    def sync_weights(self) -> None:
        self.model = self.model.for_sampling()

    def _answer_a_batch(self) -> None:
        """All that wait with the same settings, like lengths together."""
        kind = next(iter(self._batched))
        waiting = sorted((one for one in self._batched[kind] if not one[1].done()), key=lambda one: len(one[0].prompt))
        turns = whole_batches.sample(self.model, [request for request, _ in waiting], self._limit) if waiting else []
        del self._batched[kind]
        for (_, future), turn in zip(waiting, turns, strict=True):
            turn.version = self._version
            answer(future, turn)
