"""The packaged experiment. Its prompts are model-written."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from rl4text.errors import printable
from rl4text.experiment.evaluation.standard_error import held_out_figures

CONFIG = Path(__file__).with_name("demo.yaml")


def before_and_after(run: Path, count: int = 6) -> Iterator[str]:
    """Lines that show some held-out prompts with their first and last completions, and the mean of all."""
    files = sorted(run.glob("evaluations/[0-9]*.jsonl"), key=lambda path: int(path.stem))
    if not files:
        return
    before, after = ([json.loads(line) for line in file.read_bytes().splitlines()] for file in (files[0], files[-1]))
    for old, new in itertools.islice(zip(before, after, strict=True), count):
        yield f"\n{printable(old['input'])} ..."
        for when, row in ("before", old), ("after", new):
            score = "none" if row["score"] is None else f"{row['score']:.2f}"
            yield f"  {when:<6} {score}  {printable(' '.join(row['output'].split()))}"
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    first, last = (held_out_figures(line).get("reward") for line in (metrics[0], metrics[-1]))
    if first is not None and last is not None:
        yield f"\nReward on {len(after)} held-out completions: {first} before, {last} after."
