import pytest

from rl4text import UsageError
from rl4text.experiment.config.source import ConfigSource


@pytest.fixture
def read(tmp_path, monkeypatch):
    """A config in a folder that is also the working directory, beside a file `main.py` and a folder `tiny`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.py").touch()
    (tmp_path / "tiny").mkdir()

    def read(*overrides, data="{train: a.csv}", rewards="length"):
        (tmp_path / "config.yaml").write_text(f"model: m\ndata: {data}\nrewards: {rewards}\n")
        return ConfigSource(tmp_path / "config.yaml", overrides).config

    return read


@pytest.mark.parametrize("form", ["[{}]", "{}"], ids=["list", "alone"])
@pytest.mark.parametrize(
    ("reward", "name", "text", "is_path"),
    [
        ("regex", "pattern", "main.py", False),
        ("exact_match", "marker", "./main.py", False),
        ("judge", "rubric", "main.py", False),
        ("judge", "model", "tiny", False),
        ("classifier", "model", "tiny", True),
        ("bleurt", "checkpoint", "tiny", True),
        ("main.py:f", "pattern", "main.py", True),
        ("main.py:f", "model", "tiny", True),
        ("main.py:f", "word", "tiny", False),
    ],
)
def test_a_built_ins_argument_is_a_path_only_where_it_takes_one(read, tmp_path, form, reward, name, text, is_path):
    expected = {name: str(tmp_path / text) if is_path else text}
    assert read(rewards=form.format(f"{{id: '{reward}', args: {{{name}: {text}}}}}")).rewards[0].args == expected
    assert read(f"rewards.0.args.{name}={text}", rewards=form.format(f"'{reward}'")).rewards[0].args == expected


@pytest.mark.parametrize(
    "rows", [["The film was", "Summarise notes.txt"], [{"source": "notes.txt", "prompt": "Sum up"}]]
)
def test_rows_in_a_config_are_not_rewritten_to_paths(read, rows):
    assert read(data=f"{{train: {rows}}}").data.train == rows


def test_a_list_of_sources_may_hold_only_variables(read, tmp_path, monkeypatch):
    monkeypatch.setenv("PART", "a.csv")
    assert read(data="{train: ['${env:PART}']}").data.train[0].source == str(tmp_path / "a.csv")


def test_a_backslash_that_double_quotes_swallowed_is_refused(read):
    read(data=r"{train: a.csv, system: 'Use \boxed{}'}")
    with pytest.raises(UsageError, match=r"config.yaml:2: data.system holds a control character, which is what \\b"):
        read(data=r'{train: a.csv, system: "Use \boxed{}"}')
