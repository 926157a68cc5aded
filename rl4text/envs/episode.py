"""One episode, from the trainer's side: it asks for a turn, takes the environment's answer, and ends with a score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rl4text.data.images import followed_by
from rl4text.envs.turns import Replaced, Task, TurnResult, add_score
from rl4text.errors import RunError, UsageError
from rl4text.rewards.base import fits_float32
from rl4text.sampling.sampler import Request, SamplingParams, Turn
from rl4text.support.seeds import derive_seed
from rl4text.types import Completion, Sample, Score
from rl4text.workers.jobs import Failure

ENVIRONMENT_FAILED = "The environment failed: "

_SPARSE_BYTES = 17
"""What a sparse matrix of bytes takes for each that is not zero."""

_IDS: dict[int, int] = {}


class PlayedTurn(NamedTuple):
    start: int
    """Its place among the episode's tokens."""
    rewards: np.ndarray
    """One for each token that was played. A wrapper may end the episode before the turn's last."""
    columns: Mapping[str, Any]
    version: int


class Episode:
    """Call `begin`; `request` and `extend` until it `is_over`; and `finish`, with a score if it `needs_score`."""

    def __init__(self, task: Task, member: int, params: SamplingParams, max_length: int) -> None:
        """`member` is its place among the episodes of its task."""
        self.task, self.params, self.max_length = task, params, max_length
        self.seed = derive_seed(task.seed, "member", member)
        self.prompt: Sequence[int] = []
        self.tokens = np.zeros(0, np.int32)
        """All after the prompt, whoever wrote them."""
        self.turns: list[PlayedTurn] = []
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

    def request(self, max_turn_length: int, *, continues: bool) -> Request:
        seed, room = derive_seed(self.seed, "turn", len(self.turns)), self.max_length - len(self.tokens)
        prompt = followed_by(self.prompt, self.tokens.tolist()) if len(self.tokens) else self.prompt
        return Request(prompt, min(room, max_turn_length), seed, self.params, self if continues else None)

    def extend(self, turn: Turn, result: TurnResult | Replaced | Failure) -> None:
        """Whatever the environment appended after the model's tokens is not trained on."""
        if isinstance(result, Replaced):  # With the old seed, the model would repeat the calls that have been made.
            self.seed, self.tokens, self.turns = derive_seed(self.seed, "replacement", 0), self.tokens[:0], []
            self.prompt = self.prompt if list(self.prompt) == list(result.prompt) else result.prompt
            return
        rewards = np.zeros(len(turn.tokens)) if isinstance(result, Failure) else result.rewards
        columns = {name: _small(column) if name == "allowed" else column for name, column in turn.columns.items()}
        self.turns.append(PlayedTurn(len(self.tokens), rewards, columns, turn.version))
        self.tokens = np.concatenate([self.tokens, turn.tokens[: len(rewards)]], dtype=np.int32)
        if isinstance(result, Failure):
            self._fail(result)
            return
        prompt, tokens = np.split(result.ids, [len(self.prompt)])
        if not (np.array_equal(prompt, self.prompt) and np.array_equal(tokens[: len(self.tokens)], self.tokens)):
            raise RunError("The environment changed tokens that the model had seen. It may only append.")
        self.tokens = tokens.copy()
        if result.info:
            completion = result.info["completion"]
            completion.seed, completion.token_ids = derive_seed(self.seed, "reward", 0), _shared(completion.token_ids)
            completion.episode_ids = completion.episode_ids and _shared(completion.episode_ids)
            self.info = result.info

    @property
    def was_paid(self) -> bool:
        """Whether the environment has paid it a reward."""
        return any(turn.rewards.any() for turn in self.turns)

    def finish(self, score: Score | None = None, *, environment_pays: bool = False) -> None:
        """Where the `environment_pays`, an episode to which no reward applies is trained on what it got, even on 0."""
        paid, environment_pays = [turn.rewards for turn in self.turns], environment_pays or self.was_paid
        if score is not None:
            add_score(self.info, score)
            paid[-1][-1] += score.value or 0.0
        if environment_pays and (own := self.info["score"]).value is None and own.error is None:
            self.info["score"] = replace(own, value=0.0)
        if not fits_float32(sum(float(abs(rewards).sum()) for rewards in paid)):
            total = sum(sum(rewards.tolist()) for rewards in paid)
            self.info["score"] = Score(
                None, error=f"The episode's rewards add up to {total}, which is not a finite float32."
            )
            for rewards in paid:
                rewards.fill(0)
        self.info.setdefault("episode", {"r": sum(float(one.sum()) for one in paid), "l": sum(map(len, paid))})

    def _fail(self, failure: Failure) -> None:
        """The environment has lost the episode, so its completion is made from the ids that are known here."""
        if failure.kind is UsageError:
            raise UsageError(failure.message)
        vocabulary = self.params.vocabulary
        decode = vocabulary.decode if vocabulary.backend is not None else str
        sample = self.task.sample or Sample(decode(list(self.prompt)))
        turns = [self.tokens[turn.start :][: len(turn.rewards)].tolist() for turn in self.turns]
        text, token_ids = "\n".join(map(decode, turns)), tuple(token for turn in turns for token in turn)
        completion = Completion(sample, text, token_ids=token_ids, finished=False)
        self.info = {"completion": completion, "score": Score(None, error=ENVIRONMENT_FAILED + failure.message)}


def _small(mask_TW: Any) -> Any:
    """NLPO's mask is mostly zeros. Kept sparse until then, it is not held twice while it is copied to the rollouts."""
    return mask_TW.to_sparse() if mask_TW.count_nonzero() * _SPARSE_BYTES < mask_TW.numel() else mask_TW


def _shared(ids: Sequence[int]) -> tuple[int, ...]:
    """With one object for each id. As they come from a worker, each token has its own, of 32 bytes."""
    return tuple(map(_IDS.setdefault, ids, ids))
