"""What any sampler is asked for, and what it answers."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rl4text.models.settings import Sampling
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

    def ends(self, tokens: Sequence[int], max_tokens: int) -> bool:
        return tokens[-1] in self.vocabulary.eos_ids or len(tokens) == max_tokens or self.vocabulary.stops(tokens)


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    seed: int
    """The turn's random numbers follow from it alone, whatever is sampled beside it."""
    params: SamplingParams


@dataclass
class Turn:
    tokens: list[int]
    columns: dict[str, Tensor] = field(default_factory=dict)
    """What was known as each token was sampled: `logp`, `entropy`, and where they apply `values` and `allowed`."""
    version: int = 0
    """Of the weights that wrote it."""


class Sampler:
    """Takes one request at a time, and is free to batch them."""

    def submit(self, request: Request) -> Future[Turn]:
        raise NotImplementedError

    def step(self) -> None:
        """Works, or waits, until at least one request is done."""
        raise NotImplementedError

    def set_weights(self, version: int) -> None:
        """Later requests are answered by the policy's weights as they are now, after `version` iterations."""
        raise NotImplementedError

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        futures = [self.submit(request) for request in requests]
        while not all(future.done() for future in futures):
            self.step()
        return [future.result() for future in futures]
