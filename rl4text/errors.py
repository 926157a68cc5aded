"""What can go wrong, by whose move it is next."""

import difflib
import re
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in what the user gave. The command prints the message alone, and exits 2."""


class RunError(RuntimeError):
    """A run that cannot go on. The command prints the message, and exits 1."""


class RewardError(RunError):
    """A reward that cannot load, or that failed where a number was needed."""


class Diverged(RunError):
    """The weights give no distribution to sample from."""


def suggestion(wrong: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `wrong`, or all of them where none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(wrong).lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def printable(text: str) -> str:
    """`text` with its control characters written out, so that a terminal shows them and does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
