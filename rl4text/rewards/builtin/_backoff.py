"""When to send a failed request to a judge's server again."""

import contextlib
import logging
import math
import random
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from openai import APIError

logger = logging.getLogger(__name__)

BUSY = {429, 502, 503, 504, 529}
"""The statuses of a server that is overloaded or starting, which are worth waiting out."""
FAULT_RETRIES = 2
"""For a lost connection or any other error of the server's, which waiting seldom cures."""
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 16.0
MINUTE = 60


@dataclass
class Outage:
    """What a process's requests to one server share, so that those in the queue do not each wait the limit anew."""

    start: float = math.inf
    last_refusal: float = -math.inf
    last_warning: float = -math.inf

    def end(self) -> None:
        self.last_refusal = -math.inf


class Backoff:
    """The pauses of one request. None ends later than `max_wait` after its first failure, or the outage's."""

    def __init__(self, outage: Outage, max_wait: float, max_retries: int | None) -> None:
        self._outage, self._max_wait, self._max_retries = outage, max_wait, max_retries
        self._retries = self._faults = 0
        self._first_failure = math.inf
        self.out_of_time = False

    def pause_after(self, error: "APIError") -> float | None:
        """The seconds to wait before the next try, or None to give up."""
        now, status = time.monotonic(), getattr(error, "status_code", None)
        if self._retries == self._max_retries or is_out_of_quota(error):
            return None
        if status in BUSY:
            self._join_outage(now, status)
        elif status is None or status in (408, 409) or status >= 500:
            self._faults += 1
            if self._max_retries is None and self._faults > FAULT_RETRIES:
                return None
        else:
            return None
        self._first_failure = min(self._first_failure, now)
        left = self._first_failure + self._max_wait - now
        if left <= 0:
            self.out_of_time = True
            return None
        doubled = min(FIRST_PAUSE * 2 ** min(self._retries, 16), LONGEST_PAUSE)
        self._retries += 1
        return min(left, _retry_after(error) or doubled * random.uniform(0.75, 1))

    def _join_outage(self, now: float, status: int) -> None:
        if now - self._outage.last_refusal > self._max_wait + MINUTE:
            self._outage.start = now
        if now - self._outage.last_warning > MINUTE:
            self._outage.last_warning = now
            logger.warning("The judge's server is busy (%d). Waiting up to %g s, its max_wait.", status, self._max_wait)
        self._outage.last_refusal = now
        self._first_failure = min(self._first_failure, self._outage.start)


def is_out_of_quota(error: "APIError") -> bool:
    """Returns whether the account has no credit left. OpenAI reports that as a 429, under several codes."""
    return "insufficient_quota" in (error.code, error.type)


def _retry_after(error: "APIError") -> float | None:
    """The pause that the server asks for."""
    headers = error.response.headers if hasattr(error, "response") else {}
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if (seconds := float(headers[header]) * unit) > 0:
                return seconds
    return None
