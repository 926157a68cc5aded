"""Any reward, in parallel."""

from collections.abc import Sequence
from typing import Any, Self

from rl4text.errors import RewardError
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards.base import Options, Reward
from rl4text.rewards.load import load_reward
from rl4text.rewards.scoring import Scorer
from rl4text.types import Completion, Sample, Score
from rl4text.workers import pickling
from rl4text.workers.pool import Pool
from rl4text.workers.settings import WorkerSettings


class RewardPool(Reward):
    """Scores in `n_workers` processes. What raises, hangs, crashes or is not finite gets `Score(None, error=...)`.

    `reward` is anything that `load_reward` takes. `timeout` is seconds for one call of it, without loading or
    queueing. `options` are `scope`, `on_failure` and `concurrency`. The workers start on first use and end with
    `close`, or with the `with` block.

    With `backend="ray"` they run on the cluster at `address`, or on a local Ray, each with `cpus_per_worker` (1),
    `gpus_per_worker` (0) and `runtime_env`. `dispatch_size` is the completions that go to a worker at a time.
    """

    def __init__(
        self,
        reward: Any,
        *,
        n_workers: int = 2,
        timeout: float | None = 30,
        backend: str = "process",
        address: str | None = None,
        cpus_per_worker: float | None = None,
        gpus_per_worker: float | None = None,
        runtime_env: dict[str, Any] | None = None,
        dispatch_size: int | None = None,
        **options: Any,
    ) -> None:
        self._settings = WorkerSettings.parse(
            {
                "backend": backend,
                "address": address,
                "cpus_per_worker": cpus_per_worker,
                "gpus_per_worker": gpus_per_worker,
                "runtime_env": runtime_env,
                "dispatch_size": dispatch_size,
            }
        )
        self._settings.check_count(n_workers)
        self.reward = load_reward(reward).with_options(**options)
        self.name, self.n_workers, self.backend = self.reward.name, n_workers, backend
        self._timeout = Options.parse({"timeout": timeout}).timeout
        self._scorer: Scorer | None = None
        if n_workers:
            pickling.check(self.reward, self.name)

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        return self._own_scorer().score(completions)

    def prepare(self, samples: Sequence[Sample]) -> None:
        self.reward.prepare(samples)
        if self._scorer is not None:  # The workers hold the reward as it was.
            self._scorer = Scorer(self._scorer.pool, self.reward, self._timeout)

    def corpus(self, completions: Sequence[Completion]) -> Any:
        score = self._own_scorer().corpus(completions)
        if score.error:
            raise RewardError(f"The reward {self.name} failed. {score.error}")
        return {"score": score.value, **score.extras} if score.extras else score.value

    def per_token(self, completion: Completion) -> float:
        return self.reward.per_token(completion)

    def with_options(self, **options: Any) -> Self:
        changed = super().with_options()
        changed.reward, changed._scorer = self.reward.with_options(**options), None
        return changed

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.pool.close()
            self._scorer = None

    def __enter__(self) -> Self:
        try:
            self._own_scorer().load()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own_scorer(self) -> Scorer:
        if self._scorer is None:
            self._scorer = Scorer(Pool(self.n_workers, self._settings), self.reward, self._timeout)
        return self._scorer

    def _per_token(self, completion: Completion) -> Score:
        return self.reward._per_token(completion)

    def _has_per_token(self) -> bool:
        return self.reward._has_per_token()

    def _bind(self, vocabulary: Vocabulary) -> None:
        self.reward._bind(vocabulary)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scorer": None}
