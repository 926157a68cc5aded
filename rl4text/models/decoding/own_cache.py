"""Rows that grow a token at a time. `hidden_BH` and `logits_BV` predict each one's next token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from rl4text.models.forward.inputs import Ids, distinct, image_inputs, pad, positions
from rl4text.models.forward.plain import PlainModel, encoded_rows
from rl4text.models.forward.shortcuts import preallocate

_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""What this version of transformers calls the KV cache."""


class CachedDecoding:
    """With the model's own KV cache. Rows with one prompt compute it once."""

    hidden_BH: Tensor
    logits_BV: Tensor

    def __init__(
        self,
        model: PlainModel,
        prompts: Sequence[Ids],
        *,
        into_head: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.model, self.into_head = model, into_head or last_state
        self.cache: Any = None
        if model.encoder_decoder:
            self.context = model.encode(prompts)
            self.feed(model.decoder_start(len(prompts)))
            return
        different, index_B = distinct(prompts, model.device)
        ids_UP, mask_UP = pad(different, "left", model.device)
        images = image_inputs(different, "left", model.device)
        self.context = {"attention_mask": mask_UP, "position_ids": positions(model.net, ids_UP, mask_UP, images)}
        self._run(input_ids=ids_UP, **images)
        self.keep(index_B)

    def feed(self, ids_BT: Tensor) -> Tensor:
        """Appends tokens, and returns the state after each."""
        if self.model.encoder_decoder:
            return self._run(decoder_input_ids=ids_BT)
        self._lengthen(torch.ones_like(ids_BT))
        return self._run(input_ids=ids_BT)

    def advance(self, tokens_B: Tensor) -> None:
        preallocate(self.cache)
        self.feed(tokens_B[:, None])

    def keep(self, rows: Tensor) -> None:
        """Drops, or repeats, rows."""
        self.cache.reorder_cache(rows)
        self.hidden_BH, self.logits_BV = self.hidden_BH.index_select(0, rows), self.logits_BV[rows]
        self.context["attention_mask"] = self.context["attention_mask"][rows]
        if self.model.encoder_decoder:
            self.context["encoder_outputs"] = encoded_rows(self.context["encoder_outputs"], rows)
        else:
            self.context["position_ids"] = self.context["position_ids"].index_select(-2, rows)

    def _lengthen(self, ones_BT: Tensor) -> None:
        self.context = {
            "attention_mask": torch.cat([self.context["attention_mask"], ones_BT], 1),
            "position_ids": self.context["position_ids"][..., -1:] + ones_BT.cumsum(1),
        }

    def _run(self, **inputs: Tensor) -> Tensor:
        hidden, output = self.model.run(
            self.into_head, **inputs, **self.context, **{_CACHE: self.cache}, use_cache=True
        )
        self.cache, self.hidden_BH, self.logits_BV = output[_CACHE], hidden[:, -1], output.logits.flatten(1)
        return hidden


class PlainDecoding:
    """For a model whose cache does not fit: every token costs a pass over the whole row."""

    def __init__(self, model: PlainModel, prompts: Sequence[Ids]) -> None:
        self.model, self.prompts = model, prompts
        self.tokens_BT = torch.zeros(len(prompts), 0, dtype=torch.long, device=model.device)
        self._predict()

    def advance(self, tokens_B: Tensor) -> None:
        self.tokens_BT = torch.cat([self.tokens_BT, tokens_B[:, None]], 1)
        self._predict()

    def keep(self, rows: Tensor) -> None:
        self.prompts, self.tokens_BT = [self.prompts[row] for row in rows.tolist()], self.tokens_BT[rows]

    def _predict(self) -> None:
        self.hidden_BH = self.model.hidden(self.prompts, nn.functional.pad(self.tokens_BT, (0, 1)))[:, -1]
        self.logits_BV = self.model.logits(self.hidden_BH)


def last_state(hidden_BTH: Tensor) -> Tensor:
    return hidden_BTH[:, -1:].contiguous()
