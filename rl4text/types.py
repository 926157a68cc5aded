"""The records that everything passes around: a policy turns a Sample into a Completion, which gets a Score."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

Message = Mapping[str, Any]
"""A chat message, with `role` and `content`."""

Prompt = str | Sequence[Message]


def content_text(content: Any, kind: str = "text") -> str:
    """A message's content itself or, of a list of parts, the parts of that kind."""
    if not isinstance(content, list | tuple):
        return str(content or "")
    parts = (part if isinstance(part, Mapping) else {"text": part} for part in content)
    return "".join(str(part.get(kind) or "") for part in parts if str(part.get("type", kind)).endswith(kind))


@dataclass
class Sample:
    """A task for the model."""

    prompt: Prompt
    """Text or chat messages, uncut and with no chat template applied."""
    ground_truth: Any = None
    """The right answer or answers, as the data gave them."""
    _: KW_ONLY
    meta: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns, but for the prompt's."""
    id: str | int | None = None
    images: Sequence[Any] = ()
    """For a vision-language model: paths, bytes or PIL images, in the order in which the prompt shows them."""
    source: str | None = field(default=None, repr=False, compare=False)
    """The name of its source, if `data.train` has several or any source has keys of its own."""

    def __post_init__(self) -> None:
        if not isinstance(self.images, list | tuple):
            self.images = () if self.images is None else (self.images,)

    @property
    def references(self) -> list[str]:
        """The ground truth as a list of strings: empty where there is none. Of messages, the last one's text."""
        truths = self.ground_truth if isinstance(self.ground_truth, list | tuple) else [self.ground_truth]
        if truths and isinstance(truths[-1], Mapping) and truths[-1].get("role") == "assistant":
            return [content_text(truths[-1].get("content"))]
        return [str(truth) for truth in truths if truth is not None]

    @property
    def prompt_text(self) -> str:
        """The prompt, or the contents of its messages, a line each."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(content_text(message.get("content")) for message in self.prompt)


class RawTurn(NamedTuple):
    """One of the model's turns, as a response parser needs it."""

    before: str
    """The prompt, or else all since the model's last turn, with special tokens."""
    text: str
    end: str
    """The closing EOS, if it wrote one."""
    plain_text: str


class AgentConversation(NamedTuple):
    """Calls of an agent's, each of which went on from the one before."""

    prompt: Sequence[Message]
    """The messages of the first call."""
    turns: Sequence[Message]
    """The model's answer to that call, and all since."""
    tools: Sequence[Mapping[str, Any]]


@dataclass
class Completion:
    """What the model wrote for a sample."""

    sample: Sample
    text: str
    """Without closing EOS, padding or tool output. Other special tokens are kept. A newline stands between turns."""
    _: KW_ONLY
    token_ids: Sequence[int] = ()
    """The sampled ids, each turn's closing EOS included."""
    finished: bool = True
    """False where the length limit cut the text."""
    messages: Sequence[Message] = ()
    """The prompt's messages and all since. Empty for a text prompt, unless there are tools or replies."""
    tool_calls: int = 0
    """How many well-formed calls were answered, if only with an error."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """What the environment recorded in its own `state`."""
    plain_text: str | None = None
    """`text` without any special token. None where no tokenizer was at hand to say."""
    done: bool = True
    """False while the model is still writing, which only `Reward.per_token` sees."""
    episode_ids: Sequence[int] | None = field(default=None, repr=False)
    """All after the prompt, with tools' results and replies. None where that is just `token_ids`."""
    episode_text: str | None = field(default=None, repr=False)
    """All after the prompt, decoded by itself without special tokens. None where that is just `plain_text`."""
    raw_turns: Sequence[RawTurn] = field(default=(), repr=False, compare=False)
    """For TRL's rewards, where TRL would parse the turns: by `response_template`, or else at `<think>` tags."""
    response_template: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    seed: int | None = field(default=None, repr=False, compare=False)
    """In a run, what the random generators are seeded with for the reward's call."""
    reasoning_starts: Sequence[int] | None = field(default=None, repr=False, compare=False)
    """The positions in `text` of the turns whose `<think>` the chat template opened. None where that is unknown."""
    result: Any = None
    """What `env.agent` returned, or printed. None where a limit stopped it."""
    conversations: Sequence[AgentConversation] = field(default=(), repr=False)
    """All that `env.agent` asked and was told. `text` and `messages` are then of its last call."""

    @property
    def _episode_messages(self) -> Sequence[Message]:
        """The messages after the prompt, or of an agent those after each conversation's prompt."""
        if self.conversations:
            return [message for conversation in self.conversations for message in conversation.turns]
        return self.messages[1 if isinstance(self.sample.prompt, str) else len(self.sample.prompt) :]


@dataclass
class Reply:
    """An environment's answer to one of the model's turns."""

    content: str
    """What the model reads next."""
    _: KW_ONLY
    reward: float = 0.0
    """Paid at the turn's last token. The completion's score comes on top."""
    done: bool = False
    """Whether the episode is over."""


@dataclass
class Score:
    """A reward's verdict on a completion."""

    value: float | None
    """None where the reward does not apply, or failed."""
    _: KW_ONLY
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Anything else worth keeping. Numbers are averaged into the metrics."""
    error: str | None = None
    """Why the reward failed. With a `value` beside it, that value is the reward's `on_failure`."""
    weights: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)
    """Of a mixture: each part's weight, by the name under which `extras` has its value."""
