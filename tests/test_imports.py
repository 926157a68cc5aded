import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import rl4text
import rl4text.rewards
from rl4text.support.imports import require

PACKAGE = Path(rl4text.__file__).parent
ORDER = [
    "support",
    "data",
    "workers",
    "parallel",
    "models",
    "sampling",
    "rewards",
    "envs",
    "agents",
    "algorithms",
    "training",
    "sb3",
    "compat",
    "experiment",
]


def loaded_by(code):
    report = "import sys; print(*sorted({'torch', 'transformers', 'tensorflow', 'ray'} & sys.modules.keys()))"
    script = f"try:\n    {code}\nfinally:\n    {report}"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split(
        "\n"
    )[-2]


@pytest.mark.parametrize(
    "code",
    [
        "from rl4text import TextGenEnv, train; from rl4text.rewards import Bleurt, RewardPool",
        "from rl4text.cli import main; main(['--help'])",
        "from rl4text.cli import main; assert main(['demo', 'algorithm.learnig_rate=1']) == 2",
        "from rl4text.cli import main; assert main(['demo', 'data.train=nowhere.csv']) == 2",
        "from rl4text.cli import main; assert main(['train', 'nowhere.yaml']) == 2",
        "from rl4text.cli import main; assert main(['train', 'nowhere.yaml', '--dry-run']) == 2",
    ],
)
def test_nothing_heavy_is_loaded(code):
    assert loaded_by(code) == ""


@pytest.mark.slow
def test_training_loads_no_tensorflow(tiny_folder, tmp_path):
    keys = [f"model={tiny_folder}", "rewards=length", "run.iterations=1", f"run.output={tmp_path}"]
    assert loaded_by(f"from rl4text.cli import main; assert main(['demo', *{keys}]) == 0") == "torch transformers"


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_from_those_before_it(package):
    paths = set((PACKAGE / package).rglob("*.py")) - {PACKAGE / "algorithms/policy.py"}  # A path for old pickles.
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    used = {module.split(".")[1] for module in modules if module.startswith("rl4text.")}
    assert used and used.isdisjoint(ORDER[ORDER.index(package) + 1 :])


def imported_by(node):
    """The dotted names that are imported outside functions, under TYPE_CHECKING too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "The package's imports are absolute."
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child)


def test_no_modules_import_each_other_in_a_circle():
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {
        module: {
            name if name in files else name.rpartition(".")[0] for name in imported_by(ast.parse(path.read_text()))
        }
        for module, path in files.items()
    }
    assert "rl4text.models.decoding.own_cache" in imports["rl4text.models.lm"]
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError names the circle.


@pytest.mark.parametrize("package", [rl4text, rl4text.rewards])
def test_every_public_name_is_there(package):
    assert all(getattr(package, name).__name__ == name for name in package.__all__)


def test_a_missing_extra_gives_its_install_command():
    with pytest.raises(rl4text.UsageError, match=r"Run: pip install sentencepiece 'tensorflow>=2\.18' 'numpy<2\.6'$"):
        require("not_installed", "bleurt")
