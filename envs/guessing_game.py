"""A game of several turns, which pays its own rewards. configs/guessing-game.yaml trains on it."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4text import Reply, Sample, TextGenEnv


class GuessingGame(TextGenEnv):
    """The model looks for a number from 1 to `largest`, and is told which way each guess is off."""

    def __init__(self, *, largest: int = 7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.largest = largest

    def make_sample(self, rng: np.random.Generator) -> Sample:
        question = f"Guess my number, from 1 to {self.largest}. Answer with a number only."
        return Sample([{"role": "user", "content": question}], ground_truth=int(rng.integers(1, self.largest + 1)))

    def reply(self, messages: Sequence[dict[str, Any]]) -> Reply:
        numbers = re.findall(r"\d{1,9}", messages[-1]["content"])
        if len(numbers) != 1:
            return Reply("One number, please.", reward=-0.1)
        guess, secret = int(numbers[0]), self.sample.ground_truth
        self.state.setdefault("guesses", []).append(guess)
        if guess == secret:
            return Reply("Right!", reward=1.0, done=True)
        return Reply("Higher." if guess < secret else "Lower.")
