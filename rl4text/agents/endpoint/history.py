"""An episode's calls, as messages and as token ids. A call that goes on from an earlier one is appended to its ids."""

import contextlib
import functools
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rl4text.agents.endpoint.apis.common import CONTEXT_TOO_LONG, ChatAnswer, ChatRequest, Json, Refusal, tool_schema
from rl4text.agents.trace import Call, chains_of, prompt_of
from rl4text.data.chats.calls import Parsed, ToolCall, parse_tags
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.data.chats.reasoning import reasoning_of, split_reasoning
from rl4text.data.chats.template import NEW_TURN
from rl4text.envs.completions import completion_of, trl_parses_thinking, turn_texts
from rl4text.envs.conversation import Conversation
from rl4text.errors import UsageError
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.sampler import Turn
from rl4text.types import AgentConversation, Completion, Message, Sample

_LONGEST_TOKEN = 64
"""In bytes. A prompt with more than this for each token of the limit is refused without being tokenised."""
_REASONING_TAG = re.compile(r"</?think>|\[/?THINK\]")


class Encoders:
    """The run's chat encoder with each request's tools and options. All episodes share the latest few."""

    def __init__(self, chats: ChatEncoder) -> None:
        self._chats, self._by_options = chats, functools.lru_cache(64)(self._make)
        self.with_a_tool = chats.with_options({"tools": [tool_schema(None, {"name": "tool"})]})
        """It knows how the template ends a call, and reads the channels of a model that has them."""

    def of(self, request: ChatRequest, messages: Sequence[Message]) -> ChatEncoder:
        options = request.template_options | _turn_options(request, messages)
        return self._by_options(json.dumps(options | {"tools": request.tools or None}))

    def reader_of(self, request: ChatRequest, messages: Sequence[Message]) -> ChatEncoder:
        """Returns the encoder that parses the request's answer."""
        if request.tools:
            return self.of(request, messages)
        options = _turn_options(request, messages)
        return self.with_a_tool.with_options(options) if options else self.with_a_tool

    def _make(self, options: str) -> ChatEncoder:
        chats = self._chats.with_options(self._chats.template.text.escape_texts(json.loads(options)))
        if chats.template.tools:
            chats.check_turns()
        return chats


class EncodedRequest(NamedTuple):
    """A request, ready to be sampled."""

    request: ChatRequest
    chats: ChatEncoder
    messages: list[Message]
    after: int | None
    """The number of the call that it goes on from."""
    new_ids: Sequence[int]
    ids: Sequence[int]


class _Answered(NamedTuple):
    """A call that has been answered. It shares its messages and tools with the call that it goes on from."""

    messages: list[Message]
    """The prompt's, and then the answer."""
    tools: list[Json]
    has_instructions: bool
    answer: ChatAnswer
    node: "_Node"


@dataclass
class _Node:
    """A sequence of messages, in a tree of all that the episode has had."""

    following: defaultdict[Hashable, "_Node"] = field(default_factory=lambda: defaultdict(_Node))
    calls: list[int] = field(default_factory=list)
    """The numbers of the calls whose prompt and answer are this sequence."""


