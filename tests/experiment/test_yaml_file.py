import pytest

from rl4text.errors import UsageError
from rl4text.experiment.config import yaml_file


def read(folder, text):
    """With a no-break space for each tilde."""
    path = folder / "config.yaml"
    path.write_text(text.replace("~", "\N{NO-BREAK SPACE}"), encoding="utf-8-sig")
    return yaml_file.read(path)[0]


@pytest.mark.parametrize(
    ("text", "line", "key"),
    [
        ("model:~gpt2\ndata: {train: a.csv}\n", 1, "model"),
        ("model: é\r\nrun:~\r\n  seed: 1\r\n", 2, "run"),
        ("model~: gpt2\n", 1, "model"),
        ("run:\n~~seed: 1\n", 2, "seed"),
        ("algorithm:\n  id:~grpo\n", 2, "id"),
        ("rewards:\n  - {id: length, args: {target:~5}}\n", 2, "target"),
        ("rewards:\n  -~id: length\n", 2, "id"),
    ],
)
def test_a_no_break_space_beside_a_key_is_named(text, line, key, tmp_path):
    with pytest.raises(UsageError, match=f"config.yaml:{line}: there is a no-break space .* beside the key {key},"):
        read(tmp_path, text)


@pytest.mark.parametrize("value", ['"Note:~be brief"', "Note:~be brief", "|-\n  Note:~be brief"])
def test_a_no_break_space_in_a_text_is_kept(value, tmp_path):
    assert read(tmp_path, f"system: {value}\n") == {"system": "Note:\N{NO-BREAK SPACE}be brief"}


def test_a_value_that_yaml_takes_for_a_comment_is_refused(tmp_path):
    read(tmp_path, "eval:  # none\nrun:  ## the run\n  seed: 1\nsystem: ''  ## none\n")
    with pytest.raises(UsageError, match=r"config\.yaml:2: marker is empty, as # begins a comment"):
        read(tmp_path, "args:\n  marker: ####\n")


def test_a_template_that_yaml_takes_for_a_mapping_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"config\.yaml:2: data\.prompt begins with a brace"):
        read(tmp_path, "data:\n  prompt: {title}\n")


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("run:\n\tseed: 1\n", "Indent with spaces"),
        ("```yaml\nmodel: gpt2\n```\n", "Remove any Markdown fence"),
        ('pattern: "\\d+"\n', "single quotes"),
        ("prompt: Review: {title}\n", "a text that holds a colon"),
    ],
)
def test_a_common_mistake_in_yaml_comes_with_its_remedy(text, remedy, tmp_path):
    with pytest.raises(UsageError, match=f"not valid YAML: .*{remedy}"):
        read(tmp_path, text)
