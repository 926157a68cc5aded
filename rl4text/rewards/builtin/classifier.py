"""A Hugging Face sequence classifier, or reward model, as a reward."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import StrictInt

from rl4text.data.encoding.classifier_input import ClassifierInput, RewardModelInput
from rl4text.errors import UsageError
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._coverage import warn_of_unreadable_prompts
from rl4text.rewards.builtin._hub import Device, ModelName, count_labels, read_config
from rl4text.rewards.lazy import LazyReward
from rl4text.support.settings import Count
from rl4text.types import Completion, Sample, Score

if TYPE_CHECKING:
    from torch import Tensor

Output = Literal["auto", "probability", "logit"]


class Classifier(LazyReward):
    """The probability of `label` (a name in any case, or an index), or a one-output reward model's raw value.

    `output` asks for the probability or the logit whatever the model. `max_length` lowers the model's own limit.
    """

    @checked
    def __init__(
        self,
        model: ModelName,
        *,
        label: str | StrictInt | None = None,
        output: Output = "auto",
        include_prompt: bool = True,
        max_length: Count | None = None,
        device: Device = "auto",
        batch_size: Count = 16,
    ) -> None:
        super().__init__(_LoadedClassifier, model, label, output, include_prompt, max_length, device, batch_size)
        self._model, self._label, self.batch_size = model, label, batch_size

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        _find_label(self._model, read_config(self._model), self._label)
        warn_of_unreadable_prompts(self.name, self._model, samples)


class _LoadedClassifier(Reward):
    def __init__(
        self,
        model: str,
        label: str | int | None,
        output: Output,
        include_prompt: bool,
        max_length: int | None,
        device: str,
        batch_size: int,
    ) -> None:
        self.index = _find_label(model, read_config(model), label)

        from transformers import AutoModelForSequenceClassification

        from rl4text.rewards.builtin._pretrained import Pretrained

        self.pretrained = Pretrained(AutoModelForSequenceClassification, model, device, batch_size, max_length)
        is_ours = getattr(self.pretrained.model.config, "rl4text_reward_model", False)
        reader = RewardModelInput if is_ours else ClassifierInput
        self.input = reader(self.pretrained.tokenizer, self.pretrained.max_length)
        self.output, self.include_prompt, self.batch_size = output, include_prompt, batch_size
        self.has_pad_token = getattr(self.pretrained.config, "pad_token_id", None) is not None

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        rows = [self.input.encode(c.sample if self.include_prompt else Sample(""), c.text) for c in completions]
        if not self.has_pad_token:
            # A decoder reads its score at the last token that is not padding, so pad with an id that ends no row.
            last_ids = {row["input_ids"][-1] for row in rows}
            self.pretrained.config.pad_token_id = min(set(range(len(last_ids) + 1)) - last_ids)
        return [Score(value) for value in self.pretrained.map(self._forward, rows)]

    def _forward(self, inputs: dict[str, "Tensor"]) -> list[float]:
        logits_BL = self.pretrained.model(**inputs).logits.float()
        problem = self.pretrained.model.config.problem_type
        one_output = logits_BL.shape[1] == 1
        if self.output == "logit" or (self.output == "auto" and (one_output or problem == "regression")):
            return logits_BL[:, self.index].tolist()
        independent = one_output or problem == "multi_label_classification"
        return (logits_BL.sigmoid() if independent else logits_BL.softmax(-1))[:, self.index].tolist()


def _find_label(model: str, config: dict[str, Any], label: str | int | None) -> int:
    """The index of the output that `label` names."""
    architectures = config.get("architectures")
    if architectures and not any("SequenceClassification" in name for name in architectures):
        raise UsageError(f"The model {model} is a {architectures[0]}, not a sequence classifier or reward model.")
    names = [str((config.get("id2label") or {}).get(str(i), f"LABEL_{i}")) for i in range(count_labels(config))]
    if label is None and len(names) == 1:
        return 0
    if isinstance(label, int):
        if 0 <= label < len(names):
            return label
    elif label in names:
        return names.index(label)
    elif label is not None and label.casefold() in (folded := [name.casefold() for name in names]):
        return folded.index(label.casefold())
    choices = ", ".join(f"{name} ({index})" for index, name in enumerate(names))
    problem = "needs a label" if label is None else f"has no label {label!r}"
    raise UsageError(f"The classifier {model} {problem}. Choose a name or an index from: {choices}.")
