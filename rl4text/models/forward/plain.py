"""Any Hugging Face language model as two steps: tokens to hidden states, and hidden states to logits.

Shapes: B rows, U distinct prompts, P prompt tokens, T completion tokens, N tokens of any rows, H hidden, V vocabulary.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from rl4text.data.encoding.images import Pictured, followed_by
from rl4text.errors import UsageError
from rl4text.models.forward.heads import scaled, scaling_of
from rl4text.models.forward.inputs import Ids, distinct, image_inputs, pad
from rl4text.models.memory.checkpointing import Checkpointing, CheckpointingRule, Context, checkpointed

_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
"""A config may ask for them in every pass. They take memory, and the router's loss fails with a KV cache."""


class PlainModel(nn.Module):
    """The model's own forward pass over whole rows, which every shortcut must agree with. Dropout is always off."""

    def __init__(self, net: Any, *, bfloat16: bool = False) -> None:
        super().__init__()
        self.net, self.checkpointing = net, CheckpointingRule([Checkpointing.OFF])
        self.can_tile = False
        """Whether its MLPs give the same results in tiles. `LanguageModel` tries that."""
        if net.get_output_embeddings() is None:
            raise UsageError(f"{self.name} has no language-model head, so it cannot write text.")
        self.encoder_decoder: bool = net.config.is_encoder_decoder
        self.vocabulary_size, self.hidden_size = net.get_output_embeddings().weight.shape
        ids = [getattr(net.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        self.image_ids: list[int] = [id for id in ids if id is not None and id < self.vocabulary_size]
        """Tokens that stand for pixels."""
        configs = net.config, net.config.get_text_config()
        self._unwanted = {key: False for key in _EXTRA_OUTPUTS if any(getattr(c, key, False) for c in configs)}
        self.autocasts = bfloat16
        self.scaling: dict[str, float] | None = None
        """What follows the output layer, if that is known."""
        self.eval()
        with torch.no_grad(), self.autocast():
            self.scaling = next(filter(self._gives_the_logits, [{}, scaling_of(net.config)]), None)

    @property
    def bare_head(self) -> bool:
        """Whether the output layer's results are the logits."""
        return self.scaling == {}

    @property
    def name(self) -> str:
        """The name of its class in transformers."""
        return type(self.net.get_base_model() if self.has_adapter else self.net).__name__

    @property
    def device(self) -> torch.device:
        return self.net.device

    @property
    def dtype(self) -> torch.dtype:
        """The type in which its matrix products are computed."""
        return torch.bfloat16 if self.autocasts else self.net.get_output_embeddings().weight.dtype

    @property
    def precise(self) -> bool:
        """Whether a row's results are the same, to float32's precision, in any batch and by any path."""
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return not (self.autocasts or tf32) and all(weight.dtype == torch.float32 for weight in self.parameters())

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.net, "merge_and_unload")

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def autocast(self) -> Context:
        """Nested calls share the outermost one's bfloat16 copies of the weights."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.autocasts else contextlib.nullcontext()

    def hidden(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        """Returns BTH: the state from which each token is predicted."""
        kind = self.checkpointing.for_pass(len(prompts) * (max(map(len, prompts)) + tokens_BT.shape[1]))
        with checkpointed(self.net, kind, contextlib.nullcontext, can_tile=self.can_tile):
            if not self.encoder_decoder:
                return self._hidden_of_whole_rows(prompts, tokens_BT)
            decoder_ids = torch.cat([self.decoder_start(len(prompts)), tokens_BT[:, :-1]], 1)
            hidden, _ = self.run(no_states, **self.encode(prompts), decoder_input_ids=decoder_ids, use_cache=False)
            return hidden[:, -tokens_BT.shape[1] :]

    def logits(self, hidden_NH: Tensor) -> Tensor:
        """Returns NV, in float32."""
        return self.narrow_logits(hidden_NH).float()

    def narrow_logits(self, hidden_NH: Tensor) -> Tensor:
        """Returns NV, in the precision of the output layer."""
        if self.scaling is not None:
            with self.autocast():
                return scaled(self.net.get_output_embeddings()(hidden_NH), self.scaling)
        # The model's own code changes its logits, after a pass over one dummy token.
        dummy = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        inputs = {
            "input_ids": dummy,
            "attention_mask": torch.ones_like(dummy),
            **({"decoder_input_ids": dummy} if self.encoder_decoder else {}),
        }
        return self.run(lambda _: hidden_NH[None], **inputs, use_cache=False)[1].logits[0]

    def run(self, into_head: Callable[[Tensor], Tensor], **inputs: Any) -> tuple[Tensor, Any]:
        """Returns the last hidden states and the model's output. The output layer gets `into_head` of those states."""
        seen = []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            seen.append(args[0])
            return (into_head(args[0]),)

        with self.net.get_output_embeddings().register_forward_pre_hook(intercept), self.autocast():
            output = self.net(**inputs, **self._unwanted)
        return seen[0], output

    def encode(self, prompts: Sequence[Ids]) -> dict[str, Any]:
        """An encoder-decoder's arguments for these prompts."""
        if any(isinstance(prompt, Pictured) for prompt in prompts):
            raise UsageError("A sample has images, which an encoder-decoder model cannot have. Use a causal model.")
        different, index_B = distinct(prompts, self.device)
        ids, mask = pad(different, "right", self.device)
        with self.autocast():
            encoded = self.net.get_encoder()(input_ids=ids, attention_mask=mask)
        return {"encoder_outputs": encoded_rows(encoded, index_B), "attention_mask": mask[index_B]}

    def decoder_start(self, rows: int) -> Tensor:
        """What comes before the first token. BART has a BOS there too."""
        config = self.net.generation_config
        starts = (config.decoder_start_token_id, config.bos_token_id, config.pad_token_id, 0)
        ids = [next(id for id in starts if id is not None), config.forced_bos_token_id]
        return torch.tensor([id for id in ids if id is not None], device=self.device).expand(rows, -1)

    def _hidden_of_whole_rows(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        """Padding is on the right, where no causal model can see it."""
        rows = list(map(followed_by, prompts, tokens_BT[:, :-1].tolist()))
        ids, _ = pad(rows, "right", self.device)
        images = image_inputs(rows, "right", self.device)
        hidden, _ = self.run(no_states, input_ids=ids, attention_mask=torch.ones_like(ids), **images, use_cache=False)
        first_B = torch.tensor([len(prompt) - 1 for prompt in prompts], device=self.device)
        positions_BT = first_B[:, None] + torch.arange(tokens_BT.shape[1], device=self.device)
        return hidden.take_along_dim(positions_BT[..., None], 1)

    def _gives_the_logits(self, scaling: dict[str, float]) -> bool:
        """Tries states of three sizes, as only large ones show a cap, and only small ones a scale under it."""
        head, sizes_N1 = self.net.get_output_embeddings(), torch.tensor([[1], [30], [1000]])
        hidden_NH = (sizes_N1 * torch.arange(3 * self.hidden_size).sin().view(3, -1)).to(head.weight)
        return torch.equal(self.logits(hidden_NH), scaled(head(hidden_NH[None])[0], scaling).float())


def encoded_rows(encoded: Any, rows: Tensor) -> Any:
    """These rows of an encoder's output. It keeps its class, as a mixture of experts reads fields of its own."""
    return type(encoded)(last_hidden_state=encoded.last_hidden_state.index_select(0, rows))


def no_states(hidden_BTH: Tensor) -> Tensor:
    """For `run`, where only the hidden states are wanted, so that the output layer computes nothing."""
    return hidden_BTH[:, :0]
