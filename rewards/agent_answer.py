"""A reward for an agent that returns its answer."""


def is_right(result: str | None, ground_truth: str) -> bool:
    """The result is None where a length limit stopped the agent."""
    return (result or "").strip(" .\n").lower() == ground_truth.lower()
