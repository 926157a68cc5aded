"""A user's script of many small runs, for test_torchrun.py to start under torchrun.

A launch takes seconds, so one makes all the runs. Each rank leaves what it saw in `<rank>.pt`.
"""

import contextlib
import io
import itertools
import os
import signal
from pathlib import Path
from unittest import mock

import torch
from stable_baselines3.common.callbacks import BaseCallback

import rl4text
from rl4text.algorithms.registry import BUILT_IN as ALGORITHMS
from rl4text.cli import main
from rl4text.models.model import Policy
from rl4text.parallel import shards
from tests import tiny

RANK = int(os.environ.get("RANK", 0))
ROWS = [{"prompt": prompt, "answer": f"good {prompt}"} for prompt in [*tiny.PROMPTS, "c", "d a"]]


def moody(prompt, completion):
    """Fails on most completions of two prompts, is flat on another, and elsewhere varies."""
    if prompt in ("b c", "c") and len(completion) % 3:
        raise ValueError("not today")
    return 0.0 if prompt == "d e f" else len(completion) % 5 + tiny.goodness(completion)


def above_the_rest(completions):
    return [len(text) - sum(map(len, completions)) / len(completions) for text in completions]


def constant(completion):
    return 1.0


def settings(id):
    if ALGORITHMS[id].learns_from == "pairs":
        pairs = [row | {"chosen": f" {row['answer']}", "rejected": " bad"} for row in ROWS]
        return {
            "algorithm": {"id": id, "minibatch_size": 6},
            "data": {"train": pairs, "eval": pairs[:5]},
            "rewards": [],
        }
    own = {"kl_coef": 0.1, "kl_target": 0.01, "ent_coef": 0.01} if id != "sft" else {}
    own |= {"group_size": 4} if "group_size" in ALGORITHMS[id].key_names() else {}
    own |= {"min_tokens_to_keep": 2, "top_mask": 0.7, "target_update_iterations": 1} if id == "nlpo" else {}
    own |= {"teacher": tiny.model(seed=1)} if id == "distill" else {}
    return {"algorithm": {"id": id, **own}}


GROUPS = {"id": "grpo", "group_size": 4}
CASES = {
    **{id: settings(id) for id in ALGORITHMS},
    "rows that need no gradient": {"algorithm": GROUPS | {"mask_unfinished": True, "micro_batch_size": 1}},
    "no gradient at all": {"algorithm": GROUPS | {"weight_decay": 0.5}, "rewards": [constant]},
    "one group": {"algorithm": GROUPS, "env": {"n_envs": 4}},
    "one row": {"algorithm": settings("nlpo")["algorithm"], "env": {"n_envs": 1}, "eval": {"limit": 1}},
    "separate critic": {"model": {"critic": "separate"}, "algorithm": {"n_epochs": 2, "target_kl": 1e-5}},
    "lora": {"model": {"lora": {"r": 2}}, "algorithm": GROUPS | {"kl_coef": 0.1}},
    "iteration scope": {"algorithm": GROUPS, "rewards": [moody, {"id": above_the_rest, "scope": "iteration"}]},
    "iteration scope, one group": {
        "algorithm": GROUPS,
        "env": {"n_envs": 4},
        "rewards": [{"id": above_the_rest, "scope": "iteration"}],
    },
    "group scope without groups": {"data": {"train": ROWS[:1]}, "rewards": [{"id": above_the_rest, "scope": "group"}]},
    "metrics": {"metrics": ["chrf", "length", "reference_perplexity"], "eval": {"n": 2}},
}


def config(model, output, /, **changes):
    """Three groups, so that two ranks have unequal shares. With Adam's usual epsilon, rounding would become steps."""
    base = {
        "model": {"name": model, "precision": "float32", "device": "cpu"},
        "data": {"train": ROWS, "eval": ROWS[:5], "ground_truth": "answer"},
        "rewards": [moody],
        "env": {"n_envs": 12, "n_workers": 0, "max_prompt_length": 6, "max_episode_length": 8},
        "algorithm": {"learning_rate": 1e-3, "adam_eps": 1e-3},
        "eval": {"allow_trained": True},
        "run": {"iterations": 2, "output": output, "max_failure_rate": 1, "tensorboard": False},
    }
    return base | {key: base.get(key, {}) | new if isinstance(new, dict) else new for key, new in changes.items()}


