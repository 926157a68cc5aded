"""The workers' settings, whose checks start no Ray."""

import subprocess
import sys

import pytest

from rl4text import TextVecEnv, UsageError
from rl4text.envs.settings import EnvSettings
from rl4text.rewards import RewardPool


@pytest.mark.parametrize(
    "make",
    [
        lambda settings: RewardPool("length", **settings),
        lambda settings: TextVecEnv([object], **settings),
        EnvSettings.parse,
    ],
)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"address": "auto"}, "address applies only to Ray. Set backend to ray"),
        ({"cpus_per_worker": 1}, "cpus_per_worker applies only to Ray"),
        ({"gpus_per_worker": 0}, "gpus_per_worker applies only to Ray"),
        ({"runtime_env": {}}, "runtime_env applies only to Ray"),
        ({"backend": "rey"}, "backend should be 'process' or 'ray', not 'rey'"),
        ({"backend": "ray", "n_workers": 0}, "at least 1 with backend ray"),
        ({"backend": "ray", "gpus_per_worker": 1.5}, "gpus_per_worker should be a whole number or a fraction below 1"),
        ({"dispatch_size": 0}, "dispatch_size should be greater than or equal to 1"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(make, settings, message):
    with pytest.raises(UsageError, match=message):
        make(settings)


def test_a_missing_ray_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"ray extra\). Run: pip install"):
        EnvSettings.parse({"backend": "ray"})


def test_checking_the_settings_imports_no_ray():
    script = (
        "import sys; from rl4text.envs.settings import EnvSettings; from rl4text.rewards import RewardPool\n"
        "EnvSettings.parse({'backend': 'ray'}), RewardPool('length', backend='ray')\n"
        "sys.exit('ray' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
