"""Says whether a step is better than the model before training."""

import math
from collections.abc import Mapping
from typing import Any

from rl4text.experiment.evaluation.standard_error import Figure
from rl4text.experiment.folder.ranking import Ranking
from rl4text.experiment.folder.run_folder import RunFolder

BETTER, WORSE, WITHIN_NOISE = "better than the start", "worse than the start", "within the noise of the start"


def against_start(folder: RunFolder, first: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Compares two lines of a run's metrics, and returns the verdict under the name of the figure that ranks steps.

    A step is better or worse only by more than the standard error of the difference. That error treats the two
    evaluations as independent, which is cautious, as they share their prompts. There is no verdict without errors.
    """
    ranking = Ranking(folder.path / "evaluations", [first, now], folder.changes())
    name = ranking.criterion
    if ranking.periods != [[0, now.get("step")]]:  # A figure is missing, or a change on resume altered its meaning.
        return {}
    before, after = Figure.of(first, name), Figure.of(now, name)
    if before.error is None or after.error is None:
        return {}
    gain, noise = ranking.gain(now["step"], 0), math.hypot(before.error, after.error)
    return {name.removeprefix("eval/"): BETTER if gain > noise else WORSE if gain < -noise else WITHIN_NOISE}
