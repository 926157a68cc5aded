"""What the user is told when a fast path is lost."""

import logging

reported: set[str] = set()


def report(loss: str, problem: str) -> None:
    """Once for each loss, as a policy's copies lose the same fast paths."""
    if loss not in reported:
        reported.add(loss)
        logging.getLogger("rl4text").warning("%s: %s.", loss, problem)


def described(error: BaseException) -> str:
    """An error as the `problem`."""
    error = getattr(error, "inner_exception", error)  # The compiler wraps its backend's errors.
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return first_line if isinstance(error, NotImplementedError) else f"it raised {type(error).__name__}: {first_line}"
