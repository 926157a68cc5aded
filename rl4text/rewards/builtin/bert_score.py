"""BERTScore (Zhang et al., 2020): each token is matched with its nearest in the other text, by their embeddings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rl4text.errors import UsageError
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._coverage import unreadable_to
from rl4text.rewards.builtin._hub import Device, ModelName, read_config
from rl4text.rewards.builtin._references import ReferenceReward, references, refuse_if_most, some_references
from rl4text.rewards.builtin._thinking import reply
from rl4text.rewards.lazy import LazyReward
from rl4text.support.settings import Count, Whole
from rl4text.types import Completion, Sample, Score

if TYPE_CHECKING:
    from torch import Tensor

BEST_LAYERS = {
    "bert-base-multilingual-cased": 9,
    "bert-base-uncased": 9,
    "bert-large-uncased": 18,
    "distilbert-base-uncased": 5,
    "distilroberta-base": 5,
    "roberta-base": 10,
    "roberta-large": 17,
}
"""The layers that the method's authors chose, on which published figures rest."""


class BertScore(ReferenceReward, LazyReward):
    """F1 against the best reference: at most 1, and 0 for an empty text. `layer` counts from 0, the embeddings."""

    @checked
    def __init__(
        self,
        model: ModelName = "FacebookAI/roberta-large",
        *,
        layer: Whole | None = None,
        device: Device = "auto",
        batch_size: Count = 16,
    ) -> None:
        super().__init__(_LoadedBertScore, model, layer, device, batch_size)
        self._model, self._layer, self.batch_size = model, layer, batch_size

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        _find_layer(self._model, self._layer)
        refuse_if_most(
            some_references(samples),
            unreadable_to(self._model),
            f"The model {self._model} of the reward {self.name} cannot read the script of some references.",
            "Set its model to one that can, such as google-bert/bert-base-multilingual-cased.",
        )


class _Embedded(NamedTuple):
    vectors_TD: "Tensor"
    """Of length 1."""
    is_text_T: "Tensor"
    """False for `[CLS]` and its like, which may be matched but look for no match themselves."""


class _LoadedBertScore(Reward):
    def __init__(self, model: str, layer: int | None, device: str, batch_size: int) -> None:
        self.layer, self.batch_size = _find_layer(model, layer), batch_size

        from transformers import AutoModel

        from rl4text.rewards.builtin._pretrained import Pretrained

        self.pretrained = Pretrained(AutoModel, model, device, batch_size)
        # Without a space before it, these models' first word is another token.
        self.prefix = " " if self.pretrained.config.model_type in ("roberta", "gpt2") else ""

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        pairs = [(reply(c), references(c.sample)) for c in completions]
        texts = (text for said, truths in pairs if truths for text in (said, *truths))
        rows = {text: self._encode(text) for text in dict.fromkeys(texts) if text.strip()}
        rows = {text: row for text, row in rows.items() if 0 in row["special_tokens_mask"]}
        embedded = dict(zip(rows, self.pretrained.map(self._embed, list(rows.values())), strict=True))

        def best(said: str, truths: list[str]) -> Score:
            matches = [_match(embedded.get(said), embedded.get(truth)) for truth in truths]
            if not matches:
                return Score(None)
            f1, precision, recall = max(matches)
            return Score(f1, extras={"precision": precision, "recall": recall})

        return [best(*pair) for pair in pairs]

    def _encode(self, text: str) -> dict[str, list[int]]:
        return self.pretrained.tokenizer(
            self.prefix + text.strip(),
            truncation=True,
            max_length=self.pretrained.max_length,
            split_special_tokens=True,
            return_special_tokens_mask=True,
        )

    def _embed(self, inputs: dict[str, "Tensor"]) -> list[_Embedded]:
        is_text_BT = inputs.pop("special_tokens_mask") == 0
        states_BTD = self.pretrained.model(**inputs, output_hidden_states=True).hidden_states[self.layer].float()
        vectors_BTD = states_BTD / states_BTD.norm(dim=-1, keepdim=True)
        lengths = inputs["attention_mask"].sum(1).tolist()
        return [_Embedded(vectors_BTD[row, :length], is_text_BT[row, :length]) for row, length in enumerate(lengths)]


def _match(candidate: _Embedded | None, reference: _Embedded | None) -> tuple[float, float, float]:
    """F1, precision and recall. None stands for an empty text."""
    if candidate is None or reference is None:
        return 0.0, 0.0, 0.0
    cosines_CR = candidate.vectors_TD @ reference.vectors_TD.T
    precision = cosines_CR.amax(1)[candidate.is_text_T].mean().item()
    recall = cosines_CR.amax(0)[reference.is_text_T].mean().item()
    return (2 * precision * recall / (precision + recall) if precision * recall > 0 else 0.0), precision, recall


def _find_layer(model: str, layer: int | None) -> int:
    config = read_config(model)
    if config.get("is_encoder_decoder"):
        raise UsageError(f"The model {model} is an encoder-decoder, and bert_score takes an encoder such as BERT.")
    if layer is None:
        return BEST_LAYERS.get(model.rpartition("/")[2], -1)
    depth = config.get("num_hidden_layers") or config.get("n_layers")
    if depth and layer > depth:
        raise UsageError(f"layer is {layer}, and the model {model} has only {depth}.")
    return layer
