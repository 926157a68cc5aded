"""A dry run's episodes, in which a script stands in for the model."""

import contextlib
import itertools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from rl4text.agents.environment import EnvironmentAgent
from rl4text.agents.trace import to_rollouts
from rl4text.data.chats.by_default import as_chat
from rl4text.data.chats.calls import Parsed, ToolCall, with_calls_in_content
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.data.chats.template import text_of
from rl4text.data.samples.references import answers_of
from rl4text.data.sources.rows import is_chat
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Task
from rl4text.experiment.checks.plan import Plan
from rl4text.models.rollouts import Rollouts
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.sampler import Request, Sampler, Turn
from rl4text.support.settings import listed
from rl4text.training.collect import Collector
from rl4text.training.summary import Clock
from rl4text.types import Sample

MAX_TURNS = 3
"""A turn after these runs into the length limit, so that the episode ends."""

_VALUES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}, "null": None}


def play(plan: Plan, envs: PooledEnvironments, task: Task) -> Rollouts:
    """Plays and scores the task in each environment, by the code that training uses. No tool is called."""
    envs.ask("call", [(env, "_skip_tools", (), {}) for env in range(envs.n_envs)])
    parts = EnvironmentAgent(envs), Vocabulary.of(plan.tokenizer), _Script(plan.tokenizer, envs)
    with contextlib.closing(Collector(*parts, by_prompt=plan.config.algorithm.rows_per_prompt > 1)) as collector:
        round = collector.start([task], envs.n_envs, collector.params(plan.config.sampling))
        collector.wait(round, Clock())
    return to_rollouts(round.groups)


def reference_text(sample: Sample) -> str:
    if is_chat(sample.ground_truth) and sample.ground_truth[0]["role"] == "assistant":
        return text_of(answers_of(sample)[0][-1])
    return next(iter(sample.references), "")


class _Script(Sampler):
    """The script writes a call of the first tool, if there is one, and from then on gives the sample's reference."""

    def __init__(self, tokenizer: Any, envs: PooledEnvironments) -> None:
        self.tokenizer, self.envs = tokenizer, envs
        self._turns: dict[int, int] = {}  # By the length of what comes before, which grows with each.

    @property
    def is_busy(self) -> bool:
        return False

    def rest(self) -> None:
        """It answers at once, and holds nothing."""

    def submit(self, request: Request) -> Future[Turn]:
        number, vocabulary = self._turns.setdefault(len(request.prompt), len(self._turns)), request.params.vocabulary
        names = "sample", "chat_template_kwargs", "max_turns", "_tool_schemas"
        sample, options, max_turns, schemas = self.envs.ask("get", [(0, name) for name in names])
        chats = ChatEncoder(self.tokenizer, options)
        if schemas and number == 0 and max_turns != 1:
            text = _call(chats, as_chat(sample), schemas[0]["function"])
        else:
            text = chats.template.text.following(reference_text(sample))

        eos = self.tokenizer.eos_token_id
        ends = number < MAX_TURNS and vocabulary.eos_ids
        filler = (eos if eos in vocabulary.eos_ids else min(vocabulary.eos_ids)) if ends else chats.as_text("x")[-1]
        tokens: list[int] = []
        for token in itertools.islice(itertools.chain(text, itertools.repeat(filler)), request.max_tokens):
            tokens.append(token)
            if token in vocabulary.eos_ids or vocabulary.stops(tokens):
                break
        done: Future[Turn] = Future()
        done.set_result(Turn(tokens))
        return done


def _call(chats: ChatEncoder, sample: Sample, function: Mapping[str, Any]) -> list[int]:
    """With the plainest value for each argument that is required."""
    parameters = function["parameters"]
    arguments = {name: _plainest(parameters["properties"][name]) for name in parameters.get("required", [])}
    turn = Parsed("", [ToolCall(function["name"], arguments, "call00000")]).message()
    if isinstance(sample.prompt, str) or not chats.template.writes_calls:
        return chats.template.text.following(text_of(with_calls_in_content(turn)))
    return chats.demonstration(sample.prompt, [turn]).ids


def _plainest(schema: Mapping[str, Any]) -> Any:
    schema = schema.get("anyOf", [schema])[0]
    return schema["enum"][0] if schema.get("enum") else _VALUES.get(listed(schema.get("type"))[0], "1")
