"""A model to distil from, and a student's divergence from it, in memory that does not depend on the vocabulary."""

from typing import Any

import torch
from torch import Tensor

from rl4text.models import sharded
from rl4text.models.forward import logprobs
from rl4text.models.forward.segments import trained_states
from rl4text.models.model import Model, Outputs, Policy
from rl4text.models.rollouts import Rollouts
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_config, load_tokenizer, room_after
from rl4text.models.weights.load import load_model
from rl4text.support.settings import SettingError

_KEY = ("algorithm", "teacher")


class Teacher(Model):
    """It is loaded by its name again on resume, so no checkpoint holds it."""

    def __init__(self, settings: ModelSettings, student: Policy) -> None:
        limits = student.max_prompt_length, student.max_episode_length
        check_teacher(settings, student.lm.net.config, student.tokenizer, limits)
        if settings.precision == "auto":
            settings = settings.model_copy(update={"precision": student.settings.precision})
        settings = settings.model_copy(update={"shard": student.lm.is_sharded and not sharded.obstacle(settings)})
        super().__init__(load_model(settings, student.lm.device, trained=False))
        if self.lm.vocabulary_size < student.vocabulary.size:
            sizes = f"{self.lm.vocabulary_size} tokens, and the student's {student.vocabulary.size}"
            raise SettingError(_KEY, f"{{key}} has another vocabulary: {sizes}.")

    def compare(self, student: Model, rollouts: Rollouts, temperature: float) -> tuple[Outputs, Tensor]:
        """The student's outputs for a micro-batch, and BT: KL(student ‖ teacher) over the whole vocabulary."""
        places = rollouts.trained_BT.nonzero(as_tuple=True)

        def in_chunks() -> Tensor:
            with torch.no_grad():
                taught_NH = trained_states(self.lm, rollouts)
            states = (student.lm, trained_states(student.lm, rollouts)), (self.lm, taught_NH)
            return logprobs.reduce_logits(_compared, states, [rollouts.token_ids_BT[places]], temperature)

        found_N3 = student.lm(lambda: self.lm(in_chunks))
        logp_BT, entropy_BT, kl_BT = (
            found_N3.new_zeros(*rollouts.trained_BT.shape, 3).index_put(places, found_N3).unbind(2)
        )
        return Outputs(logp_BT, entropy_BT, torch.zeros_like(logp_BT)), kl_BT


def _compared(temperature: float, own_NV: Tensor, taught_NV: Tensor, tokens_N: Tensor) -> Tensor:
    """N3: the student's log-probability of each token, its entropy, and its divergence from the teacher."""
    # Models of one family pad their output layers to different sizes, with tokens that never occur.
    n_shared = min(own_NV.shape[1], taught_NV.shape[1])
    taught_NV = logprobs.log_distribution(taught_NV[:, :n_shared], temperature)
    logp_NV = logprobs.log_distribution(own_NV, temperature)
    shared_NV = logp_NV if logp_NV.shape[1] == n_shared else logp_NV[:, :n_shared].log_softmax(1)
    kl_N = (shared_NV.exp() * (shared_NV - taught_NV)).sum(1)
    return torch.stack([logprobs.at_tokens(logp_NV, tokens_N), logprobs.entropy(logp_NV), kl_N], 1)


def check_teacher(settings: ModelSettings, student_config: Any, tokenizer: Any, limits: tuple[int, int]) -> None:
    """Before any weights load. The teacher reads the student's token ids, so each must mean the same to both."""
    config, own = load_config(settings), load_tokenizer(settings)
    if config.is_encoder_decoder != student_config.is_encoder_decoder:
        raise SettingError(_KEY, "{key} and the student should both be causal, or both be encoder-decoder models.")
    if own is not None and tokenizer is not None:
        ours, theirs = tokenizer.get_vocab(), own.get_vocab()
        if differing := {token for token, _ in ours.items() ^ theirs.items()}:
            problem = f"{len(differing)} tokens, such as {min(differing)!r}, do not have the same id in the student's"
            raise SettingError(_KEY, f"{{key}} has another vocabulary: {problem}. Use a model of the same family.")
    if (room := room_after(config, limits[0])) is not None and room < limits[1]:
        raise SettingError(_KEY, f"{{key}} has too short a context for the {sum(limits)} tokens of an episode.")
