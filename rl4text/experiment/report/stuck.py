"""The sign that a run's reward teaches nothing."""

from rl4text.experiment.report.gaming import Sign
from rl4text.experiment.report.run import Run
from rl4text.training import diagnosis
from rl4text.types import Completion, Sample


def sign_of_no_learning(run: Run) -> Sign | None:
    """Where no completion was better than another in nine iterations of ten."""
    if "teacher_kl" in run.curves:  # A teacher teaches without a reward.
        return None
    if groups := run.curves.get("reward/flat_groups"):
        flat, among = [share == 1 for share in groups.values], "within any group"
    elif (spread := run.curves.get("reward/std")) and run.setting("env", "n_envs") != 1:
        flat, among = [std == 0 for std in spread.values], "between completions"
    else:
        return None
    if sum(flat) < 0.9 * len(flat):
        return None
    evidence = f"In {sum(flat)} of {len(flat)} iterations the reward did not vary {among}."
    return Sign("No completion was better than another.", evidence, f"{_cause(run)}.")


def _cause(run: Run) -> str:
    completions = [
        Completion(
            Sample(str(row.get("input"))),
            str(row.get("output") or ""),
            finished=row.get("finished", True),
            messages=row.get("messages", ()),
        )
        for row in run.training.last_rows
    ]
    lengths = [row.get("length") or 0 for row in run.training.last_rows]
    longest = max(lengths or [run.curves["length/mean"].values[-1] if "length/mean" in run.curves else 0])
    limits = run.setting("env", "max_episode_length") or 0, run.setting("env", "max_turn_length")
    key = diagnosis.limit_that_cut(int(longest), *limits)
    if completions:
        return diagnosis.likely_cause(completions, run.setting("algorithm", "group_size") or 1, key)
    unfinished = run.curves.get("length/unfinished")
    return diagnosis.CUT_OFF.format(key=key) if unfinished and unfinished.end == 1 else diagnosis.NO_CAUSE_FOUND
