"""Each iteration's batch. With `max_staleness`, its episodes begin some iterations before it is trained on."""

from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rl4text.algorithms.base import Algorithm
from rl4text.envs.turns import Task
from rl4text.errors import UsageError
from rl4text.models.rollouts import Rollouts
from rl4text.rewards.progress import at_step
from rl4text.training import distributed
from rl4text.training.collect import Collector
from rl4text.training.distributed import Infos
from rl4text.training.passes import Passes
from rl4text.training.schedule import Position
from rl4text.training.stored import stored_rollouts
from rl4text.training.summary import Clock
from rl4text.training.tasks import Tasks


@dataclass
class Batch:
    """What an iteration sampled."""

    sampled: Rollouts
    kept: Rollouts
    """The rows to learn from."""
    infos: Infos
    tasks: dict[str, Any]
    """The state of `Tasks` after this batch."""
    clock: Clock = field(default_factory=Clock)
    max_turn_length: int | None = None


class _Begun(NamedTuple):
    tasks: list[Task]
    finish: distributed.Finish


class Batches:
    def __init__(self, collector: Collector, tasks: Tasks, algorithm: Algorithm, passes: Passes, size: int) -> None:
        self.collector, self.tasks, self.algorithm, self.passes, self.size = collector, tasks, algorithm, passes, size
        self._n_groups = size // algorithm.rows_per_prompt
        self._begun: deque[_Begun] = deque()
        if algorithm.iterations_ahead and not collector.agent.plays_unattended:
            raise UsageError("max_staleness needs vec_env_cls=rl4text.TextVecEnv, whose episodes go on by themselves.")

    def next(self, step: int, position: Position) -> Batch:
        """Plays and scores the iteration that follows `step`. It changes nothing that a checkpoint holds."""
        self.passes.expect(position.total - position.done, self.size, sampled=self.algorithm.is_sampled)
        if not self.algorithm.is_sampled:
            return self._stored()
        with (clock := Clock(sample=0, env=0, reward=0))("sample"):
            self.collector.sampler.sync_weights()
        ahead = max(0, min(self.algorithm.iterations_ahead, position.total - position.done - 1))
        while len(self._begun) <= ahead:
            with self._at(step, position, len(self._begun)):
                self._begun.append(self._begin(self._n_groups))
        with self._at(step, position):
            return self._finish(self._begun.popleft(), clock)

    def _begin(self, n_groups: int) -> _Begun:
        tasks, algorithm = [self.tasks.next() for _ in range(n_groups)], self.algorithm
        mask = algorithm.sampling_mask(self.passes)
        params = self.collector.params(self.passes.policy.sampling, mask, algorithm.n_top_tokens)
        finish = distributed.begin(self.collector, tasks, algorithm.rows_per_prompt, params)
        return _Begun(tasks, finish)

    def _finish(self, begun: _Begun, clock: Clock) -> Batch:
        """Groups that the tasks do not keep are replaced, for some rounds."""
        size, n_rounds = self.algorithm.rows_per_prompt, self.algorithm.group_filter[1]
        sampled, kept, infos = list[Rollouts](), [], Infos()
        while True:
            rollouts, new_infos = begun.finish(clock)
            rollouts = replace(rollouts, group_B=rollouts.group_B + len(infos) // size)
            kept_B = self.tasks.observe(begun.tasks, rollouts)
            sampled.append(rollouts)
            kept.append(rollouts.select(kept_B & rollouts.scored_B))
            infos += new_infos
            if kept_B.all() or not rollouts.scored_B.any() or len(sampled) == n_rounds:
                break
            begun = self._begin(int((~kept_B).sum()) // size)
        self.tasks.check_metric(whole := Rollouts.concat(sampled))
        state = self.tasks.state([task for later in self._begun for task in later.tasks])
        return Batch(whole, Rollouts.concat(kept), infos, state, clock, self.collector.rules.max_turn_length)

    def _stored(self) -> Batch:
        if not self.tasks.decks or self.tasks.stored is None:
            raise UsageError(f"{self.algorithm.display_name} learns from data.train. Run it through rl4text.train.")
        rollouts = stored_rollouts(
            self.algorithm, [self.tasks.next() for _ in range(self._n_groups)], self.tasks.stored
        )
        return Batch(rollouts, rollouts, [{} for _ in range(len(rollouts))], self.tasks.state())

    def _at(self, step: int, position: Position, ahead: int = 0) -> AbstractContextManager[None]:
        """Rewards see the step at which their batch is trained on."""
        return at_step(step + ahead, step - position.done + position.total, self.tasks.n_samples / self._n_groups)
