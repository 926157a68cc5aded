"""From `reward_fn` and `train_evaluation.metrics` to `rewards` and `metrics`."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import field_validator

from rl4text.compat.convert.base import Choice, Theirs, Tree, warn
from rl4text.support.settings import Share, Whole


def _entry(id: str, **args: Any) -> Tree:
    return {"id": id, "args": args} if args else {"id": id}


class Scorer(Theirs):
    """The arguments of a reward or a metric."""

    shaping_fn: Any = None

    @field_validator("shaping_fn")
    @classmethod
    def _refuse_shaping(cls, name: Any) -> None:
        if name is not None:
            raise ValueError(f"is {name}, and rl4text has no shaping functions. Remove it, and add a second reward")

    def entries(self, id: str) -> list[Tree]:
        """Our rewards or metrics for their `id`. Unless a subclass says otherwise, it is our id too."""
        return [_entry(id)]


class LearnedReward(Scorer):
    harmless = ("batch_size",)
    model_name: str
    label_ix: Whole
    include_prompt_for_eval: bool = True

    def entries(self, id: str) -> list[Tree]:
        args = {"model": self.model_name, "label": self.label_ix, "include_prompt": self.include_prompt_for_eval}
        return [{"id": "classifier", "name": id, "args": args}]


class RougeMetric(Scorer):
    use_single_ref: bool = True

    def entries(self, id: str) -> list[Tree]:
        return [self._rouge(kind) for kind in ("rouge1", "rouge2", "rougeL", "rougeLsum")]

    def _rouge(self, kind: str) -> Tree:
        id = "rl4text.compat.rouge:FirstReferenceRouge" if self.use_single_ref else "rouge"
        return _entry(id, rouge_type=kind, use_stemmer=True) | {"name": kind}


class Rouge(RougeMetric):
    rouge_type: Literal["rouge1", "rouge2", "rougeL", "rougeLsum"]

    def entries(self, id: str) -> list[Tree]:
        return [self._rouge(self.rouge_type)]


class RougeCombined(RougeMetric):
    def entries(self, id: str) -> list[Tree]:
        return [self._rouge(kind) | {"weight": 1 / 3} for kind in ("rouge1", "rouge2", "rougeL")]


class RougeLMax(Scorer):
    harmless = ("max_n", "apply_avg", "apply_best", "weight_factor", "length_limit", "length_limit_type")
    passed_on = "rouge_l_max"
    stemming: bool = True
    alpha: Share = 0.5
    limit_length: bool = False

    def entries(self, id: str) -> list[Tree]:
        if self.limit_length or self.alpha != 0.5:
            warn(f"{id}: limit_length and alpha are left out, so the score is the F1 of whole texts.")
        return [_entry("rouge", rouge_type="rougeL", use_stemmer=self.stemming) | {"name": id}]


class Bleu(Scorer):
    def entries(self, id: str) -> list[Tree]:
        return [_entry("bleu", tokenize="none")]


class SacreBleu(Scorer):
    passed_on = "sacre_bleu"
    tokenize: str = "13a"
    lowercase: bool = False

    def entries(self, id: str) -> list[Tree]:
        return [_entry("bleu", tokenize=self.tokenize, lowercase=self.lowercase) | {"name": id}]


class BertScore(Scorer):
    language: str = "en"

    def entries(self, id: str) -> list[Tree]:
        model = "FacebookAI/roberta-large" if self.language == "en" else "google-bert/bert-base-multilingual-cased"
        return [_entry(id, model=model)]


class Bleurt(Scorer):
    checkpoint: str | None = None
    config_name: str | None = None

    def entries(self, id: str) -> list[Tree]:
        checkpoint = self.checkpoint or self.config_name or "bleurt-base-128"
        if re.fullmatch(r"bleurt-(tiny|base|large)-(128|512)", checkpoint):
            checkpoint = f"hf:Elron/{checkpoint}"
            warn(f"bleurt: {checkpoint} is a third party's PyTorch port. For Google's own files, give their folder.")
        return [_entry(id, checkpoint=checkpoint)]


class IncreasingNumbers(Scorer):
    min_tokens: Whole

    def entries(self, id: str) -> list[Tree]:
        return [_entry("rl4text.compat.rewards:increasing_numbers", min_tokens=self.min_tokens)]


class Dates(Scorer):
    def entries(self, id: str) -> list[Tree]:
        return [_entry("rl4text.compat.rewards:sentences_with_dates")]


class Diversity(Scorer):
    harmless = ("window_size",)


class Perplexity(Scorer):
    harmless = ("tokenizer_id", "stride", "model_type", "use_text_from_meta_data")

    def entries(self, id: str) -> list[Tree]:
        return [_entry("reference_perplexity")]


_BOTH: dict[str, type[Scorer]] = {
    "bert_score": BertScore,
    "bleu": Bleu,
    "bleurt": Bleurt,
    "chrf": Scorer,
    "increasing_numbers": IncreasingNumbers,
    "learned_reward": LearnedReward,
    "meteor": Scorer,
    "rouge_l_max": RougeLMax,
    "sacre_bleu": SacreBleu,
    "ter": Scorer,
}
REWARDS: dict[str, type[Scorer]] = _BOTH | {
    "rouge": Rouge,
    "rouge_combined": RougeCombined,
    "sentences_with_dates": Dates,
}
METRICS: dict[str, type[Scorer]] = _BOTH | {
    "causal_perplexity": Perplexity,
    "cider": Scorer,
    "dates": Dates,
    "diversity": Diversity,
    "rouge": RougeMetric,
}
REFUSED = dict.fromkeys(
    ["common_gen_preference_model", "common_gen_repeat_penalty", "intent_accuracy", "parent", "spider"],
    "Put the reward's class in a file of your own, and give file.py:Class as the id.",
)


def convert_reward(reward: Choice) -> list[Tree]:
    if ":" in reward.id:
        return [_entry(reward.id, **reward.args or {})]
    return reward.pick(REWARDS, REFUSED, "reward_fn").parse(reward.args, "reward_fn", "args").entries(reward.id)


def convert_metrics(metrics: Sequence[Choice]) -> list[Tree]:
    entries: list[Tree] = []
    for position, metric in enumerate(metrics):
        if metric.id not in METRICS:
            warn(f"The metric {metric.id} is left out, as rl4text lacks it.")
        elif metric not in metrics[:position]:
            scorer = METRICS[metric.id].parse(metric.args, "train_evaluation", "metrics", position, "args")
            repeats = sum(earlier.id == metric.id for earlier in metrics[:position])
            for entry in scorer.entries(metric.id):
                entries.append(entry | {"name": f"{entry.get('name', metric.id)}_{repeats + 1}"} if repeats else entry)
    return entries
