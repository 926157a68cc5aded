import re
import runpy
import statistics
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_learns(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example))
    rewards = [float(found) for found in re.findall(r"reward ([\d.]+)", capsys.readouterr().out)]
    assert len(example.read_text().splitlines()) < 30
    assert statistics.fmean(rewards[-3:]) > 3 * rewards[0] > 0
