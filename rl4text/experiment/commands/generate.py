"""`rl4text generate`: completions for prompts, or a chat."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

import torch

from rl4text.errors import UsageError, printable
from rl4text.experiment.commands.prompting import Prompting
from rl4text.experiment.run.display import hide_loading_bars, say
from rl4text.models.model import policy_alone
from rl4text.models.settings import MAX_BATCH
from rl4text.models.tokenizer import room_after
from rl4text.sampling.generate import encoder_for, generate
from rl4text.sampling.vllm.limits import refusal
from rl4text.types import Message, Sample


def completions(settings: Prompting, prompts: Sequence[str], n: int = 1) -> Iterator[tuple[str, str]]:
    """Yields (prompt, completion) `n` times for each prompt. Without `prompts`, reads standard input."""
    if settings.sampling.engine == "vllm":
        raise refusal("serve rl4text generate, which samples in its own process")
    if n < 1 or (n > 1 and not prompts and sys.stdin.isatty()):
        raise UsageError(f"-n should be at least 1, and in a chat exactly 1, not {n}.")
    hide_loading_bars()
    generator = _Generator(settings)
    if prompts or not sys.stdin.isatty():
        return generator.answer_all(prompts or _lines(), n)
    return generator.converse()


class _Generator:
    def __init__(self, settings: Prompting) -> None:
        self.settings, self.policy = settings, policy_alone(settings.model, settings.sampling)
        self.policy.chat_template_kwargs = settings.data.chat_template_kwargs
        self.encoder = encoder_for(self.policy)
        torch.seed() if settings.run.seed is None else torch.manual_seed(settings.run.seed)

    def answer_all(self, prompts: Iterable[str], n: int) -> Iterator[tuple[str, str]]:
        numbered = (each for each in enumerate(prompts, 1) for _ in range(n))
        while batch := list(itertools.islice(numbered, self.settings.sampling.max_batch or MAX_BATCH)):
            samples = [self._sample(text, number) for number, text in batch]
            yield from zip((text for _, text in batch), self._complete(samples), strict=True)

    def converse(self) -> Iterator[tuple[str, str]]:
        """Runs an interactive chat. A model that takes plain text gets no history."""
        say("Type a message. Ctrl-D ends.")
        history: list[Message] = []
        for number, text in enumerate(_typed(), 1):
            try:
                sample = (
                    Sample([*history, {"role": "user", "content": text}]) if history else self._sample(text, number)
                )
                [answer] = self._complete([sample])
            except UsageError as error:
                say(printable(f"{error}{' The chat starts afresh.' if history else ''}"))
                history = []
                continue
            if not isinstance(sample.prompt, str):
                history = [*sample.prompt, {"role": "assistant", "content": answer}]
            yield text, answer

    def _sample(self, text: str, number: int) -> Sample:
        return self.settings.data.sample(text, number, template=self.encoder.chats.template)

    def _complete(self, samples: Sequence[Sample]) -> Iterator[str]:
        for limit, alike in itertools.groupby(samples, self._limit):
            yield from generate(self.policy, list(alike), limit, self.settings.sampling)

    def _limit(self, sample: Sample) -> int:
        """Returns the most tokens that a completion may have, given the room left in the model's context."""
        length = len(self.encoder(sample).ids)
        if (room := room_after(self.policy.lm.net.config, length)) == 0:
            raise UsageError(f"A prompt of {length} tokens leaves no room in the model's context.")
        return min(self.settings.env.max_episode_length, room or sys.maxsize)


def _lines() -> Iterator[str]:
    try:
        lines = (line.removeprefix("\N{BYTE ORDER MARK}").rstrip("\r\n") for line in sys.stdin)
        yield from filter(str.strip, lines)
    except UnicodeDecodeError as error:
        raise UsageError(f"Standard input is not {error.encoding} text. Save it so.") from None


def _typed() -> Iterator[str]:
    try:
        while True:
            if (text := input("> ")).strip():
                yield text
    except EOFError:
        say("")
