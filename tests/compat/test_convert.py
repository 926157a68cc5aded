import copy
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from rl4text.compat.convert import convert, is_rl4lms
from rl4text.support.settings import SettingError
from tests.compat.configs import PPO, SUPERVISED, changed, converted

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GENERATION = "alg.policy.args.generation_kwargs"


def test_their_configs_are_told_from_ours():
    assert is_rl4lms(PPO)
    assert is_rl4lms(SUPERVISED)
    assert not is_rl4lms(convert(PPO))
    assert not is_rl4lms({"model": "gpt2", "alg": {"id": "ppo"}})


def test_the_given_tree_is_left_alone():
    tree = copy.deepcopy(PPO)
    convert(tree)
    assert tree == PPO


def test_sizes_in_tokens_become_sizes_in_completions():
    ours = converted({})
    # 10 x 128 tokens are 26.7 episodes of 48, and 64 tokens are 1.3.
    assert ours["env"] == {"n_envs": 27, "max_prompt_length": 64, "max_episode_length": 48}
    assert ours["algorithm"]["minibatch_size"] == 2
    assert ours["run"] == {"iterations": 50, "eval_every": 10, "save_every": 5}


def test_a_minibatch_is_at_most_the_iteration():
    assert converted({"alg.args.batch_size": 5000})["algorithm"]["minibatch_size"] == 27


def test_their_defaults_hold_where_ours_differ():
    ours = converted({})
    assert ours["model"] == {"name": "gpt2", "critic": "separate"}
    assert ours["sampling"]["top_k"] == 50
    assert ours["algorithm"].items() >= {"gamma": 0.99, "gae_lambda": 0.95, "kl_coef": 0.1, "kl_target": 0.5}.items()


def test_the_two_target_kls_stay_apart():
    assert converted({"alg.args.target_kl": 0.02})["algorithm"].items() >= {"target_kl": 0.02, "kl_target": 0.5}.items()


def test_a2c_has_five_steps_and_a_lambda_of_one():
    ours = converted({"alg.id": "a2c", "alg.args": {}})
    assert (ours["env"]["n_envs"], ours["algorithm"]["gae_lambda"]) == (2, 1)


@pytest.mark.parametrize(("mask_type", "given", "mask"), [("learned_top_p", 1, "1.0"), ("learned_top_k", 20.0, "20")])
def test_nlpos_mask_type_decides_between_top_p_and_top_k(mask_type, given, mask):
    changes = {"alg.id": "nlpo", "alg.policy.args.mask_type": mask_type, "alg.policy.args.top_mask": given}
    assert repr(converted(changes)["algorithm"]["top_mask"]) == mask


def test_top_k_0_is_off_and_min_length_counts_new_tokens():
    ours = converted({GENERATION: {"do_sample": True, "top_k": 0, "temperature": 0.7, "min_length": 48}})
    assert ours["sampling"] == {"temperature": 0.7, "top_k": None, "top_p": None, "min_new_tokens": 48}
    assert ours["eval"]["sampling"] == ours["sampling"]


def test_evaluation_with_its_own_generation_inherits_nothing():
    ours = converted({f"{GENERATION}.min_length": 9, "train_evaluation.generation_kwargs": {"num_beams": 4}})
    assert ours["eval"]["sampling"].items() >= {"temperature": 0, "min_new_tokens": 0, "num_beams": 4}.items()


def test_supervised_training_becomes_sft():
    ours = converted({}, SUPERVISED)
    assert ours["model"] == {"name": "t5-small", "tokenizer": "t5-base"}
    assert ours["algorithm"].items() >= {"id": "sft", "learning_rate": 5e-5, "lr_schedule": "linear"}.items()
    assert ours["env"] == {"n_envs": 32, "max_prompt_length": 100, "max_episode_length": 20}
    assert (ours["run"]["epochs"], ours["data"]["truncation_side"]) == (2, "right")


