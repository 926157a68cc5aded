"""Messages on standard error."""

import contextlib
import sys

from rl4text.parallel import ranks


@ranks.first_only
def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # A stream that is closed, or ASCII, must not end a run.
        print(message, file=sys.stderr, flush=True)


def hide_loading_bars() -> None:
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    enable_progress_bars()  # Downloads and uploads keep their bars.
