"""One episode, from the trainer's side: it asks for a turn, takes the environment's answer, and ends with a score."""

from collections.abc import Sequence
from typing import Any

from rl4text.data.images import followed_by
from rl4text.envs.turns import Task, TurnResult, add_score
from rl4text.errors import RunError, UsageError
from rl4text.rewards.base import fits_float32
from rl4text.sampling.sampler import Request, SamplingParams, Turn
from rl4text.support.seeds import derive_seed
from rl4text.types import Completion, Sample, Score
from rl4text.workers.jobs import Failure

ENVIRONMENT_FAILED = "The environment failed: "


class Episode:
    """Call `begin`; `request` and `extend` until it `is_over`; and `finish`, with a score if it `needs_score`."""

    def __init__(self, task: Task, member: int, params: SamplingParams, max_length: int) -> None:
        """`member` is its place among the episodes of its task."""
        self.task, self.params, self.max_length = task, params, max_length
        self.seed = derive_seed(task.seed, "member", member)
        self.prompt: Sequence[int] = []
        self.tokens: list[int] = []
        """All after the prompt."""
        self.trained: list[bool] = []
        """Whether the model wrote each."""
        self.rewards: list[float] = []
        """One for each token that the model wrote."""
        self.turns: list[Turn] = []
        self.info: dict[str, Any] = {}
        """The environment's last, with `completion`, and in the end `score`."""

    @property
    def is_over(self) -> bool:
        return bool(self.info)

    @property
    def needs_score(self) -> bool:
        return "score" not in self.info

    def begin(self, prompt: Sequence[int] | Failure) -> None:
        if isinstance(prompt, Failure):
            self._fail(prompt)
        else:
            self.prompt = prompt

    def request(self) -> Request:
        seed = derive_seed(self.seed, "turn", len(self.turns))
        return Request(followed_by(self.prompt, self.tokens), self.max_length - len(self.tokens), seed, self.params)

    def extend(self, turn: Turn, result: TurnResult | Failure) -> None:
        """Whatever the environment appended after the model's tokens is not trained on."""
        if isinstance(result, Failure):
            self._append(turn, [0.0] * len(turn.tokens), [*self.tokens, *turn.tokens])
            self._fail(result)
            return
        seen = [*self.prompt, *self.tokens, *turn.tokens[: len(result.rewards)]]
        if result.ids[: len(seen)] != seen:
            raise RunError("The environment changed tokens that the model had seen. It may only append.")
        self._append(turn, result.rewards, result.ids[len(self.prompt) :])
        if result.info:
            self.info = result.info
            self.info["completion"].seed = derive_seed(self.seed, "reward", 0)

    def finish(self, score: Score | None = None) -> None:
        if score is not None:
            add_score(self.info, score)
            self.rewards[-1] += score.value or 0.0
        if not fits_float32(sum(map(abs, self.rewards))):
            self.info["score"] = Score(None, error=f"The episode's rewards add up to {sum(self.rewards)}.")
            self.rewards = [0.0] * len(self.rewards)
        self.info.setdefault("episode", {"r": sum(self.rewards), "l": len(self.rewards)})

    def _append(self, turn: Turn, rewards: list[float], tokens: list[int]) -> None:
        """A wrapper may end the episode before the turn's last token, which then has no reward."""
        played = len(rewards)
        self.turns.append(Turn(turn.tokens[:played], {k: v[:played] for k, v in turn.columns.items()}, turn.version))
        self.trained += [True] * played + [False] * (len(tokens) - len(self.tokens) - played)
        self.tokens, self.rewards = tokens, self.rewards + rewards

    def _fail(self, failure: Failure) -> None:
        """The environment has lost the episode, so its completion is made from the ids that are known here."""
        if failure.kind is UsageError:
            raise UsageError(failure.message)
        vocabulary = self.params.vocabulary
        decode = vocabulary.decode if vocabulary.backend is not None else str
        sample = self.task.sample or Sample(decode(list(self.prompt)))
        text = "\n".join(decode(turn.tokens) for turn in self.turns)
        token_ids = tuple(token for turn in self.turns for token in turn.tokens)
        completion = Completion(sample, text, token_ids=token_ids, finished=False)
        self.info = {"completion": completion, "score": Score(None, error=ENVIRONMENT_FAILED + failure.message)}
