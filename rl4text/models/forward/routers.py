"""The load-balancing loss of a mixture of experts. B rows, L their tokens with the prompt, E experts."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rl4text.models.forward.segments import Segments
from rl4text.models.lm import LanguageModel
from rl4text.models.rollouts import Rollouts
from rl4text.support.settings import SettingError


def experts_per_token(config: Any) -> int:
    """Refuses a model whose routers transformers does not report."""
    text = config.get_text_config()
    count = getattr(text, "num_experts_per_tok", None)
    if config.is_encoder_decoder or not hasattr(text, "output_router_logits") or not isinstance(count, int):
        problem = f"needs a causal mixture of experts that returns router_logits, and {config.model_type} is none."
        raise SettingError(["algorithm", "router_loss_coef"], f"{{key}} {problem} Leave it out.")
    return count


def balance_loss(logits_BLE: Sequence[Tensor], mask_BL: Tensor, top_k: int) -> Tensor:
    """B, from each layer's logits: E times the sum over experts of their share of tokens times their mean probability.

    It is `top_k` where the load is even.
    """
    chosen, probabilities = [], []
    for layer_BLE in logits_BLE:
        probs_BLE = layer_BLE.float().softmax(2) * mask_BL[..., None]
        chosen_BLE = torch.zeros_like(probs_BLE).scatter_(2, probs_BLE.topk(top_k).indices, 1) * mask_BL[..., None]
        chosen.append(chosen_BLE.sum(1))
        probabilities.append(probs_BLE.sum(1))
    chosen_BE, probs_BE = (torch.stack(sums).mean(0) / mask_BL.sum(1, keepdim=True) for sums in (chosen, probabilities))
    return chosen_BE.shape[1] * (chosen_BE * probs_BE).sum(1)


class Routers:
    """Each row has a loss of its own, so the gradient does not depend on which rows share a micro-batch."""

    def __init__(self, model: LanguageModel) -> None:
        self.net, self.top_k = model.net, experts_per_token(model.net.config)
        # The rows stay whole, so that the routers' logits come by row.
        model.packs = model.trains_with_cache = model.replays = False
        model.takes_one_pass = True
        self._passes: list[Sequence[Tensor]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Around a micro-batch's forward pass and its `loss`."""

        def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"output_router_logits": torch.is_grad_enabled()}

        def keep(_: Any, __: Any, output: Any) -> None:
            if output.router_logits:
                self._passes.append(output.router_logits)

        try:
            with self.net.register_forward_pre_hook(ask, with_kwargs=True), self.net.register_forward_hook(keep):
                yield
        finally:
            self._passes.clear()

    def loss(self, rollouts: Rollouts) -> Tensor:
        """B: the mean over each row's segments. A segment's last token is never an input, and so is not routed."""
        segments = Segments.of(rollouts)
        logits_SLE = [layer.view(len(segments.rows), -1, layer.shape[-1]) for layer in self._passes[0]]
        device, ends = logits_SLE[0].device, [len(sequence) for sequence in segments.sequences()]
        mask_SL = torch.arange(logits_SLE[0].shape[1], device=device) < torch.tensor(ends, device=device)[:, None]
        loss_S, rows_S = balance_loss(logits_SLE, mask_SL, self.top_k), torch.tensor(segments.rows, device=device)
        return loss_S.new_zeros(len(rollouts)).scatter_reduce(0, rows_S, loss_S, "mean", include_self=False)
