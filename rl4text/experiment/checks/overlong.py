"""What `data.overlong` does with transcripts and pairs that are over the user's length limits."""

from rl4text.algorithms.base import Algorithm
from rl4text.data.encoding.images import named
from rl4text.data.encoding.overlong import Fitted, even_sample
from rl4text.data.encoding.stored import StoredEncoder
from rl4text.envs.turns import Task
from rl4text.errors import UsageError
from rl4text.types import Sample


def limit_in_words(algorithm: Algorithm, encoder: StoredEncoder) -> str:
    if encoder.shares_limits or not algorithm.writes_text:
        return f"{encoder.max_length} tokens, env.max_prompt_length plus env.max_episode_length"
    limits = {"prompt": encoder.prompts.side and encoder.max_prompt_length, "episode": encoder.answer_limit}
    return " or ".join(f"env.max_{part}_length ({limit})" for part, limit in limits.items() if limit)


def fit_whole(samples: list[Sample], algorithm: Algorithm, encoder: StoredEncoder, overlong: str) -> Fitted:
    """Applies `data.overlong`. `truncate` changes nothing here, and counts only in an evenly spaced subset."""

    def is_over(sample: Sample) -> bool:
        rows = algorithm.stored_rows(Task(0, sample), encoder) if algorithm.has_answer(sample) else []
        is_cut = any(row.is_prompt_cut or not row.finished for row in rows)
        if is_cut and overlong == "error":
            raise UsageError(
                f"With its answer, {named(sample)} is over {limit_in_words(algorithm, encoder)}. "
                "Raise the limit, or set data.overlong to truncate or drop."
            )
        return is_cut

    if overlong == "truncate":
        checked = even_sample(samples)
        return Fitted(samples, sum(map(is_over, checked)), len(checked))
    kept = [sample for sample in samples if not is_over(sample)]
    if samples and not kept:
        raise UsageError(f"data.overlong drops every sample: all are over {limit_in_words(algorithm, encoder)}.")
    return Fitted(kept, len(samples) - len(kept), len(samples))