class CallHistory:
    def __init__(self, encoders: Encoders, vocabulary: Vocabulary, max_prompt_length: int) -> None:
        self._encoders, self._vocabulary, self._max_prompt_length = encoders, vocabulary, max_prompt_length
        self.calls: list[Call] = []
        self._answered: list[_Answered] = []
        self._root, self._extended, self._call_ids = _Node(), set[int | None](), set[str]()
        self._last: tuple[Conversation, Sequence[int]] | None = None
        """The latest call with its turn as it was written, and its prompt's ids."""

    def encode(self, request: ChatRequest) -> EncodedRequest:
        messages = self._whole_chat(request)
        after = self._find(request, messages)
        new = messages[self._n_messages(after) :]
        self.check_length(len(json.dumps([new, request.tools], ensure_ascii=False).encode()) // _LONGEST_TOKEN)
        chats = self._encoders.of(request, messages)
        # A turn that the agent has begun, or two of the model's in a row, can only be rendered from the start.
        if after is not None and not (new and new[0]["role"] == "assistant") and not chats.template.continues(messages):
            with contextlib.suppress(UsageError):
                known = self._answered[after].messages
                ids = array("i", chats.after_turn(known, self.calls[after].turn.tokens, new))
                return EncodedRequest(request, chats, [*known, *new], after, ids, prompt_of(self.calls, after, ids))
        [whole] = chats([messages])
        return EncodedRequest(request, chats, messages, None, array("i", whole), whole)

    def check_length(self, n_tokens: int) -> None:
        """The message has the words by which agents know OpenAI's error, and Anthropic's."""
        if n_tokens > (limit := self._max_prompt_length):
            problem = f"prompt is too long: {n_tokens} tokens > {limit} maximum."
            source = f"This model's maximum context length is {limit} tokens, which env.max_prompt_length sets."
            raise Refusal(f"{problem} {source}", CONTEXT_TOO_LONG)

    def add(self, encoded: EncodedRequest, turn: Turn) -> ChatAnswer:
        """Records a turn that the agent is about to get, and returns it as the agent is to see it."""
        request, after = encoded.request, encoded.after
        answer = self._read(encoded, list(turn.tokens))
        said = Parsed(answer.content, [*answer.calls], answer.reasoning).message()
        messages = encoded.chats.turns.joined(encoded.messages, said)
        node = self._root.following[_setting(request)] if after is None else self._answered[after].node
        for message in messages[self._n_messages(after) :]:
            node = node.following[_meaning(message)]
        node.calls.append(len(self.calls))
        self.calls.append(Call(after, encoded.new_ids, turn))
        tools = request.tools if after is None else self._answered[after].tools
        self._answered.append(_Answered(messages, tools, bool(request.instructions), answer, node))
        self._extended.add(after)
        return answer

    def completion(self, sample: Sample, result: Any, *, is_cut: bool) -> Completion:
        """Its text and messages are the last call's. Its counts are the whole episode's."""
        if self._last is None:
            return Completion(sample, "", finished=False)
        (conversation, prompt), last = self._last, self._answered[-1]
        ids, has_tools = [*prompt, *self.calls[-1].turn.tokens], bool(last.tools)
        conversations = tuple(map(self._conversation, chains_of(self.calls)))
        trl_parses = has_tools and trl_parses_thinking(self._encoders.with_a_tool.tokenizer)
        return replace(
            completion_of(sample, conversation, ids, [len(prompt)], self._vocabulary, trl_parses=trl_parses),
            token_ids=[token for call in self.calls for token in call.turn.tokens],
            finished=not (is_cut or last.answer.is_cut),
            tool_calls=sum(len(answered.answer.calls) for answered in self._answered),
            result=result,
            conversations=conversations,
        )

    def _conversation(self, chain: Sequence[int]) -> AgentConversation:
        last, n_given = self._answered[chain[-1]], self._n_messages(chain[0]) - 1
        return AgentConversation(last.messages[:n_given], last.messages[n_given:], last.tools)

    def _n_messages(self, call: int | None) -> int:
        return 0 if call is None else len(self._answered[call].messages)

    def _whole_chat(self, request: ChatRequest) -> list[Message]:
        """Returns all that the request stands for. Each tool's result gets the tool's name, which templates need."""
        messages: list[Message] = [{"role": "system", "content": request.instructions}] if request.instructions else []
        if request.previous_id is not None:
            earlier = next((one for one in reversed(self._answered) if one.answer.id == request.previous_id), None)
            if earlier is None:
                raise Refusal("This episode has no response with that id.", "previous_response_not_found")
            messages += earlier.messages[earlier.has_instructions :]
        if not (messages := messages + request.messages):
            raise Refusal("A request needs at least one message.")
        names = {}
        for index, message in enumerate(messages):
            for call in message.get("tool_calls", ()):
                names[call.get("id")] = call["function"]["name"]
            if message["role"] == "tool":
                messages[index] = {**message, "name": names.get(message["tool_call_id"], "")}
        return messages

    def _find(self, request: ChatRequest, messages: Sequence[Message]) -> int | None:
        """Returns the call with the longest conversation that these messages begin with."""
        node, calls = self._root.following.get(_setting(request)), list[int]()
        for message in messages:
            if node is None or (node := node.following.get(_meaning(message))) is None:
                break
            calls = node.calls or calls

        def likelihood(call: int) -> tuple[bool, ...]:
            """Several calls may have had answers that mean the same, and other tokens."""
            own = self._answered[call].messages[-1]
            given = messages[self._n_messages(call) - 1]
            same_calls = given.get("tool_calls") == own.get("tool_calls")
            return same_calls, reasoning_of(given) == reasoning_of(own), call not in self._extended

        return max(reversed(calls), key=likelihood, default=None)

    def _read(self, encoded: EncodedRequest, tokens: list[int]) -> ChatAnswer:
        request, vocabulary, conversation = encoded.request, self._vocabulary, Conversation(encoded.messages)
        is_closed = tokens[-1] in vocabulary.eos_ids
        written = tokens[:-1] if is_closed else tokens
        whole_text, plain_text = turn_texts((), written, vocabulary)
        stop = min((text for text in request.stop if text in whole_text), key=whole_text.index, default=None)
        text = whole_text.partition(stop)[0] if stop else whole_text
        is_cut = not (is_closed or stop or vocabulary.stops(tokens))

        reader = self._encoders.reader_of(request, encoded.messages)
        ids = reader.template.text.following(text) if stop else written
        parsed = conversation.parse(text, ids, encoded.ids, reader, is_cut=is_cut)
        if parsed.calls and (not request.tools or request.max_calls == 0):
            parsed = Parsed(text, [])
        calls = [self._with_new_id(call) for call in parsed.calls if call][: request.max_calls]
        conversation.add_turn(tokens, whole_text, plain_text, parsed._replace(calls=[*calls]).message())
        self._last = conversation, encoded.ids

        # Where the template has no form for calls, they are still in the content.
        content = parse_tags(parsed.content).content.strip() if calls else parsed.content
        reasoning = parsed.reasoning
        if not reasoning:
            prompt_end = vocabulary.decode(list(encoded.ids[-16:]))
            reasoning, content = _split_reasoning(content, prompt_end, reader.template.reasoning_tags)
        for id in vocabulary.special_ids.intersection(written):  # As any server leaves them out.
            content = content.replace(vocabulary.token(id), "")
        sizes = len(encoded.ids), len(encoded.ids) - len(encoded.new_ids), len(tokens)
        return ChatAnswer(content, calls, reasoning, is_cut, stop, *sizes)

    def _with_new_id(self, call: ToolCall) -> ToolCall:
        """The model's own id stays unless it is taken. Ours have nine characters, as Mistral's templates demand."""
        id = call.id if call.id and call.id not in self._call_ids else f"call{len(self._call_ids):05d}"
        self._call_ids.add(id)
        return call._replace(id=id)


def _turn_options(request: ChatRequest, messages: Sequence[Message]) -> Json:
    """Without these options, an encoder continues a last message of the assistant's."""
    return NEW_TURN if messages[-1]["role"] == "assistant" and not request.continues else {}


def _split_reasoning(text: str, prompt_end: str, tags: tuple[str, str]) -> tuple[str, str]:
    """Returns a turn's reasoning, which its prompt may have opened, and the rest. A turn may end inside the former."""
    opening, closing = (tag.strip() for tag in tags)
    thought, rest = split_reasoning(text)
    if not thought and (closing in text or prompt_end.rstrip().endswith(opening) or text.startswith(opening)):
        thought, _, rest = text.removeprefix(opening).partition(closing)
    return _REASONING_TAG.sub("", thought).strip(), rest.lstrip() if thought else rest


def _setting(request: ChatRequest) -> str:
    """Returns all that shapes a prompt beside its messages."""
    return json.dumps([request.tools, request.template_options], sort_keys=True)


def _meaning(message: Message) -> Hashable:
    """Returns what is left of a message whichever client has passed it on: no reasoning, ids or order of keys."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return "assistant", split_reasoning(message["content"])[1].strip(), _frozen(calls)


def _frozen(value: Any) -> Hashable:
    """Unlike its JSON, the result is the same for 1.0 and 1, between which JavaScript makes no difference."""
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
