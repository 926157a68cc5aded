"""Configs in RL4LMs' format, for the tests to vary."""

import copy

from rl4text.compat.convert import convert
from rl4text.experiment.config.schema import Config

PPO = {
    "tokenizer": {"model_name": "gpt2", "padding_side": "left", "pad_token_as_eos_token": True},
    "reward_fn": {"id": "increasing_numbers", "args": {"min_tokens": 20}},
    "datapool": {"id": "dummy_pool", "args": {"n_samples": 3, "prompt": "Count:"}},
    "env": {"n_envs": 10, "args": {"max_prompt_length": 64, "max_episode_length": 48, "terminate_on_eos": True}},
    "alg": {
        "id": "ppo",
        "args": {"n_steps": 128, "batch_size": 64, "verbose": 1, "learning_rate": 1e-6, "n_epochs": 5},
        "kl_div": {"coeff": 0.1, "target_kl": 0.5},
        "policy": {
            "id": "causal_lm_actor_critic_policy",
            "args": {"model_name": "gpt2", "apply_model_parallel": True, "generation_kwargs": {"do_sample": True}},
        },
    },
    "train_evaluation": {"eval_batch_size": 256, "n_iters": 50, "eval_every": 10, "save_every": 5},
}

SUPERVISED = {
    "tokenizer": {"model_name": "t5-base", "truncation_side": "right", "max_length": 100},
    "datapool": {"id": "commongen"},
    "alg": {
        "id": "supervised",
        "model_type": "seq2seq",
        "model_name": "t5-small",
        "training_args": {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2, "num_train_epochs": 2},
        "generation_kwargs": {"num_beams": 5, "max_new_tokens": 20, "post_processing_fn": None},
    },
    "train_evaluation": {"eval_batch_size": 100, "metrics": [{"id": "rouge"}]},
}


def changed(changes, base=PPO):
    """`base` with new values at some dotted keys."""
    tree = copy.deepcopy(base)
    for dotted, value in changes.items():
        *parents, last = dotted.split(".")
        section = tree
        for parent in parents:
            section = section[parent]
        section[last] = value
    return tree


def converted(changes, base=PPO):
    """The changed config in our form, which must be valid."""
    tree = convert(changed(changes, base))
    Config.parse(tree)
    return tree