def gradients(config):
    """Trains, and returns what the optimiser was given at each of its steps."""
    seen, step = [], Policy.step

    def noting(policy, *arguments):
        seen.append({name: shards.whole(p.grad).clone() for name, p in policy.named_parameters() if p.grad is not None})
        return step(policy, *arguments)

    with mock.patch.object(Policy, "step", noting):
        rl4text.train(config)
    return seen


def ending(function, *arguments):
    try:
        function(*arguments)
    except BaseException as error:
        return type(error).__name__, str(error)
    return None


def loss_that(act, *, on_rank, in_update, n_epochs=1):
    """A GRPO whose loss, computed once a rank and update, first does something on one rank."""
    calls = itertools.count(1)

    def loss(rollouts, logp_BT):
        if next(calls) == in_update and on_rank == RANK:
            act()
        return -rollouts.advantages_BT * logp_BT

    return {"algorithm": GROUPS | {"loss": loss, "n_epochs": n_epochs}, "run": {"iterations": 5, "save_every": 1}}


def refuse():
    raise rl4text.UsageError("no such luck")


def interrupt():
    signal.raise_signal(signal.SIGTERM)


class StopInSecondIteration(BaseCallback):
    def _on_step(self):
        return self.model.learner.state.iterations < 1


def troubles():
    """Runs that end early. That each is followed by another shows that it left the ranks in step."""
    return {
        "mistake": loss_that(refuse, on_rank=1, in_update=3),
        "bug": loss_that(lambda: 1 / 0, on_rank=0, in_update=3),
        "signal to rank 0": loss_that(interrupt, on_rank=0, in_update=2),
        "signal to rank 1": loss_that(interrupt, on_rank=1, in_update=2),
        "signal between two steps": loss_that(interrupt, on_rank=1, in_update=4, n_epochs=2),
        "callback": {"run": {"iterations": 5, "callbacks": [StopInSecondIteration]}},
        "failures": {"rewards": [lambda prompt: 1 / (prompt != "a")], "run": {"max_failure_rate": 0.1}},
        "other samples": {"data": {"train": ROWS[RANK:]}},
        "other config": {"run": {"iterations": 2 + RANK}},
    }


def in_a_worker():
    """A reward that reports on the worker that it runs in."""

    def surroundings(completion):
        names = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"} & os.environ.keys()
        return {"score": 0, "names": sorted(names), "rank's pid": os.getppid(), "pid": os.getpid()}

    return {"rewards": [surroundings], "env": {"n_workers": 3}}


def weights_from_unlike_models(output):
    model = {"name": tiny.model(seed=RANK), "tokenizer": tiny.tokenizer()}
    loop = rl4text.train(config(None, output, model=model, **settings("nlpo"))).loop
    return [module.state_dict() for module in (loop.learner.policy, *loop.learner.passes.frozen.values())]


def own_loop(model, **keys):
    """Two steps, each from two calls of `backward`. Returns the scores, and the last rows' new log-probabilities."""
    algorithm, scores = GROUPS | {"learning_rate": 1e-2, "adam_eps": 1e-2, "kl_coef": 0.1}, []
    with rl4text.Learner({"name": model, "precision": "float32", **keys}, algorithm=algorithm) as learner:
        for rewards in [moody], [moody, {"id": above_the_rest, "scope": "iteration"}]:
            for prompts in ROWS[:3], ROWS[4:5]:
                rollouts = learner.score(learner.sample(prompts, max_new_tokens=5), rewards)
                scores.append([score.value for score in rollouts.scores])
                learner.backward(rollouts)
            learner.step()
        return scores, learner.logprobs(rollouts)


def run_all(model, folder):
    folder = Path(folder)
    seen = {name: gradients(config(model, folder / name, **changes)) for name, changes in CASES.items()}
    for name, changes in troubles().items():
        seen[name] = ending(rl4text.train, config(model, folder / name, **changes))
    seen["own loop"], seen["own sharded loop"] = own_loop(model), own_loop(model, shard=True)
    seen["taken folder"] = ending(rl4text.train, config(model, folder / "ppo"))
    seen["learn"] = ending(tiny.trainer().learn, 1)
    seen["unlike models"] = weights_from_unlike_models(folder / "unlike models")
    rl4text.train(config(model, folder / "workers", **in_a_worker()))
    still = {"id": "gspo", "group_size": 4, "learning_rate": 0, "minibatch_size": 6}
    rl4text.train(config(model, folder / "bfloat16", model={"precision": "bfloat16"}, algorithm=still))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["eval", str(folder / "metrics/config.yaml"), 'rewards=["length"]'])
    torch.save(seen | {"eval": output.getvalue()}, folder / f"{RANK}.pt")
