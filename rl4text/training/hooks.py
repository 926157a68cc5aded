"""The hooks through which evaluation, dumps, checkpoints, signals and SB3's callbacks join the loop."""

from rl4text.training.batches import Batch
from rl4text.training.collect import Collector
from rl4text.training.schedule import Position
from rl4text.training.summary import Metrics


class Hook:
    """The loop calls these methods in this order, on every rank."""

    def on_start(self, collector: Collector) -> None:
        """Runs once. `collector` plays episodes with the policy, as an evaluation needs to."""

    def before_sampling(self, position: Position) -> None:
        """Runs at the start of each iteration."""

    def after_sampling(self, batch: Batch) -> None:
        """Runs for every batch, even one with so many failures that the run is about to end."""

    def before_update(self, batch: Batch) -> bool:
        """Returns False to discard the batch and end the run."""
        return True

    def before_step(self) -> None:
        """Runs before each optimiser step. Until the first, the iteration can be abandoned."""

    def after_update(self, metrics: Metrics) -> None:
        """Runs once the weights match the state again, even if the update ended between two steps.

        Only a save may fail or block here.
        """

    def after_iteration(self, metrics: Metrics) -> None:
        """Runs last in an iteration, and is the place for slow work that may be interrupted."""

    def on_end(self, error: BaseException | None) -> None:
        """Runs once, however the run ended. Hooks are called in reverse order."""
