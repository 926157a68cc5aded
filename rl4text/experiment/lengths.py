"""What `data.overlong` does with transcripts and pairs, whose limit is the two limits' sum."""

from rl4text.algorithms.base import Algorithm
from rl4text.data.images import named
from rl4text.data.overlong import Fitted, even_sample
from rl4text.data.stored import StoredEncoder
from rl4text.envs.turns import Task
from rl4text.errors import UsageError
from rl4text.types import Sample

THE_SUM = "env.max_prompt_length plus env.max_episode_length"


def fit_whole(samples: list[Sample], algorithm: Algorithm, encoder: StoredEncoder, overlong: str) -> Fitted:
    """`truncate` changes nothing, and only counts on an even sample."""

    def is_over(sample: Sample) -> bool:
        rows = algorithm.stored_rows(Task(0, sample), encoder) if algorithm.has_answer(sample) else []
        is_cut = any(row.is_prompt_cut or not row.finished for row in rows)
        if is_cut and overlong == "error":
            raise UsageError(
                f"With its answer, {named(sample)} is over {encoder.max_length} tokens, {THE_SUM}. "
                "Raise either, or set data.overlong to truncate or drop."
            )
        return is_cut

    if overlong == "truncate":
        checked = even_sample(samples)
        return Fitted(samples, sum(map(is_over, checked)), len(checked))
    kept = [sample for sample in samples if not is_over(sample)]
    if samples and not kept:
        raise UsageError(f"data.overlong drops every sample: all are over {encoder.max_length} tokens, {THE_SUM}.")
    return Fitted(kept, len(samples) - len(kept), len(samples))
