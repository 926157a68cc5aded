"""Records a run's dumps, metrics, checkpoints, evaluations and model."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl4text.errors import Diverged
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.evaluation.figures import Evaluation
from rl4text.experiment.evaluation.standard_error import Figure
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.folder.saved_run import SavedRun
from rl4text.experiment.run.display import say
from rl4text.experiment.run.signals import Signals
from rl4text.parallel import ranks
from rl4text.training import checkpoint
from rl4text.training.batches import Batch
from rl4text.training.collect import Collector
from rl4text.training.hooks import Hook
from rl4text.training.loop import Loop
from rl4text.training.schedule import Position
from rl4text.training.summary import CORE, Metrics
from rl4text.training.writer import Writer

if TYPE_CHECKING:
    from rl4text.sb3.hook import TrainerHook


class Recorder(Hook):
    """Saves the last complete iteration, however the run ends.

    Checkpoints are written and pruned in the background, by `writer`. Under torchrun only the first rank writes, except
    for a sharded model's checkpoints.
    """

    def __init__(
        self,
        plan: Plan,
        loop: Loop,
        folder: RunFolder,
        writer: Writer,
        evaluation: Evaluation,
        signals: Signals,
        listeners: Sequence[Callable[[Mapping[str, Any]], None]],
        sb3: "TrainerHook | None",
    ) -> None:
        self.run, self.total, self.loop, self.learner = plan.config.run, plan.iterations, loop, loop.learner
        self.folder, self.evaluation, self.sb3, self.signals = folder, evaluation, sb3, signals
        self.listeners, self.writer = listeners, writer
        self._start_step = self.step
        self._recorded = folder.last_saved  # A checkpoint must never be ahead of the metrics.
        self._stop_requested = False
        self._is_shortened = False
        """Whether the last iteration made only some of its updates."""

    @property
    def step(self) -> int:
        return self.learner.state.iterations

    def positions(self) -> Iterator[Position]:
        """Yields each remaining iteration's position, until a callback or `run.patience` ends the run."""
        for step in range(self.step, self.total):
            if ranks.from_first(lambda: self._stop_requested or self._is_out_of_patience):
                return
            yield Position(step, self.total, 1 - step / self.total)

    def on_start(self, collector: Collector) -> None:
        self._collector = collector
        if self._recorded is None and self.evaluation.tasks:
            self.folder.record({**dict.fromkeys(CORE), "step": 0}, pending=True)
        if self._evaluates_at(self.step):
            self._evaluate_if_missing()
        self._recorded = self.step

    def before_sampling(self, position: Position) -> None:
        self.writer.check()

    def after_sampling(self, batch: Batch) -> None:
        if self.run.dump_rollouts and self.learner.algorithm.is_sampled:
            self.folder.dump("rollouts", self.step + 1, batch.sampled)

    def before_update(self, batch: Batch) -> bool:
        self.writer.check()
        return True

    def after_update(self, metrics: Metrics) -> None:
        """Records and begins to save before any evaluation, which may outlast a stopped run's grace period."""
        self.folder.record(metrics, pending=self._evaluates_at(self.step))
        self._recorded, self._is_shortened = self.step, self.loop.is_cut_short
        if self._saves_at(self.step) and not self.loop.is_cut_short:  # If cut, ranks differ until `on_end`.
            self.learner.check_weights()
            self._save(in_background=self.step < self.total or self._evaluates_at(self.step))

    def after_iteration(self, metrics: Metrics) -> None:
        self._notify(metrics | (self._evaluate() if self._evaluates_at(self.step) else {}))

    def on_end(self, error: BaseException | None) -> None:
        with self.signals.held():
            self.writer.wait()
            can_save = self._can_save(error)
            if isinstance(error, Diverged):
                self._set_aside_diverged()
                self._write_last_good_model()
            elif can_save:
                self._save(in_background=False)
                self.writer.wait()  # Pruning makes room for the model.
                self._write_model()
            self.folder.complete({})
        if error is None and self.step < self.total:  # A callback or `run.patience` has ended it.
            self.folder.cut_back(self.step)
            self._evaluate_if_missing()
        self.writer.wait()
        self._say_how_it_ended()

    def _can_save(self, error: BaseException | None) -> bool:
        """Whether the state is consistent enough to save. A sharded model needs every rank at the same step."""
        is_whole = self.learner.is_whole and self._recorded == self.step and not isinstance(error, Diverged)
        is_whole &= not (self._is_shortened and isinstance(error, KeyboardInterrupt))  # Resume repeats it exactly.
        is_whole &= not self.writer.has_failed  # Another try would only hide the cause.
        if not self.learner.policy.lm.is_sharded:
            return is_whole
        return ranks.regroup(error) and set(ranks.gather((is_whole, self.step))) == {(True, self.step)}

    @property
    def _is_out_of_patience(self) -> bool:
        return self.run.patience is not None and self.folder.ranking.evaluations_since_best >= self.run.patience

    def _notify(self, metrics: Metrics) -> None:
        for listener in self.listeners:
            listener(metrics)

    def _saves_at(self, step: int) -> bool:
        return _is_due(step, self.run.save_every, self.total) or self._evaluates_at(step)

    def _evaluates_at(self, step: int) -> bool:
        return bool(self.evaluation.tasks) and (step == 0 or _is_due(step, self.run.eval_every, self.total))

    def _evaluate_if_missing(self) -> None:
        def is_missing() -> bool:
            lines = [line for line in self.folder.history() if line["step"] == self.step]
            return any(line.get("eval/reward") is None and line.get("eval/failed", True) for line in lines)

        if bool(self.evaluation.tasks) and ranks.from_first(is_missing):
            self._notify({"step": self.step, **self._evaluate()})

    def _evaluate(self) -> Metrics:
        figures, rollouts = self.evaluation(self._collector, self.learner.passes, self.step)
        if rollouts is not None:
            self.folder.dump("evaluations", self.step, rollouts)
        self.folder.complete(figures)
        self._prune()
        if self.run.callbacks:  # Their `on_evaluation` may read this step's checkpoint.
            self.writer.wait()
        self._stop_requested = self.sb3 is not None and not self.sb3.report_evaluation(self.step, figures)
        return figures

    def _save(self, *, in_background: bool) -> None:
        self._recorded = None  # If this fails, a retry in `on_end` would only hide the cause.
        self.writer.wait()
        is_sharded, last = self.learner.policy.lm.is_sharded, self.folder.last_saved if ranks.is_first() else None
        if (ranks.gather(last)[0] if is_sharded else last) != self.step:
            path = self.folder.checkpoint(self.step)
            sync = partial(self.folder.sync, range((last or 0) + 1, self.step + 1))
            if in_background and (write := self.loop.snapshot(path)):
                self.writer.submit(sync)
                self.writer.submit(write)
            else:
                sync()
                self.loop.save(path)
        self._recorded = self.step
        self._prune()

    @ranks.first_only
    def _prune(self) -> None:
        """Has the writer prune checkpoints, after the one that it may be writing.

        The best steps are chosen now, since the ranking changes as training goes on.
        """
        best = self.folder.ranking.best_of_each_period()
        self.writer.submit(partial(self.folder.prune, self.run.keep_checkpoints, self._saves_at, best))

    def _write_model(self) -> None:
        if self.step == 0:
            return
        policy, algorithm = self.learner.policy.for_saving(), self.learner.algorithm

        def write(save: Callable[[Path], None], folder: Path) -> None:
            save(folder)
            SavedRun(self.folder.path).write_notes(folder, self.step)

        if policy.lm.has_adapter and algorithm.writes_text:
            self.folder.write("adapter", partial(write, policy.save_adapter))
        self.folder.write("model", partial(write, partial(algorithm.save_model, policy)))

    @ranks.first_only
    def _set_aside_diverged(self) -> None:
        """Sets diverged weights aside. A lower learning rate cannot mend them, so resume must start earlier."""
        if self.folder.last_saved == self.step:
            place = self.folder.set_aside(self.folder.checkpoint(self.step))
            say(f"The weights of step {self.step} have diverged, and are moved to {place}.")
        if self.step == self._start_step > 0:  # The previous run ended at this step, and wrote these weights.
            for path in filter(Path.exists, (self.folder.path / "model", self.folder.path / "adapter")):
                self.folder.set_aside(path)

    @ranks.first_only
    def _write_last_good_model(self) -> None:
        """Writes the last checkpoint's model. A sharded model would need every rank, so it is left to `export`."""
        run, step = self.folder.path, self.folder.last_saved
        if step and self.learner.policy.lm.is_sharded:
            command = shlex.join(["rl4text", "export", str(run), "FOLDER", "--step", "last"])
            say(f"{run / 'model'} is not updated, as the model is sharded. For that of step {step}, run: {command}")
        elif step:
            with checkpoint.opened(self.folder.checkpoint(step)) as saved:
                self.loop.restore(saved)
            self._write_model()
            say(f"{run / 'model'} has the weights of step {step}, from before they diverged.")

    @ranks.first_only
    def _say_how_it_ended(self) -> None:
        ranking = self.folder.ranking
        saved, best = self.folder.last_saved, ranking.best()
        if not saved:
            return
        say(f"Step {saved} of {self.total} is saved in {self.folder.path}")
        if saved < self.total and self._is_out_of_patience:
            say(f"It stopped early, as run.patience is {self.run.patience}. To go on, raise that and use --resume.")
        elif saved < self.total:
            say("To go on, train again with --resume.")
        name = ranking.criterion
        if best is not None and ranking.fails_to_beat_start(best):
            bound = "most" if name == "eval/reward" else "least"
            lines = self.folder.metrics_by_step()
            before, after = Figure.of(lines[0], name), Figure.of(lines[best], name)
            say(f"No step beat the start: {name} was {before}, and later at {bound} {after}.")
        elif best != saved and best in self.folder.saved_steps:
            say(f"The best by {name} was step {best}, whose checkpoint is kept too.")
        if earlier := [str(step) for step in ranking.best_of_each_period()[:-1] if step != saved]:
            say(
                f"Figures from before a change on resume are not compared. The best then is kept: {', '.join(earlier)}."
            )


def _is_due(step: int, every: int, total: int) -> bool:
    return step == total or (every > 0 and step % every == 0)
