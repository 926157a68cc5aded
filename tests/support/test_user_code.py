import importlib
import pickle
import subprocess
import sys
import textwrap

import cloudpickle
import pytest

from rl4text import UsageError
from rl4text.support.user_code import absolute_spec, load_object

COUNT_RUNS = "with open(__file__ + '.runs', 'a') as log: log.write('x')\n"


@pytest.fixture
def write(tmp_path):
    def write(name, source=""):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
        return file

    return write


def runs(file):
    log = file.with_suffix(".py.runs")
    return len(log.read_text()) if log.exists() else 0


def in_fresh_interpreter(value, expression):
    program = f"import pickle, sys; value = pickle.load(sys.stdin.buffer); print({expression})"
    done = subprocess.run([sys.executable, "-c", program], input=cloudpickle.dumps(value), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_a_module_spec_may_name_a_nested_attribute():
    assert load_object("os.path:join")("a", "b") == "a/b"
    assert load_object("builtins:str.upper")("a") == "A"


def test_a_file_runs_once_however_it_is_reached(write, tmp_path, monkeypatch):
    file = write("once.py", COUNT_RUNS + "def f(): pass")
    write("plain.py", "from once import f")
    write("relative.py", "from .once import f")
    write("__init__.py")
    (tmp_path / "link.py").symlink_to(file)
    monkeypatch.chdir(tmp_path)
    found = {load_object(f"{name}:f") for name in (file, "once.py", "./once.py", "link.py", "plain.py", "relative.py")}
    assert len(found) == runs(file) == 1


def test_a_file_that_the_script_has_imported_does_not_run_again(write, tmp_path, monkeypatch):
    file = write("imported_before.py", COUNT_RUNS + "def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("imported_before").f is load_object(f"{file}:f")
    assert runs(file) == 1


def test_files_and_neighbours_of_one_name_stay_apart(write):
    for folder in "ab":
        write(f"{folder}/helper.py", f"NAME = {folder!r}")
    files = [write(f"{folder}/reward.py", "def f():\n import helper\n return helper.NAME") for folder in "ab"]
    functions = [load_object(f"{file}:f") for file in files]
    assert [f() for f in functions] == ["a", "b"]
    assert in_fresh_interpreter(functions, "[f() for f in value]") == "['a', 'b']"
    with pytest.raises(UsageError, match="No module named 'helper'"):
        load_object(f"{write('c/reward.py', 'import helper')}:helper")


def test_neighbours_do_not_hide_the_standard_library_nor_folders_an_installed_package(write):
    write("math.py", "raise SystemExit")
    write("numpy/notes.txt")
    file = write("yaml.py", "import math, numpy, yaml\nvalue = math.floor(numpy.e) + yaml.safe_load('3')")
    assert load_object(f"{file}:value") == 5


def test_neighbouring_packages_import_as_they_would_for_a_script(write):
    write("constants.py", "N = 2")
    write("lib/__init__.py", "from .twice import twice")
    write("lib/twice.py", "import constants\ndef twice(x): return constants.N * x")
    write("bare/deep/three.py", "N = 3")
    file = write("main.py", "import bare.deep.three\nfrom lib import twice\nvalue = twice(bare.deep.three.N)")
    assert load_object(f"{file}:value") == 6


def test_only_relative_imports_run_the_package_init(write):
    init = write("pack/__init__.py", COUNT_RUNS + "from .inner.relative import f")
    write("pack/common.py", "N = 7")
    write("pack/inner/__init__.py")
    plain = write("pack/plain.py", "from common import N")
    relative = write("pack/inner/relative.py", COUNT_RUNS + "from ..common import N\ndef f(): return N")
    assert (load_object(f"{plain}:N"), runs(init)) == (7, 0)
    f = load_object(f"{relative}:f")
    assert (f(), runs(init), runs(relative)) == (7, 1, 1)
    assert load_object(f"{init}:f") is f
    assert in_fresh_interpreter(f, "value()") == "7"


def test_a_file_may_import_its_own_package_by_name(write):
    write("own_package/common.py", "N = 7")
    assert load_object(f"{write('own_package/reward.py', 'from own_package.common import N')}:N") == 7


@pytest.mark.parametrize("name", ["my-reward.v2.py", "ä b.1/100%.py", "shadowed.py"])
def test_any_file_name_loads_and_pickles(write, name):
    write("shadowed/__init__.py")
    f = load_object(f"{write(name, 'def f(): return 1')}:f")
    assert pickle.loads(pickle.dumps(f)) is f


def test_functions_classes_and_instances_reach_a_fresh_interpreter(write):
    source = """
        import dataclasses, threading
        LOCK = threading.Lock()
        @dataclasses.dataclass
        class Box:
            n: "int"
        def unbox(box):
            with LOCK:
                return box.n if isinstance(box, Box) else None
        box, double = Box(4), lambda x: 2 * x
    """
    file = write("things.py", source)
    things = [load_object(f"{file}:{name}") for name in ("unbox", "Box", "box", "double")]
    assert in_fresh_interpreter(things, "value[0](value[1](3)), value[3](value[0](value[2]))") == "3 8"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_file_may_use_multiprocessing_on_its_own_functions(write, method):
    source = """
        import multiprocessing
        def square(x): return x * x
        def squares(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(square, [2, 3])
    """
    squares = load_object(f"{write('parallel.py', source)}:squares")
    assert in_fresh_interpreter(squares, f"value({method!r})") == "[4, 9]"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def compute_score(): pass", "has no compute_scor. Did you mean compute_score?"),
        ("x = 1\ndef f(:", 'bad.py", line 2'),
        ("x = 1\ny = x / 0", "line 2, in <module>\n    y = x / 0"),
        ("import not_installed_anywhere", "No module named 'not_installed_anywhere'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_faulty_file_is_named_with_only_the_users_lines(write, source, message):
    with pytest.raises(UsageError, match=r"bad\.py") as caught:
        load_object(f"{write('bad.py', source)}:compute_scor")
    assert message in str(caught.value)
    assert "importlib" not in str(caught.value)
    assert "user_files" not in str(caught.value)


def test_a_file_that_failed_loads_once_it_is_mended(write):
    with pytest.raises(UsageError):
        load_object(f"{write('mended.py', '1 / 0')}:N")
    assert load_object(f"{write('mended.py', 'N = 12345')}:N") == 12345


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rewads.py:f", "no Python file .*rewads.py. Did you mean rewards.py"),
        ("rewards.py", "should be file.py:name"),
        ("rewards.py:", "should be file.py:name"),
        ("no_such_package.module:f", "no module no_such_package"),
    ],
)
def test_a_spec_that_leads_nowhere_is_named(write, tmp_path, monkeypatch, spec, message):
    write("rewards.py")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        load_object(spec)


def test_only_relative_files_are_made_absolute(tmp_path):
    specs = [absolute_spec(spec, tmp_path) for spec in ("a.py:f", "/b/a.py:f", "a.b:f", "math")]
    assert specs == [f"{tmp_path}/a.py:f", "/b/a.py:f", "a.b:f", "math"]
