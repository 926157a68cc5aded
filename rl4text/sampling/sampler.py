"""What any sampler is asked for, and what it answers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rl4text.models.settings import MAX_BATCH, EvalSampling, Sampling
from rl4text.models.tokenizer import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.model import Model


@dataclass(frozen=True)
class TopMask:
    """NLPO's mask: the tokens that another model finds likely."""

    model: Model
    top: float | int
    """A share of the probability, or a number of tokens."""
    at_least: int


@dataclass(frozen=True, eq=False)
class SamplingParams:
    """What the requests of an iteration, or of an evaluation, have in common."""

    settings: Sampling
    vocabulary: Vocabulary
    """Its EOS ids and stop texts end a turn, and no id past its size is sampled."""
    mask: TopMask | None = None
    n_top: int = 0
    """So many of the likeliest tokens are reported at each position, in the columns `top_ids` and `top_logp`."""

    @property
    def n_beams(self) -> int:
        return self.settings.num_beams if isinstance(self.settings, EvalSampling) else 1

    def ends(self, tokens: Sequence[int], max_tokens: int) -> bool:
        return tokens[-1] in self.vocabulary.eos_ids or len(tokens) == max_tokens or self.vocabulary.stops(tokens)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    seed: int
    """The turn's random numbers follow from it alone, whatever is sampled beside it."""
    params: SamplingParams
    episode: Hashable | None = None
    """Given where another turn may follow, whose prompt begins with this one's and its tokens. See `release`."""


@dataclass
class Turn:
    tokens: Sequence[int]
    columns: dict[str, Tensor] = field(default_factory=dict)
    """What was known as each token was sampled: `logp`, `entropy`, and where they apply `values` and `allowed`."""
    version: int = 0
    """The version of the weights that wrote its first token."""
    later_versions: dict[int, int] = field(default_factory=dict)
    """If newer weights took over: their version, by the index of the first token that they wrote."""

    @classmethod
    def of_versions(cls, tokens: Sequence[int], columns: dict[str, Tensor], versions: dict[int, int]) -> Turn:
        """`versions` has the weights' version at token 0, and at each token where sampling was taken up again."""
        later = {first: version for first, version in versions.items() if version != versions[0]}
        return cls(tokens, columns, versions[0], later)


def answer(future: Future[Turn], turn: Turn) -> None:
    """Unless it was cancelled, which another thread may do at any moment."""
    if future.set_running_or_notify_cancel():
        future.set_result(turn)


class Sampler:
    """Takes one request at a time, and is free to batch them. All methods are called from one thread."""

    is_remote = False
    """Then a turn's only column is `logp`, of the distribution after top-k, top-p, min-p and the bans on tokens."""

    @property
    def is_busy(self) -> bool:
        """Whether any request is unanswered."""
        raise NotImplementedError

    @property
    def is_draining(self) -> bool:
        """Whether only a few long turns are left, which had better wait for other rows to fill the batch."""
        return False

    def max_batch(self, params: SamplingParams) -> int:
        """The most requests that it works on at once."""
        return params.settings.max_batch or MAX_BATCH

    @property
    def needs_waves(self) -> bool:
        """Whether it gives the same tokens again only if requests come in the same batches, and not by timing."""
        return False

    def submit(self, request: Request) -> Future[Turn]:
        raise NotImplementedError

    def step(self) -> None:
        """Works for a moment, so that requests that have come meanwhile need not wait long."""
        raise NotImplementedError

    def release(self, episode: Hashable) -> None:
        """The episode has had its last turn, so nothing need be kept for it."""

    def pause(self) -> None:
        """Frees its memory, so that weights may change until the next step. Unanswered turns keep their tokens."""

    def rest(self) -> None:
        """Cancels unanswered requests, and pauses."""
        raise NotImplementedError

    def set_weights(self, version: int) -> None:
        """Later requests are answered by the policy's weights as they are now, after `version` iterations."""
        raise NotImplementedError

    def sync_weights(self) -> None:
        """Does the slow part of `set_weights`, unless it is done. All ranks call it together, before any request."""

    def close(self) -> None:
        """Frees what it holds outside this process, until the next `sync_weights`."""

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        self.sync_weights()
        futures = [self.submit(request) for request in requests]
        try:
            while self.is_busy:
                self.step()
        finally:
            self.rest()
        return [future.result() for future in futures]
