"""What a run does about completions whose reward or environment failed."""

import logging

from rl4text.agents.environment import ENVIRONMENT_FAILED
from rl4text.errors import RewardError
from rl4text.models.rollouts import Rollouts
from rl4text.rewards.scoring import explain

logger = logging.getLogger("rl4text")


class Failures:
    def __init__(self, rollouts: Rollouts) -> None:
        self.total = len(rollouts)
        self.all = [row for row in zip(rollouts.completions, rollouts.scores, strict=True) if row[1].error]
        self.unscored = [(completion, score) for completion, score in self.all if score.value is None]
        """The failures to which `on_failure` gave no value."""

    def exceed(self, max_rate: float) -> bool:
        return len(self.unscored) > max_rate * self.total

    def describe(self, consequence: str, what: str = "completions") -> str:
        failed = self.unscored or self.all
        by_environment = {(score.error or "").startswith(ENVIRONMENT_FAILED) for _, score in failed}
        culprit = " or the ".join("environment" if is_env else "reward" for is_env in sorted(by_environment))
        count = f"{len(failed)} of {self.total} {what}"
        return f"The {culprit} failed on {count}{consequence} The first failure:\n{explain(*failed[0])}"


class FailureWatch:
    """Shows a run's first failure in full, and stops the run when too many of an iteration fail."""

    def __init__(self, max_rate: float) -> None:
        self.max_rate = max_rate
        self._shown = False

    def check(self, rollouts: Rollouts) -> None:
        failures = Failures(rollouts)
        if failures.exceed(self.max_rate) or not rollouts.trained_BT.any():
            raise RewardError(failures.describe(f", and max_failure_rate is {self.max_rate:g}."))
        if failures.all and not self._shown:
            self._shown = True
            logger.warning(failures.describe(". From here on, reward/failed counts them."))
