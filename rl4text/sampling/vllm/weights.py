"""The policy's weights as a folder for servers to load, with the log-probabilities that they should then give."""

import contextlib
import itertools
import random
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rl4text.errors import RunError
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_config, sees_images
from rl4text.models.weights.folders import adapter_keys
from rl4text.models.weights.load import is_built_in, skeleton
from rl4text.models.weights.save import merged
from rl4text.parallel import ranks
from rl4text.sampling.tokens import check_finite
from rl4text.support.settings import SettingError
from rl4text.types import Completion, Sample, Score

_PREFIX = "rl4text-weights-"

_PROBE_LENGTH = 160
"""Over a block of vLLM's prefix cache, which has 128 tokens on a CPU."""

# On text that a model finds likely, rounding matters less than on random ids, and another model's weights show.
_PROBE_TEXT = (
    "The train left the station at nine in the morning, and by noon it had crossed the river and begun to climb into "
    "the hills. Anna opened her notebook and worked out the cost of the trip: three tickets at 12 dollars each made "
    "36 dollars, and lunch would add another 15. Her brother asked why the sky is blue. She explained that sunlight "
    "is made of many colors, and that the air scatters blue light more than red. Then he wanted to know how to add "
    "two numbers in Python, so she wrote it down for him:\n\ndef add(a, b):\n    return a + b\n\nWhen they arrived, "
    "it was raining. Their grandmother was waiting on the platform with two umbrellas and a bag of apples."
)


@dataclass(frozen=True)
class Weights:
    stamp: str
    """No other export has it, of this run or of any other."""
    version: int
    folder: Path
    probe_ids: list[int]
    probe_logp: list[float]
    """The policy's, at temperature 1, for each of those but the first."""


class Exports:
    """A folder that holds the newest export. All ranks make one together, and call its methods together."""

    def __init__(self, policy: Policy, parent: str | None, *, as_adapter: bool) -> None:
        self.policy, self.as_adapter, self._count = policy, as_adapter, itertools.count()
        self._probe_ids = _probe_ids(policy)
        stack = contextlib.ExitStack()
        self.remove = weakref.finalize(self, stack.close)
        self._folder = ranks.from_first(lambda: stack.enter_context(_own_folder(parent)))
        self.run = f"rl4text-{self._folder.name.removeprefix(_PREFIX)}"
        """What all its stamps begin with."""

    def write(self, version: int) -> Weights:
        """No server may still be reading the last one, which is removed first so that the disk holds only one."""
        logp = _logprobs(self.policy, self._probe_ids)
        number = next(self._count)
        folder = self._folder / str(number)
        try:
            if ranks.is_first():
                shutil.rmtree(self._folder / str(number - 1), ignore_errors=True)
            export(self.policy, folder, as_adapter=self.as_adapter)
            for file in folder.glob("*.safetensors") if ranks.is_first() else ():
                file.chmod(folder.stat().st_mode & 0o666)  # It is written for its owner alone, whatever the umask.
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write the weights to {folder}: {error}. Set sampling.weights_folder.") from None
        return Weights(f"{self.run}-{number}", version, folder, self._probe_ids, logp)


def export(policy: Policy, folder: Path, *, as_adapter: bool) -> None:
    """Every rank calls this, as a sharded policy is gathered."""
    whole = policy.for_saving(with_frozen=not as_adapter, rounded=not as_adapter)
    if ranks.is_first():
        if whole.lm.has_adapter and not as_adapter:  # A server rounds the weights anyway, so send half the bytes.
            whole.lm = whole.lm.around(merged(whole.lm.net, policy.lm.dtype))
        (_save_adapter if as_adapter else Policy.save_pretrained)(whole, folder)


def _save_adapter(policy: Policy, folder: Path) -> None:
    """Given the base's name, peft would ask the hub for its config at every iteration."""
    config = policy.lm.net.active_peft_config
    name, config.base_model_name_or_path = config.base_model_name_or_path, None
    try:
        policy.save_adapter(folder)
    finally:
        config.base_model_name_or_path = name
    if sees_images(policy.lm.net.config):
        _keep_only_the_decoder(policy.lm.net, folder / "adapter_model.safetensors")


def _keep_only_the_decoder(net: Any, file: Path) -> None:
    """vLLM refuses an adapter on some models' vision projectors, and it is sent no images."""
    prefix = next(f"{name}." for name, module in net.named_modules() if module is net.get_decoder())
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name.startswith(prefix)}, file)


def planned_adapter(settings: ModelSettings) -> dict[str, Any] | None:
    """Returns peft's keys for the adapter that a run will train. Whether it takes in experts depends on the model."""
    keys = adapter_keys(settings)
    if (
        keys is None
        or settings.lora is None
        or not isinstance(settings.name, str)
        or not is_built_in(load_config(settings))
    ):
        return keys
    return keys | {"target_parameters": skeleton(settings).active_peft_config.target_parameters}


@contextlib.contextmanager
def _own_folder(parent: str | None) -> Iterator[Path]:
    root = Path(parent or tempfile.gettempdir()).expanduser().absolute()
    folder = root / f"{_PREFIX}{uuid.uuid4().hex[:16]}"
    try:
        folder.mkdir(0o777 if parent else 0o700, parents=True)
        lock = FileLock(folder / ".lock", thread_local=False).acquire()
    except OSError as error:
        problem = f"{root} cannot be written: {error.strerror}."
        raise SettingError(["sampling", "weights_folder"], f"{{key}} {problem}") from None
    _remove_abandoned(root)
    try:
        with lock:
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(root: Path) -> None:
    """A run that was killed has left a whole model behind. One that is still going holds its lock."""
    for folder in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if any(path.is_dir() for path in folder.iterdir()) and not folder.is_symlink():
                with FileLock(folder / ".lock").acquire(blocking=False):
                    shutil.rmtree(folder)


def _probe_ids(policy: Policy) -> list[int]:
    length = min(_PROBE_LENGTH, policy.max_prompt_length + policy.max_episode_length)
    ids = [] if policy.tokenizer is None else policy.tokenizer.encode(_PROBE_TEXT, verbose=False)
    if len(set(ids)) > 16 and max(ids) < policy.vocabulary.size:
        return ids[:length]
    words = [id for id in range(policy.vocabulary.size) if id not in policy.lm.image_ids]  # It cannot spell English.
    return random.Random(0).choices(words, k=length)


@torch.no_grad()
def _logprobs(policy: Policy, ids: list[int]) -> list[float]:
    tokens_BT = torch.tensor([ids[1:]])
    zeros_BT = torch.zeros(tokens_BT.shape)
    row = Rollouts(
        completions=[Completion(Sample(""), "")],
        scores=[Score(None)],
        prompt_ids=[ids[:1]],
        group_B=torch.tensor([0]),
        token_ids_BT=tokens_BT,
        trained_BT=torch.ones_like(tokens_BT, dtype=torch.bool),
        rewards_BT=zeros_BT,
        logp_BT=zeros_BT,
    )
    with ranks.in_step("compare with a server") if policy.lm.is_sharded else contextlib.nullcontext():
        logp_T = policy(row.to(policy.lm.device)).logp_BT[0].cpu().numpy()
    check_finite(logp_T)
    return logp_T.tolist()
