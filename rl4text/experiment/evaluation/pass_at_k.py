"""pass@k: the chance that at least one of k completions of a prompt passes."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rl4text.errors import suggestion
from rl4text.experiment.config.schema import Config
from rl4text.experiment.evaluation.standard_error import STDERR, mean_and_error
from rl4text.models.rollouts import Rollouts
from rl4text.training.summary import Metrics, as_number, numeric_extras


def pass_at_k(n: int, n_passed: int, k: int) -> float:
    """Estimates pass@k without bias, as the share of k-subsets of n completions that include a pass."""
    return 1 - math.comb(n - n_passed, k) / math.comb(n, k)


def pass_figures(rollouts: Rollouts, config: Config) -> Metrics:
    """Returns each pass@k as a mean over prompts. A completion without a score does not pass."""
    settings = config.eval
    name = deciding_name(rollouts, settings.pass_on)
    if name is None:
        totals = zip(rollouts.return_B.tolist(), rollouts.scored_B.tolist(), strict=True)
        values = [total if is_scored else None for total, is_scored in totals]
    else:
        values = [as_number(score.extras.get(name)) for score in rollouts.scores]
    if all(value is None for value in values):  # The name may be misspelt, so reporting 0 could mislead.
        return {f"pass@{k}{part}": None for k in config.pass_ks for part in ("", STDERR)}
    passed, judged = defaultdict[int, int](int), set()
    for group, value, score in zip(rollouts.group_B.tolist(), values, rollouts.scores, strict=True):
        passed[group] += value is not None and value >= settings.pass_threshold - 1e-6
        # A prompt that the named reward does not apply to, as by its `when`, is left out.
        if name is None or score.error or _reward_answered(name, score.extras):
            judged.add(group)
    figures = Metrics()
    for k in config.pass_ks:
        figures |= mean_and_error(f"pass@{k}", [pass_at_k(settings.n, passed[group], k) for group in judged], [*judged])
    return figures


def deciding_name(rollouts: Rollouts, pass_on: str | None) -> str | None:
    """Returns the extra that decides a pass, or None for the total: `reward`, unless a reward has that name."""
    return None if pass_on == "reward" and not any(pass_on in score.extras for score in rollouts.scores) else pass_on


def warn_if_absent(rollouts: Rollouts, pass_on: str | None) -> None:
    """Warns if no score has `eval.pass_on`. A reward's extras are known only once it has run."""
    if (name := deciding_name(rollouts, pass_on)) is not None and name not in (
        found := numeric_extras(rollouts.scores)
    ):
        advice = suggestion(name, found) if found else ""
        logging.getLogger("rl4text").warning("No completion has a number for eval.pass_on, %s. %s", name, advice)


def _reward_answered(name: str, extras: Mapping[str, Any]) -> bool:
    """Whether the reward `name`, or the reward that has `name` as an extra, gave a number."""
    return any(as_number(extra) is not None for key, extra in extras.items() if f"{name}/".startswith(f"{key}/"))
