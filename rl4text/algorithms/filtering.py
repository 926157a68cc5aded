"""DAPO's dynamic sampling: which groups can teach anything."""

import torch
from torch import Tensor

from rl4text.algorithms.advantages import varies
from rl4text.algorithms.rollouts import Rollouts
from rl4text.algorithms.summary import as_number
from rl4text.errors import suggestion
from rl4text.support.settings import SettingError


def in_varied_group(rollouts: Rollouts, metric: str | None) -> Tensor:
    """B: whether `metric` differs among the scored completions of the row's group. With no metric, all pass."""
    if not metric:
        return torch.ones(len(rollouts), dtype=torch.bool)
    values_B = rollouts.rewards_BT.double().sum(1) if metric == "reward" else _extra(rollouts, metric)
    known_B = rollouts.scored_B & ~values_B.isnan()
    known_groups = rollouts.group_B[known_B]
    return torch.isin(rollouts.group_B, known_groups[varies(values_B[known_B], known_groups)])


def _extra(rollouts: Rollouts, metric: str) -> Tensor:
    """NaN in the rows that lack it. In a mixture, `accuracy` stands for any part's, and `math/accuracy` for one."""

    def value(extras: dict[str, object]) -> float | None:
        name = metric if metric in extras else next((name for name in extras if name.endswith(f"/{metric}")), "")
        return as_number(extras.get(name))

    values = [value(dict(score.extras)) for score in rollouts.scores]
    if all(value is None for value in values) and rollouts.scored_B.any():
        names = dict.fromkeys(["reward", *(name for score in rollouts.scores for name in score.extras)])
        problem = f"{metric} is not among the numbers that the rewards give. {suggestion(metric, names)}"
        raise SettingError(["algorithm", "filter_metric"], f"{{key}} {problem}")
    return torch.tensor([torch.nan if value is None else value for value in values], dtype=torch.float64)
