"""BLEURT (Sellam, Das and Parikh, 2020): a learned score of how well a text says what its reference does."""

from collections.abc import Sequence
from pathlib import Path

from rl4text.errors import UsageError
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin._bleurt_models import SavedModel, TorchModel, check_saved_model
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._coverage import unreadable_to
from rl4text.rewards.builtin._hub import Device, ModelName, count_labels, read_config
from rl4text.rewards.builtin._references import ReferenceReward, references, refuse_if_most, some_references
from rl4text.rewards.builtin._thinking import reply
from rl4text.rewards.lazy import LazyReward
from rl4text.support.environ import expand
from rl4text.support.settings import Count
from rl4text.types import Completion, Sample, Score

HUB = "hf:"
WHERE = (
    "Google publishes the checkpoints at https://github.com/google-research/bleurt/blob/master/checkpoints.md: "
    f"unzip one and give its folder, or name a PyTorch one on the hub, as in {HUB}Elron/bleurt-base-512."
)


class Bleurt(ReferenceReward, LazyReward):
    """The score against the best reference. It is unbounded, and may be negative.

    `checkpoint` is the folder of one of Google's checkpoints, which runs on TensorFlow, or a
    `BertForSequenceClassification`, which runs on torch: a folder, or `hf:NAME`.
    """

    @checked
    def __init__(
        self, checkpoint: ModelName, *, max_length: Count | None = None, device: Device = "auto", batch_size: Count = 16
    ) -> None:
        if not checkpoint.startswith(HUB):
            folder = Path(expand(checkpoint)).expanduser().absolute()
            _check_folder(folder)
            checkpoint = str(folder)
        super().__init__(_LoadedBleurt, checkpoint, max_length, device, batch_size)
        self._checkpoint, self.batch_size = checkpoint, batch_size

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        if self._checkpoint.startswith(HUB):
            _check_torch_model(self._checkpoint.removeprefix(HUB))
        refuse_if_most(
            some_references(samples),
            unreadable_to(self._checkpoint.removeprefix(HUB)),
            f"The checkpoint {self._checkpoint} of the reward {self.name} cannot read the script of some references.",
            "Use BLEURT-20, which is multilingual.",
        )


class _LoadedBleurt(Reward):
    def __init__(self, checkpoint: str, max_length: int | None, device: str, batch_size: int) -> None:
        self.batch_size = batch_size
        self.model: SavedModel | TorchModel
        if _is_saved_model(Path(checkpoint)):
            self.model = SavedModel(Path(checkpoint), max_length, device, batch_size)
        else:
            _check_torch_model(checkpoint.removeprefix(HUB))
            self.model = TorchModel(checkpoint.removeprefix(HUB), max_length, device, batch_size)

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        rows = [[(truth, reply(c)) for truth in references(c.sample)] for c in completions]
        pairs = list(dict.fromkeys(pair for row in rows for pair in row))  # A group's completions often repeat.
        scores = dict(zip(pairs, self.model.score(pairs), strict=True))
        return [Score(max((scores[pair] for pair in row), default=None)) for row in rows]


def _is_saved_model(folder: Path) -> bool:
    return (folder / "saved_model.pb").is_file()


def _check_folder(folder: Path) -> None:
    if _is_saved_model(folder):
        check_saved_model(folder)
    elif (folder / "config.json").is_file():
        _check_torch_model(str(folder))
    else:
        problem = "has neither saved_model.pb nor config.json" if folder.is_dir() else "is not a folder"
        raise UsageError(f"The BLEURT checkpoint {folder} {problem}. {WHERE}")


def _check_torch_model(name: str) -> None:
    config = read_config(name)
    if config.get("model_type") == "bleurt":
        raise UsageError(f"{name} is in the bleurt-pytorch package's own form, which transformers cannot load. {WHERE}")
    if config.get("model_type") != "bert" or count_labels(config) != 1:
        raise UsageError(f"{name} is not BLEURT, which is a BertForSequenceClassification with one output. {WHERE}")
