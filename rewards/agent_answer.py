"""A reward for an agent that returns its answer."""

import re


def is_right(result: str | None, ground_truth: str, meta: dict) -> bool:
    """The result must name the truth and no other candidate. It is None where a length limit stopped the agent."""
    return set(re.findall(r"\w+", result or "")) & set(meta["candidates"]) == {ground_truth}
