import os

from rl4text.support import neighbours
from rl4text.workers import side_files

SOURCE = """
import rl4text, json, helper
from lib.inner import deep
NAMES = "words.txt", "tables", "script.py", "large.bin", ".env", "../outside.txt", ".", "", "\\0", "x" * 9, "{long}"
"""


def travelling_with(file):
    return side_files.with_data(neighbours.with_imports([file], neighbours.read))


def test_only_what_the_code_imports_or_names_travels_and_nothing_hidden_or_large(tmp_path):
    taken = {
        "main.py": SOURCE.format(long="y" * 5000),
        "helper.py": "def f():\n import main, broken",
        "broken.py": "def f(:",
        "lib/__init__.py": "",
        "lib/inner/deep.py": "from .. import shared",
        "lib/shared.py": "",
        "script.py": "import for_script",
        "for_script.py": "",
        "words.txt": "",
        "tables/a/b.csv": "",
    }
    left = ["unused.py", "lib/unused.py", "secrets.json", ".env", "tables/.key", "../outside.txt", "rl4text.py"]
    folder = tmp_path / "project"
    for name, text in (taken | dict.fromkeys(left, "") | {"large.bin": "x" * 11 * 2**20}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    files = travelling_with(folder / "main.py")
    assert files.contents == {folder / name: text.encode() for name, text in taken.items()}


def test_files_run_in_place_only_where_they_are_the_same_or_have_been_written_since(tmp_path):
    code, log = tmp_path / "main.py", tmp_path / "calls.log"
    code.write_text("LOG = 'calls.log'"), log.write_text("1")
    files = travelling_with(code)
    log.write_text("1 2")
    assert files.are_here()
    os.utime(log, (0, 0))
    assert not files.are_here()
    log.write_text("1"), code.write_text("LOG = 'another version'")
    assert files.are_here()
    os.utime(code, (0, 0))
    assert not files.are_here()
