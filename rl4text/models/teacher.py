"""A model to distil from, and a student's divergence from it, in memory that does not depend on the vocabulary."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rl4text.models import logprobs, sharded
from rl4text.models.lm import LanguageModel
from rl4text.models.load import load_model
from rl4text.models.model import Model, Outputs, Policy
from rl4text.models.rollouts import Rollouts
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_config, load_tokenizer, room_after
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
        # Models of one family pad their output layers to different sizes, with tokens that never occur.
        n_shared = min(student.lm.vocabulary_size, self.lm.vocabulary_size)

        def states_of(lm: LanguageModel) -> Tensor:
            return lm.hidden(rollouts.prompt_ids, rollouts.token_ids_BT, rollouts.length_B.tolist())[places]

        def chunk(own_NH: Tensor, taught_NH: Tensor, tokens_N: Tensor) -> Tensor:
            with torch.no_grad():
                taught_NV = logprobs.log_distribution(self.lm.logits(taught_NH)[:, :n_shared], temperature)
            logp_NV = logprobs.log_distribution(student.lm.logits(own_NH), temperature)
            shared_NV = logp_NV if logp_NV.shape[1] == n_shared else logp_NV[:, :n_shared].log_softmax(1)
            kl_N = (shared_NV.exp() * (shared_NV - taught_NV)).sum(1)
            return torch.stack([logp_NV.gather(1, tokens_N[:, None])[:, 0], logprobs.entropy(logp_NV), kl_N], 1)

        def in_chunks() -> Tensor:
            with torch.no_grad():
                taught_NH = states_of(self.lm)
            size = max(1, logprobs.LOGITS_AT_ONCE // 4 // n_shared)  # A chunk holds several arrays of that size.
            columns = states_of(student.lm), taught_NH, rollouts.token_ids_BT[places]
            parts = zip(*(column.split(size) for column in columns), strict=True)
            return torch.cat([checkpoint(chunk, *part, use_reentrant=False) for part in parts])

        found_N3 = student.lm(lambda: self.lm(in_chunks))
        logp_BT, entropy_BT, kl_BT = (
            found_N3.new_zeros(*rollouts.trained_BT.shape, 3).index_put(places, found_N3).unbind(2)
        )
        return Outputs(logp_BT, entropy_BT, torch.zeros_like(logp_BT)), kl_BT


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
