"""How evaluation, dumps, checkpoints, signals and SB3's callbacks hang on the loop."""

from rl4text.training.batches import Batch
from rl4text.training.collect import Collector
from rl4text.training.schedule import Position
from rl4text.training.summary import Metrics


class Hook:
    """The loop calls these in this order. Under torchrun it does so on every rank."""

    def on_start(self, collector: Collector) -> None:
        """Once. `collector` plays episodes with the policy, as an evaluation needs to."""

    def before_sampling(self, position: Position) -> None:
        """An iteration begins."""

    def after_sampling(self, batch: Batch) -> None:
        """Also for a batch with so many failures that the run is about to end."""

    def before_update(self, batch: Batch) -> bool:
        """False ends the run, and the batch is thrown away."""
        return True

    def before_step(self) -> None:
        """Before each step of the optimiser. Up to the first, the iteration can be given up."""

    def after_update(self, metrics: Metrics) -> None:
        """The weights are whole again. This is also called if the update ended between two of its steps.

        Nothing here may fail or wait, but for a save.
        """

    def after_iteration(self, metrics: Metrics) -> None:
        """For what is slow, and may be interrupted."""

    def on_end(self, error: BaseException | None) -> None:
        """Once, whatever ended the run. The last hook is the first to be told."""
