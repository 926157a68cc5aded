"""A frozen Hugging Face model with its tokenizer. Importing this loads torch, so only workers do."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer
from transformers.utils import logging

from rl4text.errors import UsageError
from rl4text.models.weights.devices import choose_device
from rl4text.support.settings import SettingError
from rl4text.workers.threads import threads_in_foreign_worker

Row = Mapping[str, Sequence[int]]
"""One text as a model's inputs: `input_ids`, `attention_mask` and perhaps `token_type_ids`."""
Result = TypeVar("Result")

SEES_PADDING = {"canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "xlnet", "yoso"}
"""Architectures that pool, convolve or summarise past the attention mask."""


class Pretrained:
    def __init__(self, auto_class: Any, name: str, device: str, batch_size: int, max_length: int | None = None) -> None:
        if threads := threads_in_foreign_worker():
            torch.set_num_threads(threads)
        try:
            self.device = choose_device(device)
        except SettingError as error:  # The key at fault is the reward's, not the policy's.
            raise SettingError(["device"], error.problem) from None
        self.model = _load_weights(auto_class, name, self.device)
        self.config = self.model.config.get_text_config()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.batch_size = 1 if self.config.model_type in SEES_PADDING else batch_size
        limits = (max_length, self.tokenizer.model_max_length, self._positions(), sys.maxsize)
        self.max_length = min(filter(None, limits))

    def text_ids(self, text: str) -> list[int]:
        """The tokens of `text` alone, uncut. What looks like a control token is read as text."""
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def map(self, forward: Callable[[dict[str, Tensor]], Sequence[Result]], rows: Sequence[Row]) -> list[Result]:
        """`forward`'s result for each row, in order. It sees batches of like lengths, padded on the right."""
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]["input_ids"]))
        results: dict[int, Result] = {}
        with torch.inference_mode():
            for start in range(0, len(order), self.batch_size):
                batch = order[start : start + self.batch_size]
                results.update(zip(batch, forward(self._pad([rows[index] for index in batch])), strict=True))
        return [results[index] for index in range(len(rows))]

    def _pad(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        def column(key: str) -> Tensor:
            filler = (getattr(self.config, "pad_token_id", None) or 0) if key == "input_ids" else 0
            return pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True, padding_value=filler)

        return {key: column(key).to(self.device) for key in rows[0]}

    def _positions(self) -> int | None:
        positions = getattr(self.config, "max_position_embeddings", None) or 0
        # RoBERTa and its kin number their positions from after the padding id.
        offset = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None)
        return positions - (0 if offset is None else offset + 1) if positions > 0 else None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Each worker would draw its own bar and report over the run's."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    downloads_had_bars = not are_progress_bars_disabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()  # The hub's too.
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
        elif downloads_had_bars:
            enable_progress_bars()


def _load_weights(auto_class: Any, name: str, device: torch.device) -> Any:
    dtype = torch.float32 if device.type == "cpu" else "auto"
    with _quietly():
        model, report = auto_class.from_pretrained(name, dtype=dtype, output_loading_info=True)
    # A bare encoder's pooler is often left out of its checkpoint, and nothing here reads it.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UsageError(f"The model {name} has no weights for {missing[0]}, so its scores would be random.")
    return model.to(device).eval()
