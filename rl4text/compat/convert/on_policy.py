"""From `env`, and an `alg` that learns from rewards, to our sections."""

import math
from typing import Annotated, Literal

from pydantic import Field

from rl4text.compat.convert.base import Choice, Theirs, Tree, warn
from rl4text.compat.convert.generation import Generation
from rl4text.support.settings import Count, NonNegative, Positive, SettingError, Share, Whole

Side = Literal["left", "right"]


class EnvArgs(Theirs):
    harmless = ("context_start_token",)
    max_prompt_length: Count
    max_episode_length: Count
    terminate_on_eos: bool = False
    prompt_truncation_side: Side = "left"


class Env(Theirs):
    n_envs: Count = 1
    args: EnvArgs


class Args(Theirs):
    """Stable-Baselines3's arguments and defaults."""

    harmless = ("verbose", "device", "tensorboard_log")
    passed_on = "alg.args"
    n_steps: Count
    seed: Whole | None = None
    gamma: Share = 0.99
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive = 0.5

    def algorithm(self, episode_length: int, episodes: int) -> Tree:
        return self.model_dump(exclude={"n_steps", "seed", "batch_size"}, exclude_none=True)


class A2cArgs(Args):
    n_steps: Count = 5
    learning_rate: Positive = 7e-4
    gae_lambda: Share = 1.0
    normalize_advantage: bool = False


class PpoArgs(Args):
    n_steps: Count = 2048
    batch_size: Count = 64
    n_epochs: Count = 10
    learning_rate: Positive = 3e-4
    gae_lambda: Share = 0.95
    clip_range: Positive = 0.2
    clip_range_vf: Positive | None = None
    target_kl: Positive | None = None
    normalize_advantage: bool = True

    def algorithm(self, episode_length: int, episodes: int) -> Tree:
        minibatch_size = min(math.ceil(self.batch_size / episode_length), episodes)
        return super().algorithm(episode_length, episodes) | {"minibatch_size": minibatch_size}


class KlDiv(Theirs):
    passed_on = "alg.kl_div"
    coeff: NonNegative
    target_kl: Positive | None = None


class PolicyArgs(Theirs):
    harmless = ("apply_model_parallel", "prompt_truncation_side")
    model_name: str
    generation_kwargs: Generation = Generation()
    weight_decay: NonNegative = 1e-6
    mask_type: Literal["learned_top_k", "learned_top_p"] = "learned_top_k"
    top_mask: Positive | None = None
    min_tokens_to_keep: Count = 100
    target_update_iterations: Count = 1000

    def mask(self) -> Tree:
        """NLPO's keys. Ours tell top-k from top-p by the number's type."""
        by_count = self.mask_type == "learned_top_k"
        if self.top_mask is None or not (self.top_mask.is_integer() if by_count else self.top_mask <= 1):
            kind = "a number of tokens" if by_count else "a probability"
            key = ["alg", "policy", "args", "top_mask"]
            raise SettingError(key, f"{{key}} should be {kind}, as mask_type is {self.mask_type}.")
        return {
            "top_mask": int(self.top_mask) if by_count else self.top_mask,
            "min_tokens_to_keep": self.min_tokens_to_keep,
            "target_update_iterations": self.target_update_iterations,
        }


class Policy(Theirs):
    id: Annotated[str, Field(pattern="^(maskable_)?(causal|seq2seq)_lm_actor_critic_policy$")]
    args: PolicyArgs


ALGORITHMS: dict[str, type[Args]] = {"ppo": PpoArgs, "nlpo": PpoArgs, "a2c": A2cArgs}
REFUSED = {"trpo": "Use ppo, nlpo or a2c."}


class OnPolicy(Choice):
    kl_div: KlDiv
    policy: Policy

    def sections(self, env: Env) -> Tree:
        args = self.pick(ALGORITHMS, REFUSED, "alg").parse(self.args, "alg", "args")
        policy, length = self.policy.args, env.args.max_episode_length
        # Their sizes count tokens, and ours completions.
        episodes = math.ceil(env.n_envs * args.n_steps / length)

        algorithm = {"id": self.id, **args.algorithm(length, episodes), "weight_decay": policy.weight_decay}
        algorithm["kl_coef"] = self.kl_div.coeff
        if self.kl_div.target_kl and self.kl_div.coeff:
            algorithm["kl_target"] = self.kl_div.target_kl
        if self.id == "nlpo":
            algorithm |= policy.mask()
        if not env.args.terminate_on_eos:
            warn("env.args.terminate_on_eos is not true, which is ignored: in rl4text, EOS always ends an episode.")
        return {
            "model": {"name": policy.model_name, "critic": "separate"},
            "data": {"truncation_side": env.args.prompt_truncation_side},
            "env": {"n_envs": episodes, "max_prompt_length": env.args.max_prompt_length, "max_episode_length": length},
            "sampling": policy.generation_kwargs.sampling(length),
            "algorithm": algorithm,
            "run": {} if args.seed is None else {"seed": args.seed},
        }
