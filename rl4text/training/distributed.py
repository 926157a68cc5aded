"""An iteration's work, shared out over the ranks.

Every rank holds the whole iteration, and so computes the same filter, advantages, metrics and minibatches. Only the
costly work is shared out: the episodes, and each pass through a model. In one process a share is the whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from rl4text.agents.trace import to_rollouts
from rl4text.envs.turns import Task
from rl4text.models.rollouts import Rollouts
from rl4text.parallel.ranks import add_up, from_first, gather, have_joined, place
from rl4text.rewards.scoring import Scorer
from rl4text.sampling.sampler import SamplingParams
from rl4text.support import event_loop
from rl4text.training.collect import Collector, Round
from rl4text.training.summary import Clock
from rl4text.types import Score

Infos = list[dict[str, Any]]
"""Each episode's last `info`, for SB3's callbacks."""

Finish = Callable[[Clock], tuple[Rollouts, Infos]]
"""A function that waits for the started episodes, and returns them."""


def begin(
    collector: Collector, tasks: Sequence[Task], group_size: int, params: SamplingParams, *, score: bool = True
) -> Finish:
    """Starts this rank's share of the tasks. Their seeds alone decide their random draws."""
    share = place().share(len(tasks)) if have_joined() else range(len(tasks))
    together = score and have_joined() and sees_past_groups(collector.agent.scorers(), group_size > 1)
    if params.mask is not None:
        params = replace(params, mask=replace(params.mask, model=params.mask.model.for_sampling()))
    round = collector.start(tasks[share.start : share.stop], group_size, params, score=score and not together)

    def finish(clock: Clock) -> tuple[Rollouts, Infos]:
        collector.wait(round, clock)
        if together:
            with clock("reward"):
                _score_on_first_rank(collector, round)
        with clock("env"):
            own, infos = to_rollouts(round.groups), [trace.info for group in round.groups for trace in group]
            round.traces.clear()
        if not have_joined():
            return own, infos
        with clock("wait"):
            rows = slice(share.start * group_size, share.stop * group_size)
            return _of_all_ranks(replace(own, group_B=own.group_B + share.start) if share else None, infos, rows)

    return finish


def rows_of_this_rank(rollouts: Rollouts) -> list[int]:
    """Returns this rank's rows for a model pass: adjacent, to share prompts, and balanced by token count."""
    if not have_joined():
        return list(range(len(rollouts)))
    length_B = rollouts.length_B.view(-1, rollouts.rows_together).sum(1)
    middle_B = length_B.cumsum(0) - (length_B + 1) // 2
    is_own_B = (middle_B * place().size // length_B.sum() == place().rank).repeat_interleave(rollouts.rows_together)
    return is_own_B.nonzero()[:, 0].tolist()


def _of_all_ranks(own: Rollouts | None, infos: Infos, rows: slice) -> tuple[Rollouts, Infos]:
    """Gathers all ranks' rollouts. NLPO's mask can be gigabytes, so it is summed in place and never pickled."""
    mask_BTW = None if own is None else own.allowed_BTW
    n_bytes = 0 if mask_BTW is None else mask_BTW.shape[2]
    parts, all_infos, sizes = zip(*gather((own and replace(own, allowed_BTW=None), infos, n_bytes)), strict=True)
    whole = parts[0].concat([part for part in parts if part is not None])
    if any(sizes):
        allowed_BTW = torch.zeros(*whole.trained_BT.shape, max(sizes), dtype=torch.uint8)
        if mask_BTW is not None:
            allowed_BTW[rows, : mask_BTW.shape[1]] = mask_BTW
        add_up([allowed_BTW])
        whole = replace(whole, allowed_BTW=allowed_BTW)
    return whole.with_scores(whole.scores), [info for part in all_infos for info in part]


def sees_past_groups(scorers: Sequence[Scorer], has_groups: bool) -> bool:
    """Whether a reward's call may need rows of two ranks. Without groups, the scope `group` joins adjacent rows."""

    def scopes(scorer: Scorer) -> set[str]:
        return set().union(*map(scopes, scorer.parts)) if scorer.parts else {scorer.traits.scope}

    found = set().union(*map(scopes, scorers))
    return "iteration" in found or ("group" in found and not has_groups)


def _score_on_first_rank(collector: Collector, round: Round) -> None:
    traces = [trace for group in round.groups for trace in group]
    parts = gather([None if trace.score else trace.completion for trace in traces])
    everyones = [completion for part in parts for completion in part]

    async def score_all() -> list[Score | None]:
        return await collector.score(round, list(map(event_loop.ready, everyones)))

    scores = from_first(lambda: event_loop.run(score_all()))
    for trace, score in zip(traces, scores[sum(map(len, parts[: place().rank])) :], strict=False):
        trace.score = score or trace.score