def test_a_learned_reward_becomes_a_classifier():
    args = {"model_name": "lvwerra/distilbert-imdb", "label_ix": 1, "include_prompt_for_eval": False}
    [reward] = converted({"reward_fn": {"id": "learned_reward", "args": args}})["rewards"]
    assert reward["id"] == "classifier"
    assert reward["args"] == {"model": "lvwerra/distilbert-imdb", "label": 1, "include_prompt": False}


def test_metrics_get_one_name_each_and_those_we_lack_a_warning():
    metrics = [
        {"id": "bleu", "args": {}},
        {"id": "spice"},
        {"id": "bleu", "args": {}},
        {"id": "sacre_bleu", "args": {"tokenize": "intl"}},
        {"id": "bert_score", "args": {"language": "en"}},
        {"id": "bert_score", "args": {"language": "de"}},
        {"id": "causal_perplexity", "args": {"tokenizer_id": "gpt2", "stride": 512, "model_type": "causal"}},
    ]
    with pytest.warns(UserWarning, match="spice is left out"):
        ours = converted({"train_evaluation.metrics": metrics})
    names = [metric.get("name", metric["id"]) for metric in ours["metrics"]]
    assert names == ["bleu", "sacre_bleu", "bert_score", "bert_score_2", "reference_perplexity"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("alg.args.use_sde", True),
        ("alg.kl_div.norm_reward", True),
        ("env.args.terminate_on_eos", False),
        (f"{GENERATION}.repetition_penalty", 1.2),
        (f"{GENERATION}.max_new_tokens", 10),
        (f"{GENERATION}.num_beams", 4),
    ],
)
def test_a_setting_that_is_lost_gets_a_warning(key, value):
    with pytest.warns(UserWarning, match=key.rpartition(".")[2]):
        converted({key: value})


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"alg.id": "trpo"}, "alg.id", "trpo, which rl4text lacks"),
        ({"datapool.id": "totto"}, "datapool.id", "totto, which rl4text lacks"),
        ({"datapool.id": "daily_dialog"}, "datapool.id", "daily_dialog, which rl4text lacks"),
        ({"reward_fn.id": "common_gen_preference_model"}, "reward_fn.id", "preference_model, which rl4text lacks"),
        ({"reward_fn": {"id": "meteor", "args": {"shaping_fn": "penalty"}}}, "reward_fn.args.shaping_fn", "penalty"),
        ({"datapool.id": "imbd"}, "datapool.id", "Did you mean imdb?"),
        ({"env.args.max_promt_length": 5}, "env.args.max_promt_length", "Did you mean max_prompt_length?"),
        ({"env.args.max_episode_length": 0}, "env.args.max_episode_length", "not 0"),
        ({"alg.args.n_steps": "many"}, "alg.args.n_steps", "not 'many'"),
        ({"alg.id": "nlpo"}, "alg.policy.args.top_mask", "a number of tokens"),
        ({"alg.kl_div": None}, "alg.kl_div.coeff", "is required"),
        ({"alg": "ppo"}, "alg", "should be keys and values"),
        (
            {"train_evaluation.metrics": [{"id": "ter"}, {"id": "learned_reward", "args": {"label_ix": 1}}]},
            "train_evaluation.metrics.1.args.model_name",
            "is required",
        ),
    ],
)
def test_a_refusal_names_their_key(changes, key, words):
    with pytest.raises(SettingError) as refusal:
        convert(changed(changes))
    assert ".".join(map(str, refusal.value.key)) == key
    assert words in str(refusal.value)


def test_the_example_converts_without_a_warning():
    tree = YAML(typ="safe").load(Path(__file__).parents[2] / "configs" / "rl4lms-increasing-numbers.yaml")
    assert converted({}, tree)["env"]["n_envs"] == 32


def test_converting_loads_nothing_heavy():
    code = f"import sys; from rl4text.compat.convert import convert; convert({SUPERVISED}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "datasets", "huggingface_hub"} & set(modules)
