"""A language model with a scalar head, as one of transformers' sequence classifiers."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from rl4text.models.model import Policy
from rl4text.models.weights.save import without_adapter
from rl4text.parallel import shards
from rl4text.support.environ import expand
from rl4text.support.settings import SettingError


def empty_classifier(model_config: Any) -> Any:
    """One with a single output, and weights that have only shapes."""
    config, net = copy.deepcopy(model_config), None
    config.num_labels = 1
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not config.is_encoder_decoder:
        with torch.device("meta"):
            net = AutoModelForSequenceClassification.from_config(config, attn_implementation=None)
    if not isinstance(head := getattr(net, "score", None), nn.Linear) or head.bias is not None:
        problem = f"is of the type {config.model_type}, for which transformers has no causal sequence classifier."
        raise SettingError(["model", "name"], f"{{key}} {problem} Use a model such as Llama, Qwen or GPT-2.")
    return net


def load_head(policy: Policy) -> None:
    """Where the model is a reward model already, training goes on from its head."""
    assert policy.value_head is not None
    settings, config = policy.settings, policy.lm.net.config
    if config.num_labels == 1 and any("SequenceClassification" in name for name in config.architectures or ()):
        classifier = AutoModelForSequenceClassification.from_pretrained(settings.name, **expand(settings.args))
        shards.copy_into(policy.value_head.weight, classifier.score.weight)


def save_classifier(policy: Policy, folder: Path) -> None:
    """Any adapter is merged in. The config and the tokenizer tell the `classifier` reward how texts were read."""
    assert policy.value_head is not None
    tokenizer = copy.deepcopy(policy.tokenizer)
    with without_adapter(policy.lm, folder) as net:
        classifier = empty_classifier(net.config)
        setattr(classifier, classifier.base_model_prefix, net.base_model)
        classifier.score.weight = nn.Parameter(policy.value_head.weight.detach().clone())
        classifier.config.rl4text_reward_model = True
        # transformers scores the last token that is not padding, which must not pass over an EOS.
        pads_with_eos = tokenizer.pad_token_id in policy.vocabulary.eos_ids
        classifier.config.get_text_config().pad_token_id = None if pads_with_eos else tokenizer.pad_token_id
        classifier.save_pretrained(folder)
    tokenizer.model_max_length = policy.max_prompt_length + policy.max_episode_length
    tokenizer.save_pretrained(folder)
