"""BLEURT's two published forms. Each imports its framework only when it is built."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from rl4text.errors import UsageError
from rl4text.rewards.builtin._bleurt_pairs import PairEncoder
from rl4text.support.environ import own_gpu
from rl4text.support.imports import require
from rl4text.workers.threads import threads_in_foreign_worker

Pair = tuple[str, str]
"""A reference and a candidate."""

SIGNATURE = {"input_ids": "input_ids", "input_mask": "attention_mask", "segment_ids": "token_type_ids"}
"""A SavedModel's inputs, and Hugging Face's name for each."""


class BleurtConfig(BaseModel):
    """What scoring needs of `bleurt_config.json`."""

    max_seq_length: int
    vocab_file: str | None = None
    do_lower_case: bool | None = None
    sp_model: str | None = None
    dynamic_seq_length: bool | None = None

    @property
    def tokenizer_file(self) -> str:
        return self.vocab_file or f"{self.sp_model}.model"


def check_saved_model(folder: Path) -> BleurtConfig:
    """The config of one of Google's checkpoints, if all that it needs is there."""

    def need(name: str) -> Path:
        if not (folder / name).exists():
            raise UsageError(f"The BLEURT checkpoint {folder} has no {name}. Unzip the whole of it again.")
        return folder / name

    file = need("bleurt_config.json")
    try:
        config = BleurtConfig.model_validate_json(file.read_bytes())
    except ValidationError as error:
        details = error.errors()[0]
        raise UsageError(": ".join(map(str, [file, *details["loc"], details["msg"]]))) from None
    if not (config.vocab_file or config.sp_model):
        raise UsageError(f"{file} names neither a vocab_file nor an sp_model.")
    need(config.tokenizer_file)
    need("variables")
    require("tensorflow", "bleurt")
    if not config.vocab_file:
        require("sentencepiece", "bleurt")
    return config


class SavedModel:
    """One of Google's checkpoints, on TensorFlow."""

    def __init__(self, folder: Path, max_length: int | None, device: str, batch_size: int) -> None:
        self.config, self.batch_size = check_saved_model(folder), batch_size
        self.max_length = min(filter(None, (max_length, self.config.max_seq_length)))
        if self.config.vocab_file:
            self.encoder = PairEncoder.wordpiece(folder / self.config.tokenizer_file, bool(self.config.do_lower_case))
        else:
            self.encoder = PairEncoder.sentencepiece(folder / self.config.tokenizer_file)
        self.device = _tensorflow_device(device)
        with _tensorflow().device(self.device):
            self.model = _tensorflow().saved_model.load(str(folder))

    def score(self, pairs: Sequence[Pair]) -> list[float]:
        starts = range(0, len(pairs), self.batch_size)
        return [score for start in starts for score in self._score_batch(pairs[start : start + self.batch_size])]

    def _score_batch(self, pairs: Sequence[Pair]) -> list[float]:
        tf = _tensorflow()
        rows = [self.encoder.encode(*pair, self.max_length) for pair in pairs]
        longest = max(len(row["input_ids"]) for row in rows)
        width = longest if self.config.dynamic_seq_length else self.config.max_seq_length
        with tf.device(self.device):
            inputs = {
                name: tf.constant([row[key] + [0] * (width - len(row[key])) for row in rows], tf.int64)
                for name, key in SIGNATURE.items()
            }
            return np.ravel(self.model.signatures["serving_default"](**inputs)["predictions"]).tolist()


class TorchModel:
    """A `BertForSequenceClassification`."""

    def __init__(self, name: str, max_length: int | None, device: str, batch_size: int) -> None:
        from transformers import AutoModelForSequenceClassification

        from rl4text.rewards.builtin._pretrained import Pretrained

        self.pretrained = Pretrained(AutoModelForSequenceClassification, name, device, batch_size, max_length)
        tokenizer = self.pretrained.tokenizer
        self.encoder = PairEncoder(self.pretrained.text_ids, tokenizer.cls_token_id, tokenizer.sep_token_id)

    def score(self, pairs: Sequence[Pair]) -> list[float]:
        rows = [self.encoder.encode(*pair, self.pretrained.max_length) for pair in pairs]
        return self.pretrained.map(lambda inputs: self.pretrained.model(**inputs).logits[:, 0].tolist(), rows)


@functools.cache
def _tensorflow() -> Any:
    """TensorFlow, set to share the machine: by itself it takes every core and all GPU memory."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # It logs an error wherever there is no GPU.
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # The user's code has already started it, and its settings stand.
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
        if threads := threads_in_foreign_worker():
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(threads)
    return tf


def _tensorflow_device(name: str) -> str:
    gpus = _tensorflow().config.get_visible_devices("GPU")
    if name == "cpu" or (name == "auto" and not gpus):
        return "/CPU:0"
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cuda") or int(index or 0) >= len(gpus):
        raise UsageError(f"device is {name}, which TensorFlow does not find on this machine.")
    return f"/GPU:{index or own_gpu(len(gpus)) or 0}"
