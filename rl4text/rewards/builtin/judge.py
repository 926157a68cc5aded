"""A language model grades the completion, through any OpenAI-compatible endpoint."""

import asyncio
import functools
import itertools
import json
import logging
import os
import reprlib
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rl4text.errors import UsageError
from rl4text.rewards.asynchronous import AsyncReward
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin._backoff import Backoff, Outage, is_out_of_quota
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._grades import read_grade, read_grade_of
from rl4text.rewards.builtin._judge_prompts import FOR_GROUP, FOR_ONE, Rubric, quoted, side_by_side, work_of
from rl4text.rewards.builtin._thinking import is_cut_in_reasoning
from rl4text.support.environ import expand
from rl4text.support.imports import require
from rl4text.support.settings import NonNegative, Number, Whole
from rl4text.types import Completion, Sample, Score, content_text
from rl4text.workers.deadlines import pause

if TYPE_CHECKING:
    from openai import APIError
    from openai.resources.chat import AsyncCompletions

logger = logging.getLogger(__name__)

RUBRIC = "It should answer the prompt correctly, helpfully and clearly."
_NO_KEY = "no-key"
"""The client insists on a key, though local servers seldom do."""


class Judge(AsyncReward):
    """Pays the grade that `model` gives by `rubric`, mapped from `scale` onto 0 to 1. A reply with no grade fails.

    `{column}` in the rubric is filled from the row. With the scope `group`, one request compares a group's episodes.
    Give `api_key` as `${env:NAME}`: it is read where it is used. `request` adds to each request's body. A busy
    server is waited for, up to `max_wait` seconds and, if that is set, `max_retries` retries.
    """

    @checked
    def __init__(
        self,
        model: str,
        *,
        rubric: str = RUBRIC,
        scale: tuple[Number, Number] = (0, 10),
        base_url: str | None = None,
        api_key: str | None = None,
        max_retries: Whole | None = None,
        request: dict[str, Any] | None = None,
        max_wait: NonNegative = 300.0,
    ) -> None:
        require("openai", "judge")
        if scale[0] >= scale[1]:
            raise UsageError(f"scale should be the lowest grade and then the highest, not {list(scale)}.")
        self._model, self._scale, self._request = model, scale, request or {}
        self._base_url, self._api_key, self._rubric = base_url, api_key, Rubric(rubric)
        self._max_retries, self._max_wait = max_retries, max_wait

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        self._endpoint()
        self._rubric.check(samples)
        if any(sample.images and sample.ground_truth is None for sample in samples):
            if self._rubric.text == RUBRIC:
                raise UsageError(
                    f"The reward {self.name} cannot see images, so it cannot tell whether an answer about one is "
                    "right. Give every sample a ground truth, or set a rubric that needs no image."
                )
            logger.warning("The reward %s cannot see images, so give it a ground truth to grade by.", self.name)

    async def call(self, completions: Sequence[Completion]) -> list[Score]:
        """Grades a group in one request. Episodes that are the same are shown once, and so get the same grade."""
        if len(completions) > 1 and self.scope in ("completion", "iteration"):
            return [score for [score] in await asyncio.gather(*(self.call([one]) for one in completions))]
        rubrics = [self._rubric.filled(one.sample) for one in completions]
        if len(set(rubrics)) > 1:  # Without groups, as in PPO, rows with one prompt come together.
            runs = itertools.groupby(zip(rubrics, completions, strict=True), key=itemgetter(0))
            by_rubric = await asyncio.gather(*(self.call([one for _, one in run]) for _, run in runs))
            return [score for own in by_rubric for score in own]
        keys = [None if is_cut_in_reasoning(one) else quoted(work_of(one)) for one in completions]
        works = {key: json.loads(key) for key in keys if key is not None}
        scores: dict[str | None, Score] = {None: Score(0.0, extras={"grade": self._scale[0]})}
        if works:
            scores.update(zip(works, await self._grade(list(works.values()), completions[0]), strict=True))
        return [scores[key] for key in keys]

    async def _grade(self, works: Sequence[dict[str, Any]], first: Completion) -> list[Score]:
        (low, high), rubric = self._scale, self._rubric.filled(first.sample)
        shown, ids = side_by_side(works, first.seed) if len(works) > 1 else (works[0], [""])
        lines = "\n".join(f"Grade {attempt['id']}: N" for attempt in shown.get("attempts", ()))
        instructions = (FOR_GROUP if lines else FOR_ONE).format(rubric=rubric, low=low, high=high, lines=lines)
        reply = await self._ask(
            [{"role": "system", "content": instructions}, {"role": "user", "content": quoted(shown)}]
        )
        if isinstance(reply, Score):
            return [reply] * len(works)
        scores = []
        for id in ids:
            grade, out_of = (read_grade_of(id, reply) if id else read_grade(reply)) or (None, None)
            if grade is None or not low <= grade <= high or out_of not in (None, high):
                missing = f"no grade from {low:g} to {high:g}" + (f" for the attempt {id}" if id else "")
                return [Score(None, error=f"The judge's reply has {missing}: {reply[-200:]!r}")] * len(works)
            extras = {"grade": grade, "reply": reply} | ({"id": id} if id else {})
            scores.append(Score((grade - low) / (high - low), extras=extras))
        return scores

    async def _ask(self, messages: Any) -> str | Score:
        """Returns the judge's reply, or the score of a failure."""
        from openai import APIError

        base_url, api_key = self._endpoint()
        client, outage = _connection(base_url, api_key, asyncio.get_running_loop())
        backoff = Backoff(outage, self._max_wait, self._max_retries)
        while True:
            try:
                response = await client.create(
                    model=expand(self._model), messages=messages, extra_body=expand(self._request)
                )
            except APIError as error:
                seconds = backoff.pause_after(error)
                if seconds is None:
                    # Errors go into the run's files, and some servers repeat the key that they refuse.
                    cause = f"{type(error).__name__}: {error}".replace(api_key, "***")
                    return Score(None, error=f"{self._explain(error, backoff, api_key)} {cause}")
                await pause(seconds)
            else:
                outage.end()
                return self._read(response)

    def _explain(self, error: "APIError", backoff: Backoff, api_key: str) -> str:
        if is_out_of_quota(error):
            return "The judge's account has used up its quota. Add credit, or raise its spending limit."
        if api_key == _NO_KEY and getattr(error, "status_code", None) in (401, 403):
            return "The judge's server needs a key. Set api_key to ${env:NAME}: OPENAI_API_KEY is only sent to OpenAI."
        waited = f" for {self._max_wait:g} s, its max_wait" if backoff.out_of_time else ""
        return f"The judge's request failed{waited}."

    def _read(self, response: Any) -> str | Score:
        choice = response.choices[0] if getattr(response, "choices", None) else None
        if choice is None or choice.message is None:
            return Score(None, error=f"The judge's endpoint sent no chat completion: {reprlib.repr(response)}")
        content = choice.message.content
        if refusal := choice.message.refusal or (isinstance(content, list) and content_text(content, "refusal")):
            return Score(None, error=f"The judge refused to grade: {refusal[:500]!r}")
        if choice.finish_reason == "length":
            return Score(None, error="The judge's reply was cut off. Raise its token limit in `request`.")
        if choice.finish_reason == "content_filter":
            return Score(None, error="The content filter of the judge's server withheld its reply.")
        return content_text(content)

    def _endpoint(self) -> tuple[str | None, str]:
        """Returns the URL, or None for OpenAI's, and the key."""
        base_url = expand(self._base_url) or os.environ.get("OPENAI_BASE_URL")
        if base_url and not base_url.startswith(("http://", "https://")):
            raise UsageError(f"base_url should start with http:// or https://, not {self._base_url or base_url!r}.")
        api_key = expand(self._api_key) or (os.environ.get("OPENAI_API_KEY") if _is_openai(base_url) else None)
        if not (base_url or api_key):
            raise UsageError("judge needs a base_url, or for OpenAI's own endpoint an api_key or OPENAI_API_KEY.")
        return base_url, api_key or _NO_KEY

    def _load(self) -> Reward:
        from openai.resources.chat import AsyncCompletions  # noqa: F401

        self._endpoint()
        return self


def _is_openai(base_url: str | None) -> bool:
    """Returns whether the `OPENAI_*` variables are meant for this server."""
    if not base_url or base_url.rstrip("/") == os.environ.get("OPENAI_BASE_URL", "").rstrip("/"):
        return True
    url = urlsplit(base_url)
    return url.scheme == "https" and f".{url.hostname}".endswith(".api.openai.com")


@functools.cache
def _connection(
    base_url: str | None, api_key: str, loop: asyncio.AbstractEventLoop
) -> tuple["AsyncCompletions", Outage]:
    """The client is kept apart from the reward, which must pickle without the key. It belongs to one event loop."""
    from openai import AsyncOpenAI, Omit

    headers: dict[str, Any] = {}
    if not _is_openai(base_url):  # The client fills these headers from the environment, for any server.
        custom = (line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
        headers = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom], Omit())
        headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        headers["Authorization"] = f"Bearer {api_key}"
    # The client's own retries would pause inside the call's deadline.
    client = AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0, default_headers=headers)
    return client.chat.completions, Outage()
