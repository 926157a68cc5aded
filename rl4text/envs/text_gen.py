"""`TextGenEnv`, the Gymnasium environment in which a model writes an episode."""

import contextlib
import copy
import functools
import math
import numbers
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np

from rl4text.data.chats.by_default import ShownAsChat, as_chat, as_text
from rl4text.data.encoding.completeness import check_messages
from rl4text.data.encoding.images import Pictured
from rl4text.data.encoding.overlong import fit
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.data.samples.template_columns import tool_names
from rl4text.envs.completions import completion_of, trl_parses_thinking, turn_texts
from rl4text.envs.conversation import Conversation, shortened
from rl4text.envs.isolation import deep_copy, sample_copy
from rl4text.envs.spaces import spaces_for
from rl4text.envs.tokenizer import is_for_encoder_decoder, open_tokenizer
from rl4text.envs.tool_results import images_in, without_pixels
from rl4text.envs.tools import Toolbox, with_methods_of
from rl4text.envs.turns import ONE_TURN_ONLY, PIXELS, Rules
from rl4text.errors import UsageError
from rl4text.models.tokenizer import Vocabulary, processor_from
from rl4text.rewards.base import Reward
from rl4text.rewards.load import load_reward
from rl4text.rewards.scoring import Scorer, number
from rl4text.support import event_loop
from rl4text.support.seeds import seeded
from rl4text.support.settings import Count, Positive, Section, listed
from rl4text.support.surroundings import Surroundings
from rl4text.types import Completion, Message, Prompt, Reply, Sample, Score
from rl4text.workers.pool import Pool

T = TypeVar("T")
Observation = dict[str, np.ndarray]
Step = tuple[Observation, float, bool, bool, dict[str, Any]]


class _Limits(Section):
    max_prompt_length: Count
    max_episode_length: Count
    max_turns: Count | None
    max_turn_length: Count | None
    max_tool_output: Count
    tool_timeout: Positive
    tool_concurrency: Count | None


class Presets(NamedTuple):
    """What a run decides for its environments, and cannot pass as arguments, since a subclass may take no others."""

    stop_at_turn_end: bool = True
    texts_are_chats: bool = False
    """Whether a text prompt that the environment makes is shown as a user's message."""
    uncut_limit: int | None = None
    """The `max_prompt_length` that was worked out, and that the user did not set. A longer prompt is refused."""
    row_columns: Sequence[str] = ("tools",)
    """The columns of a row that go to the chat template."""

    def make(self, env_class: type["TextGenEnv"], /, **kwargs: Any) -> "TextGenEnv":
        env = env_class.__new__(env_class)
        env._presets = self
        env_class.__init__(env, **kwargs)
        return env


