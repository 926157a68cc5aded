"""A whole config."""

from collections.abc import Mapping
from typing import Any

from rl4text.compat.convert.base import Choice, Theirs, Tree
from rl4text.compat.convert.data import read_pool
from rl4text.compat.convert.generation import Generation
from rl4text.compat.convert.on_policy import Env, OnPolicy, Side
from rl4text.compat.convert.scorers import convert_metrics, convert_reward
from rl4text.compat.convert.supervised import Supervised
from rl4text.support.settings import Count

_OUR_SECTIONS = ("model", "data", "rewards", "env", "sampling", "algorithm", "metrics", "eval", "run")


class Tokenizer(Theirs):
    harmless = ("padding_side", "pad_token_as_eos_token")
    model_name: str
    truncation_side: Side = "left"
    max_length: Count = 512


class Evaluation(Theirs):
    harmless = ("eval_batch_size",)
    metrics: list[Choice] | None = None
    generation_kwargs: Generation | None = None


class TrainEvaluation(Evaluation):
    n_iters: Count
    eval_every: Count | None = None
    save_every: Count = 20


class Experiment(Theirs):
    tokenizer: Tokenizer
    datapool: Choice
    train_evaluation: Evaluation

    def sections(self) -> Tree:
        """All but what comes from the tokenizer, the pool and the metrics."""
        raise NotImplementedError


class OnPolicyExperiment(Experiment):
    reward_fn: Choice
    env: Env
    alg: OnPolicy
    train_evaluation: TrainEvaluation

    def sections(self) -> Tree:
        sections, schedule = self.alg.sections(self.env), self.train_evaluation
        sections["rewards"] = convert_reward(self.reward_fn)
        sections["run"]["iterations"] = schedule.n_iters
        sections["run"] |= schedule.model_dump(include={"eval_every", "save_every"}, exclude_none=True)
        generation = schedule.generation_kwargs or self.alg.policy.args.generation_kwargs
        return sections | {"eval": {"sampling": generation.sampling(self.env.args.max_episode_length, beams=True)}}


class SupervisedExperiment(Experiment):
    harmless = ("reward_fn", "env")
    alg: Supervised

    def sections(self) -> Tree:
        return self.alg.sections(self.tokenizer.max_length, self.tokenizer.truncation_side)


def is_rl4lms(tree: Any) -> bool:
    """Whether a parsed config is RL4LMs'. It takes two of its sections, as one may be a slip in a config of ours."""
    return isinstance(tree, Mapping) and len(tree.keys() & {"datapool", "reward_fn", "alg", "train_evaluation"}) >= 2


def convert(tree: Tree) -> Tree:
    """Our config for RL4LMs' `tree`. Warns of what is left out, and refuses with a `SettingError` at their key."""
    alg = tree.get("alg")
    supervised = isinstance(alg, Mapping) and alg.get("id") == "supervised"
    theirs = (SupervisedExperiment if supervised else OnPolicyExperiment).parse(tree)
    pool = read_pool(theirs.datapool)

    ours = theirs.sections()
    if theirs.tokenizer.model_name != ours["model"]["name"]:
        ours["model"]["tokenizer"] = theirs.tokenizer.model_name
    ours["data"] = pool.data() | ours["data"] | {"chat": False}  # RL4LMs applies no chat template.
    ours["metrics"] = convert_metrics(theirs.train_evaluation.metrics or [])
    ours["run"] = pool.run() | ours["run"]
    return {section: ours[section] for section in _OUR_SECTIONS if ours.get(section)}
