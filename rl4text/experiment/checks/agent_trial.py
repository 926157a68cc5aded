"""A dry run of `env.agent`. The agent runs as it will in training, and a script answers for the model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from rl4text.agents.environment import ENVIRONMENT_FAILED
from rl4text.agents.trace import to_rollouts
from rl4text.envs.turns import Task
from rl4text.errors import RewardError, printable
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.checks.trial_episode import reference_text
from rl4text.experiment.checks.trial_update import try_update
from rl4text.experiment.evaluation.figures import Evaluation
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.sampler import Request, Sampler, Turn
from rl4text.support.storage import json_line
from rl4text.training.collect import Collector
from rl4text.training.diagnosis import said_by
from rl4text.training.failures import Failures
from rl4text.training.summary import Clock

MAX_CALLS = 8
_MOST_SHOWN = 3
"""Of the episode's conversations."""


def describe_agent(plan: Plan, task: Task, show: Callable[[str, Sequence[int]], Iterator[str]]) -> Iterator[str]:
    """Raises if the agent fails before it gets an answer. A later failure may be the script's, and is only shown."""
    assert task.sample is not None and plan.user_agent is not None
    text = reference_text(task.sample) or "Done."
    with contextlib.closing(plan.endpoint_agent(MAX_CALLS)) as agent:
        script = _Script(plan.encoder.chats.as_text(text))
        by_prompt = plan.config.algorithm.rows_per_prompt > 1
        with contextlib.closing(Collector(agent, Vocabulary.of(plan.tokenizer), script, by_prompt=by_prompt)) as played:
            played.wait(round := played.start([task], 1, played.params(plan.config.sampling)), Clock())
        rollouts = to_rollouts(round.groups)
        [completion], [score], segments = rollouts.completions, rollouts.scores, rollouts.segments(0)
        has_failed_late = bool(completion.conversations) and (score.error or "").startswith(ENVIRONMENT_FAILED)
        if (failures := Failures(rollouts)).unscored and not has_failed_late:
            raise RewardError(failures.describe(".", "trial episodes"))

        for number, segment in enumerate(segments[:_MOST_SHOWN], 1):
            yield from show(
                f"The prompt of the agent's conversation {number}, as the model sees it", segment.prompt_ids
            )
        yield printable(f"Of the sample, the agent was given: {', '.join(plan.user_agent.inputs(task.sample))}.")
        yield printable(f"A script answered each call with {text[:200]!r}, and called no tool.")
        yield f"Calls: {len(said_by('assistant', completion))}. Conversations: {len(segments)}."
        if has_failed_late:
            yield printable(f"On those answers, the episode got no score. {score.error}")
            return
        is_stopped = completion.result is None and not completion.finished
        ending = "A limit ended it" if is_stopped else f"The agent's result is {completion.result!r:.200}"
        yield printable(f"{ending}, and the reward gives {score.value}: {json_line(score.extras)}")
        if (evaluation := Evaluation(plan, agent.pool)).metrics and evaluation.tasks:
            yield printable(f"The metrics give: {json_line(evaluation.metric_figures(rollouts))}")
        if rollouts.scored_B[0] and plan.config.algorithm.is_sampled:
            try_update(plan.config, rollouts)


class _Script(Sampler):
    """It gives the same answer to every request, at once."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids

    @property
    def is_busy(self) -> bool:
        return False

    def rest(self) -> None:
        """It holds nothing."""

    def submit(self, request: Request) -> Future[Turn]:
        done: Future[Turn] = Future()
        done.set_result(Turn([*self._ids, min(request.params.vocabulary.eos_ids)][: request.max_tokens]))
        return done
