import pytest

from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def load():
    return lambda **settings: load_data(DataSettings.parse(settings, "data"))
