"""Fluency, as a fixed language model sees it."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rl4text.errors import UsageError
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._coverage import warn_of_unreadable_prompts
from rl4text.rewards.builtin._hub import Device, ModelName, read_config
from rl4text.rewards.lazy import LazyReward
from rl4text.support.settings import Count
from rl4text.types import Completion, Sample, Score

if TYPE_CHECKING:
    from torch import Tensor


class Perplexity(LazyReward):
    """A completion scores minus the log of its perplexity, at most 0. A corpus scores its perplexity: lower is better.

    With `include_prompt` the model reads the prompt first. Only the completion's tokens ever count.
    """

    @checked
    def __init__(
        self,
        model: ModelName = "distilbert/distilgpt2",
        *,
        include_prompt: bool = False,
        device: Device = "auto",
        batch_size: Count = 8,
    ) -> None:
        super().__init__(_LoadedPerplexity, model, include_prompt, device, batch_size)
        self._model, self.batch_size = model, batch_size

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        _check_causal(self._model)
        warn_of_unreadable_prompts(self.name, self._model, samples)


class _LoadedPerplexity(Reward):
    def __init__(self, model: str, include_prompt: bool, device: str, batch_size: int) -> None:
        _check_causal(model)

        from transformers import AutoModelForCausalLM

        from rl4text.rewards.builtin._pretrained import Pretrained

        self.pretrained = Pretrained(AutoModelForCausalLM, model, device, batch_size)
        self.include_prompt, self.batch_size = include_prompt, batch_size
        tokenizer = self.pretrained.tokenizer
        self.start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        # A blank text scores as a uniform guess would, or saying nothing would be the best policy.
        guess = -math.log(self.pretrained.config.vocab_size)
        means = [statistics.fmean(logps) if logps else guess for logps in self._logps(completions)]
        return [Score(mean, extras={"perplexity": math.exp(-mean)}) for mean in means]

    def corpus(self, completions: Sequence[Completion]) -> float:
        logps = list(itertools.chain.from_iterable(self._logps(completions)))
        return math.exp(-statistics.fmean(logps)) if logps else float(self.pretrained.config.vocab_size)

    def _logps(self, completions: Sequence[Completion]) -> list[list[float]]:
        """The log-probability of each token of each completion."""
        windows = [(index, *window) for index, c in enumerate(completions) for window in self._windows(c)]
        rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for _, ids, _ in windows]
        logps: list[list[float]] = [[] for _ in completions]
        for (index, _, scored), window in zip(windows, self.pretrained.map(self._forward, rows), strict=True):
            logps[index] += window[-scored:]
        return logps

    def _windows(self, completion: Completion) -> Iterator[tuple[list[int], int]]:
        """Runs of ids that fit the model, each with the number of its last ones to score."""
        prompt = self.pretrained.text_ids(completion.sample.prompt_text) if self.include_prompt else []
        text = self.pretrained.text_ids(completion.text) if completion.text.strip() else []
        ids, limit = [self.start_id, *prompt, *text], self.pretrained.max_length
        start = len(ids) - len(text)
        while start < len(ids):
            end = min(len(ids), max(limit, start + limit // 2))
            yield ids[max(0, end - limit) : end], end - start
            start = end

    def _forward(self, inputs: dict[str, "Tensor"]) -> list[list[float]]:
        logits_BTV = self.pretrained.model(**inputs, use_cache=False).logits
        lengths = inputs["attention_mask"].sum(1).tolist()
        # A row at a time, as a second copy of all the logits would double the peak memory.
        return [
            logits_TV[: length - 1].float().log_softmax(-1).gather(1, ids_T[1:length, None])[:, 0].tolist()
            for logits_TV, ids_T, length in zip(logits_BTV, inputs["input_ids"], lengths, strict=True)
        ]


def _check_causal(model: str) -> None:
    config = read_config(model)
    architectures = config.get("architectures") or ()
    if config.get("is_encoder_decoder") or any("MaskedLM" in name or "Classif" in name for name in architectures):
        raise UsageError(f"The model {model} is not a causal language model, which perplexity needs.")