class TextGenEnv(gymnasium.Env[Observation, int]):
    """An episode writes one completion. An action is a token id, and the last one earns the completion's score.

    An observation's `input_ids` are the prompt, then the tokens so far, then padding, which `attention_mask` marks.
    `prompt_length` says where the prompt ends. The last `info` has `prompt`, `output`, `completion` and `score`.

    `tokenizer` is a name, a folder, or a Hugging Face tokenizer or processor. Without the last, images go through the
    processor of that name, loaded with `processor_args`. `reward_function` is anything that `load_reward` takes.

    A turn ends on the tokenizer's or its model's EOS ids, on `eos_token_ids`, on a `stop` text, and with
    `stop_at_turn_end` on the token with which the chat template ends a turn. If it calls `tools`, it gets their
    results, each within `tool_timeout` seconds and cut to `max_tool_output` tokens. Any other turn goes to `reply`,
    which by default ends the episode. So do `max_turns` turns, and `max_episode_length` tokens after the prompt,
    whoever wrote them. A turn is cut at `max_turn_length` tokens, and answered like any other. In a worker, `async def`
    tools and replies overlap. So do `def` tools, on threads, if `tool_concurrency` is above 1.

    A subclass may override `make_sample`, `begin_episode`, `reply` and `end_episode`, keep an episode's notes in
    `state`, and have its methods named among the `tools`.
    """

    _presets = Presets()
    _waits_to_start = _prompts_may_differ = False
    """`Rules` explains these."""
    _runs_last_calls = False
    """Whether the calls of an episode's last turn are run, though the model cannot read their results."""

    def __init__(
        self,
        *,
        tokenizer: Any,
        reward_function: Any,
        samples: Iterable[Sample | Prompt] = (),
        max_episode_length: int,
        max_prompt_length: int,
        terminate_on_eos: bool = True,
        prompt_truncation_side: str = "left",
        eos_token_ids: Iterable[int] = (),
        stop: str | Sequence[str] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        processor_args: Mapping[str, Any] | None = None,
        tools: Sequence[Any] = (),
        max_turns: int | None = None,
        max_tool_output: int = 256,
        tool_timeout: float = 10,
        tool_concurrency: int | None = None,
        max_turn_length: int | None = None,
        stop_at_turn_end: bool = True,
    ) -> None:
        limits = _Limits.parse(
            {
                "max_prompt_length": max_prompt_length,
                "max_episode_length": max_episode_length,
                "max_turns": max_turns,
                "max_turn_length": max_turn_length,
                "max_tool_output": max_tool_output,
                "tool_timeout": tool_timeout,
                "tool_concurrency": tool_concurrency,
            }
        )
        self.max_prompt_length, self.max_episode_length = limits.max_prompt_length, limits.max_episode_length
        self.max_turns, self.max_tool_output = limits.max_turns, limits.max_tool_output
        self.max_turn_length, self.terminate_on_eos = limits.max_turn_length, terminate_on_eos
        # The runner gives a bare vocabulary, and each prompt's ids at `reset`, so that its workers need no torch.
        self.tokenizer: Any
        self.tokenizer, vocabulary = (
            (None, tokenizer) if isinstance(tokenizer, Vocabulary) else open_tokenizer(tokenizer)
        )
        self.vocabulary = vocabulary.ending_on(eos_token_ids, listed(stop))
        self._toolbox = Toolbox(with_methods_of(self, listed(tools)), limits.tool_timeout, limits.tool_concurrency)
        self._converses = bool(self._toolbox.tools) or has_replies(type(self))
        if self._converses and is_for_encoder_decoder(self.tokenizer.name_or_path):
            raise UsageError(ONE_TURN_ONLY.format(name=self.tokenizer.name_or_path))
        self.chat_template_kwargs = kwargs = self._toolbox.described_in(chat_template_kwargs)
        self._encoder = PromptEncoder(
            self.tokenizer,
            max_prompt_length,
            side=None if max_prompt_length == self._presets.uncut_limit else prompt_truncation_side,
            chat_template_kwargs=kwargs,
            load_processor=functools.partial(processor_from, tokenizer, **processor_args or {}),
            row_columns=[column for column in self._presets.row_columns if column != "tools" or self._toolbox.tools],
        )
        self.samples = [sample if isinstance(sample, Sample) else Sample(sample) for sample in samples]
        self._turns_checked = False
        if self.tokenizer is not None:
            self._adopt_template(stop_at_turn_end and self._presets.stop_at_turn_end)
        self._encoded: dict[str, list[int]] = {}
        self.reward_function = load_reward(reward_function)
        self.reward_function._bind(self.vocabulary)
        if self.samples:
            check_messages(self.samples, self._encoder)
            self.reward_function.prepare(self.samples)
            self._warn_of_cuts()

        self.observation_space, self.action_space = spaces_for(vocabulary.size, max_prompt_length, max_episode_length)
        self.state: dict[str, Any] = {}
        self._scores_itself = self._copies_observations = True
        self._raises_failures = True  # Our trainers leave a failed completion out instead.
        self._stalled_seconds: float | None = None
        """How long no episode has been under way. If a trainer sets it, `reset` raises `NotReady` and never blocks."""
        self._over, self._is_begun = True, False
        self._scorer: tuple[Reward, Scorer] | None = None
        self._surroundings = Surroundings()
        self._paid_ahead: float | None = None
        """The reward of a turn that was answered before its last `step`."""

    @property
    def _has_users_code(self) -> bool:
        return type(self) is not TextGenEnv or bool(self._toolbox.tools)

    @property
    def _tool_schemas(self) -> list[dict[str, Any]]:
        """The schemas of the tools that the episode's row has chosen."""
        return self._chats.template.schemas if self._toolbox.tools else []

    def make_sample(self, rng: np.random.Generator) -> Sample:
        """The next episode's sample. It must draw only from `rng`, so that one seed gives one sample."""
        if not self.samples:
            raise UsageError("The environment has no samples. Give it some, or override make_sample in a subclass.")
        return self.samples[rng.integers(len(self.samples))]

    def begin_episode(self) -> None:
        """Sets up what the episode needs. `sample` is known, and may be replaced by one with another prompt."""

    def end_episode(self) -> None:
        """Runs once for each `begin_episode`, also after an error. The reward sees what it leaves in `state`."""

    def reply(self, messages: Sequence[Message]) -> Reply | Awaitable[Reply]:
        """Answers a turn that calls no tool. `messages` is the chat so far, with that turn. It may be `async`."""
        return Reply("", done=True)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Starts an episode, on `options["sample"]` if there is one."""
        super().reset(seed=seed)
        self._end_once()
        with seeded(seed if self._has_users_code else None):  # A group shares the seed, and so gets one prompt.
            self._apart(functools.partial(self._reset, options or {}))
        return self._observe(), {PIXELS: self._prompt.arrays} if isinstance(self._prompt, Pictured) else {}

    def _reset(self, options: Mapping[str, Any]) -> None:
        self.state, self._paid_ahead = {}, None
        given = as_text(options.get("sample") or self.make_sample(self.np_random))
        self.sample: Sample = given if type(self) is TextGenEnv else sample_copy(given)
        with self._ending_on_error():
            self._is_begun = True
            _call_user(self.begin_episode)
            if isinstance(text := self.sample.prompt, str) and self._is_for_template(text, given, options):
                self.sample = replace(self.sample, prompt=ShownAsChat(text))
            self._begin(options.get("prompt_ids") if self.sample.prompt == given.prompt else None)

    def _is_for_template(self, text: str, given: Sample, options: Mapping[str, Any]) -> bool:
        """Whether a text prompt is shown as a chat: like the sample that the run dealt, or else by `data.chat`."""
        if options.get("sample"):
            return isinstance(given.prompt, ShownAsChat)
        return self._presets.texts_are_chats and self._encoder.chats.template.suits(text)

    def _begin(self, prompt_ids: Sequence[int] | None) -> None:
        # Whoever encoded the prompt may not know a subclass's tools. But only they can encode images.
        given = None if self._toolbox.tools and not self.sample.images else prompt_ids
        self._prompt: Sequence[int] = given or self._encode(as_chat(self.sample))
        self._transcript = self._new_transcript()
        self._chats = (self._encoder.for_row(as_chat(self.sample)) if self._converses else self._encoder).chats
        self._new_images: dict[str, Any] = {}  # For the `info` of the step that ends the turn.
        self._tokens: list[int] = []  # Of the turn under way.
        self._end = len(self._prompt)
        self._edges = [self._end]  # Where each turn so far starts and ends.
        self._limit = self._end + self.max_episode_length
        self._ids = np.full(self.max_prompt_length + self.max_episode_length, self.vocabulary.pad_id, np.int64)
        self._ids[: self._end] = self._prompt
        self._mask = np.zeros(len(self._ids), np.int64)
        self._mask[: self._end] = 1
        self._prompt_length = np.array([self._end], np.int64)
        self._shaped = self.reward_function._has_per_token()
        self._over = self._ended = self._is_cut = False
        self._failure: Score | None = None

    def step(self, action: int) -> Step:
        reward, self._paid_ahead = self._paid_ahead, None
        if reward is None:
            self._take(action)
        if not (self._over or self._shaped):
            return self._going_on(reward or 0.0)
        with self._ending_on_error():
            return self._apart(functools.partial(self._settle, reward))

    def close(self) -> None:
        self._toolbox.end_sessions(wait=1)
        self._end_once()

    def _apart(self, function: Callable[[], T]) -> T:
        """Calls `function` in the episode's own working directory."""
        return self._surroundings.run(function) if self._has_users_code else function()

    def _take(self, action: int) -> None:
        """Appends a token, and notes whether it ends the turn."""
        if self._over:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset first.")
        token, vocabulary, tokens = int(action), self.vocabulary, self._tokens
        if not 0 <= token < vocabulary.size:
            raise UsageError(f"The action {token} is not a token id: the tokenizer has {vocabulary.size} tokens.")
        tokens.append(token)
        self._ids[self._end] = token
        self._mask[self._end] = 1
        self._end += 1
        self._ended = (self.terminate_on_eos and token in vocabulary.eos_ids) or vocabulary.stops(tokens)
        self._is_cut = not self._ended and len(tokens) == self.max_turn_length
        # SB3 adds a value estimate to truncated episodes, and one at the limit already has its final score.
        self._over = self._ended or self._is_cut or self._end == self._limit

    async def _answer_ahead(self) -> None:
        """Answers the turn that `_take` has ended, on a worker's event loop. The `step` for that token must follow."""
        try:
            self._paid_ahead = await self._answer_turn(threads=self._surroundings.folder is None)
        except BaseException:
            with contextlib.suppress(Exception):
                await event_loop.call_user(self._end_once)
            raise

    def _settle(self, reward: float | None) -> Step:
        """Does the rest of a step that ends a turn, or whose token is paid for. `reward` is from `_answer_ahead`."""
        if reward is None:
            reward = event_loop.run_inline(self._answer_turn(threads=False))
        if not (self._over or self._shaped):
            return self._going_on(reward)
        if self._over:
            self._end_once()
        completion = self._completion()
        reward += self._per_token(completion) if self._shaped else 0.0
        if not self._over:
            return self._going_on(reward)
        info = {"prompt": self.sample.prompt_text, "output": completion.text, "completion": completion}
        if self._failure is not None or self._scores_itself:
            score = info["score"] = self._failure or self._score(completion)
            reward += number(completion, score) if self._raises_failures else score.value or 0.0
        return self._observe(), reward, True, False, info

    def _going_on(self, reward: float) -> Step:
        info, self._new_images = self._new_images, {}
        return self._observe(), reward, False, False, info

    def _end_once(self) -> None:
        def end() -> None:
            try:
                self._toolbox.end_sessions()
                _call_user(self.end_episode)
            finally:
                self._surroundings.go_home()

        if self._is_begun:
            self._is_begun, self._over = False, True
            self._apart(end)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # It would hide the first error, of which it may well be a result.
                self._end_once()
            raise

    def _ended_early(self) -> Completion:
        """Ends the episode for a wrapper that has cut it short, and returns its completion."""
        completion = self._completion()
        self._end_once()
        return replace(completion, state=deep_copy(self.state))

    def _write(self, tokens: Sequence[int]) -> bool:
        """Does what a `step` for each would, if none would pay, end the turn or raise. Returns whether it did."""
        vocabulary, end = self.vocabulary, self._end + len(tokens)
        if self._over or self._shaped or end >= self._limit or not tokens:
            return False
        if len(self._tokens) + len(tokens) >= (self.max_turn_length or math.inf):
            return False
        if (self.terminate_on_eos and not vocabulary.eos_ids.isdisjoint(tokens)) or max(tokens) >= vocabulary.size:
            return False
        text = vocabulary.decode([*self._tokens, *tokens]) if vocabulary.stop else ""
        if any(stop in text for stop in vocabulary.stop):
            return False
        self._tokens += tokens
        self._ids[self._end : end], self._mask[self._end : end] = tokens, 1
        self._end = end
        return True

    def _drop_tokens(self) -> None:
        """Frees the tokens of an episode that is over, as a worker may hold thousands of environments."""
        self._ids = self._mask = np.zeros(0, np.int64)
        self._tokens, self._transcript = [], Conversation("")

    def _observe(self) -> Observation:
        ids, mask, prompt_length = self._ids, self._mask, self._prompt_length
        if self._copies_observations:
            ids, mask, prompt_length = ids.copy(), mask.copy(), prompt_length.copy()
        return {"input_ids": ids, "attention_mask": mask, "prompt_length": prompt_length}

    async def _answer_turn(self, *, threads: bool) -> float:
        """If a turn has ended, records it, appends the answer if the episode goes on, and returns the turn's reward."""
        if not (self._converses and (self._ended or self._is_cut)):
            return 0.0
        transcript, chats, turn = self._transcript, self._chats, self._tokens
        text, plain = self._turn_text()
        before, written = self._ids[: self._end - len(turn)].tolist(), turn[:-1] if self._closed() else turn
        parsed = transcript.parse(text, written, before, chats, is_cut=self._is_cut)
        offered = tool_names(self._tool_schemas)
        calls = parsed.calls if offered else []
        transcript.add_turn(turn, text, plain, parsed.message())
        self._tokens = []
        last, reward, answers = len(transcript.texts) == self.max_turns, 0.0, list[Message]()

        if not calls:
            reply = _checked(await event_loop.call_user(self.reply, list(transcript.messages)))
            last, reward = last or reply.done, float(reply.reward)
            answers = [{"role": "user", "content": reply.content}] if reply.content or not last else []
        elif self._runs_last_calls or (not last and self._end < self._limit):
            transcript.tool_calls += sum(call is not None for call in calls)
            advice = chats.parser.advice(in_chat=transcript.is_chat)
            for answer in await self._toolbox.answer(calls, offered, advice, threads=threads):
                content = shortened(answer["content"], self.max_tool_output, chats, self.vocabulary)
                answers.append({**answer, "content": content})
            last = last or self._tools_have_ended_it()
        if images := images_in(answers):  # The processor may take seconds to load, so it runs as a call of its own.
            answers, bridge = await event_loop.call_user(self._with_images, turn, answers, images)
        else:
            bridge = transcript.bridge(turn, answers, chats) if answers and not last else []
        if not last:
            self._open_turn(bridge)
        transcript.messages += answers
        return reward

    def _tools_have_ended_it(self) -> bool:
        """Returns whether the episode is over after the calls that were just run."""
        return False

    def _with_images(
        self, turn: Sequence[int], results: Sequence[Message], images: Sequence[Any]
    ) -> tuple[list[Message], list[int]]:
        """Returns the results as the conversation keeps them, and the ids that lead to the next turn."""
        try:
            if not self._transcript.is_chat:
                raise UsageError("The prompt is plain text, and only a chat can hold images.")
            prepared, image_text = self._encoder.prepare_images(images)
        except UsageError as error:  # The model may have asked for an image that is too small, so the run goes on.
            warnings.warn(f"A tool answered with an image, and the model gets a note instead. {error}", stacklevel=1)
            kept = [without_pixels(result, is_seen=False) for result in results]
            return kept, self._transcript.bridge(turn, kept, self._chats)
        kept = [without_pixels(result, is_seen=True) for result in results]
        return kept, prepared.into(self._chats.after_turn(self._transcript.messages, turn, kept, image_text))

    def _open_turn(self, bridge: Sequence[int]) -> None:
        """Appends the ids that lead to the next turn. If they leave no room for a token, the episode is cut off."""
        end = self._end + len(bridge)
        self._ended, self._over = False, end >= self._limit
        if not self._over:
            self._ids[self._end : end] = bridge
            self._mask[self._end : end] = 1
            self._edges += [self._end, end]
            self._end = end
            self._new_images = {PIXELS: bridge.arrays} if isinstance(bridge, Pictured) else {}

    def _turn_text(self) -> tuple[str, str]:
        """Returns the text of the turn under way, with special tokens and without."""
        start, written = self._end - len(self._tokens), self._tokens[:-1] if self._closed() else self._tokens
        before = () if self._transcript.is_chat else self._ids[start - 1 : start].tolist()
        return turn_texts(before, written, self.vocabulary)

    def _closed(self) -> bool:
        return self._over and bool(self._tokens) and self._tokens[-1] in self.vocabulary.eos_ids

    def _completion(self) -> Completion:
        """Returns the episode so far."""
        return completion_of(
            self.sample,
            self._transcript.with_turn(self._tokens, *self._turn_text()) if self._tokens else self._transcript,
            self._ids[: self._end],
            self._edges,
            self.vocabulary,
            converses=self._converses,
            trl_parses=bool(self._toolbox.tools) and trl_parses_thinking(self.tokenizer),
            finished=self._ended or self._closed(),
            state=deep_copy(self.state) if self._over else dict(self.state),
            done=self._over,
        )

    def _per_token(self, completion: Completion) -> float:
        """Returns the newest token's reward. A failure becomes the completion's score, and ends the payments."""
        if self._failure is not None:
            return 0.0
        score = self.reward_function._per_token(completion)
        if score.error is None:
            return number(completion, score)
        self._failure = Score(score.value, error=score.error)
        if self._raises_failures:
            number(completion, score)
        return 0.0

    def _score(self, completion: Completion) -> Score:
        if self._scorer is None or self._scorer[0] is not self.reward_function:
            self._scorer = self.reward_function, Scorer.of(Pool(0), self.reward_function, None)
        return self._scorer[1].score([completion])[0]

    def _encode(self, sample: Sample) -> list[int]:
        """Prompts are encoded once, up to as many as the environment has samples of its own."""
        if sample.images:  # Their pixels would fill the memory.
            return self._encoder(sample).ids
        key = repr((sample.prompt, self._encoder.row_options(sample)))
        ids = self._encoded.get(key) or self._encoder(sample).ids
        if len(self._encoded) < len(self.samples):
            self._encoded[key] = ids
        return ids

    def _adopt_template(self, stop_at_turn_end: bool) -> None:
        """Ends a turn where the chat template does, unless the prompts are known to be texts."""
        chats = self._encoder.chats
        only_texts = self.samples and all(isinstance(s.prompt, str) and not s.images for s in self.samples)
        if not chats.template.source or (only_texts and not self._presets.texts_are_chats):
            return
        if self.samples and self._converses:
            self._check_turns()
        # With neither samples nor make_sample, the runner deals the prompts out, and sets the policy's EOS for chats.
        has_own_prompts = self.samples or type(self).make_sample is not TextGenEnv.make_sample
        ends_on_calls = self._converses and chats.template.tools and chats.template.writes_calls
        if (stop_at_turn_end and has_own_prompts) or ends_on_calls:
            self.vocabulary = self.vocabulary.ending_on(chats.end_ids())

    def _new_transcript(self) -> Conversation:
        prompt = as_chat(self.sample).prompt
        if self._converses and self.sample.images:  # Then even a text is shown as a chat, and so must go on as one.
            prompt = Conversation(prompt).messages
            self._encoder.find_template(self.sample)
        if self._converses and not isinstance(prompt, str):
            self._check_turns()
        return Conversation(prompt)

    def _check_turns(self) -> None:
        """Refuses a chat template that cannot work. It waits for a chat, as text prompts never use the template."""
        if not self._turns_checked:
            self._encoder.chats.check_turns()
            self._turns_checked = True

    def _warn_of_cuts(self) -> None:
        _, n_cut, n_checked = fit(self.samples, self._encoder, "truncate")
        if n_cut:
            limit, side = self.max_prompt_length, self._encoder.side
            warnings.warn(
                f"{n_cut} of {n_checked} prompts are over {limit} tokens, and are cut on the {side}.", stacklevel=3
            )

    def _rules(self, eos_ids: Iterable[int], stop: Iterable[str]) -> Rules:
        """Ends turns on these too, as a trainer's model and sampling ask, and says what the trainer must know."""
        self.vocabulary = self.vocabulary.ending_on(eos_ids, stop)
        ends = self.vocabulary.eos_ids if self.terminate_on_eos else frozenset()
        limits = self.max_episode_length, self.max_turn_length or self.max_episode_length
        rules = Rules(*limits, ends, self.vocabulary.stop, self._converses, can_be_copied=False)
        return replace(rules, waits_to_start=self._waits_to_start, prompts_may_differ=self._prompts_may_differ)

    def _skip_tools(self) -> None:
        """Has later calls checked and not run, as a dry run makes up their arguments."""
        self._toolbox.is_dry = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scorer": None, "_surroundings": copy.copy(self._surroundings)}


def has_replies(env_class: type[TextGenEnv]) -> bool:
    return env_class.reply is not TextGenEnv.reply


def _call_user(function: Callable[[], Any]) -> None:
    event_loop.run_inline(event_loop.call_user(function))


def _checked(reply: Any) -> Reply:
    if not (isinstance(reply, Reply) and isinstance(reply.content, str)):
        raise UsageError(f"reply should return an rl4text.Reply whose content is a string, not {reply!r}.")
    if not (isinstance(reply.reward, numbers.Real | np.bool_) and math.isfinite(reply.reward)):
        raise UsageError(f"A Reply's reward should be a finite number, not {reply.reward!r}.")
    return reply
