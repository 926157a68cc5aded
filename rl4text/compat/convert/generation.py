"""From `generation_kwargs` to `sampling`."""

from rl4text.compat.convert.base import Theirs, Tree, warn
from rl4text.support.settings import Count, Number, Positive, Share, Whole


class Generation(Theirs):
    """Arguments of transformers' `generate`, with the defaults that it had for RL4LMs."""

    passed_on = "generation_kwargs"
    do_sample: bool = False
    temperature: Positive = 1.0
    top_k: Whole | None = 50
    top_p: Share | None = None
    min_length: Whole | None = None
    max_new_tokens: Count | None = None
    num_beams: Count = 1
    length_penalty: Number = 1.0

    def sampling(self, limit: int, *, beams: bool = False) -> Tree:
        """Gives every key, so that evaluation inherits none from training. `limit` is the episode's, in tokens."""
        if self.max_new_tokens not in (None, limit):
            warn(f"generation_kwargs: max_new_tokens is left out, as env.max_episode_length ({limit}) is the limit.")
        sampling = {
            "temperature": self.temperature if self.do_sample else 0,
            "top_k": (self.top_k or None) if self.do_sample else None,
            "top_p": self.top_p if self.do_sample else None,
            "min_new_tokens": min(self.min_length or 0, limit),
        }
        if self.num_beams == 1:
            return sampling
        if not beams:
            warn("generation_kwargs: num_beams is left out of training, which has no beam search.")
            return sampling
        return sampling | {"num_beams": self.num_beams, "length_penalty": self.length_penalty}
