"""Images in the scheduler and in later turns, against the model's own pass over each row with all of its images."""

import contextlib
import copy
import functools
import logging

import numpy as np
import pytest
import torch
import transformers as hf

from rl4text import Completion, Sample
from rl4text.agents.trace import Call, Trace, prompt_of, to_rollouts
from rl4text.data.encoding.images import Prepared, joined
from rl4text.models.decoding import decoder
from rl4text.models.forward.segments import trained_states
from rl4text.models.model import Model
from rl4text.sampling.backends import cuda, plain
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.rows import BatchRow
from rl4text.sampling.sampler import Request
from tests import fake_cuda, tiny, tiny_vision
from tests.cuda.test_backend import backend_of
from tests.models.families import FAMILIES, with_lasting_states
from tests.models.test_architectures import VISION
from tests.models.test_lm import gradients, load, nudge
from tests.sampling.test_recurrent import answer
from tests.sampling.test_scheduler import ENDLESS, params_of, passes, words  # noqa: F401
from tests.tiny_vision import TEXT, noise


def qwen3_5():
    """It has recurrent layers, and numbers an image's tokens by row and column."""
    other, processor = tiny_vision.qwen()
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10, "partial_rotary_factor": 1.0}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_heads": 2}
    config = hf.Qwen3_5Config(
        text_config={**TEXT, **FAMILIES["qwen3_5_text"], "head_dim": 8, "rope_parameters": rope},
        vision_config={**vision, "patch_size": 4, "num_position_embeddings": 16},
        **{key: id for key, id in other.config.to_dict().items() if key.startswith(("image_t", "video_t", "vision_s"))},
    )
    return with_lasting_states(hf.AutoModelForImageTextToText.from_config(config)), processor


def gemma3():
    """An image's tokens see each other, and some layers have a window."""
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_special_tokens({"extra_special_tokens": ["<boi>", "<eoi>", "<soft>"]})
    tokenizer._set_model_specific_special_tokens({"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"})
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessorPil(size={"height": 8, "width": 8}), tokenizer, None, 4)
    text = {**TEXT, "head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=4, image_token_index=tokenizer.image_token_id
    )
    nudge(net := hf.AutoModelForImageTextToText.from_config(config))  # Its projection begins at 0.
    return net, processor


MAKERS = {"smolvlm": tiny_vision.smolvlm, "qwen2_vl": tiny_vision.qwen, "qwen3_5": qwen3_5, "gemma3": gemma3}


@functools.cache
def model_of(name):
    net, processor = MAKERS[name]()
    return Model(load(net)), processor


class Episode:
    """It keeps its calls, and also its words and images as the processor takes them."""

    def __init__(self, processor):
        self.processor, self.calls, self.words, self.images = processor, [], [], []

    def ask(self, *parts):
        """The request after a message of ids and images."""
        placeholder = self.processor.tokenizer.convert_tokens_to_ids(self.processor.image_token)
        ids = [id for part in parts for id in (part if isinstance(part, list) else [placeholder])]
        self.words += ids
        self.images += (images := [part for part in parts if not isinstance(part, list)])
        ids = Prepared.of(Sample("", images=images), self.processor).into(ids) if images else ids
        self.pending = len(self.calls) - 1 if self.calls else None, ids
        return Request(prompt_of(self.calls, *self.pending), 5, len(self.calls), params_of(ENDLESS), self)

    def hear(self, turn):
        self.calls.append(Call(*self.pending, turn))
        self.words += turn.tokens

    def plain_logp(self, net):
        """Of the last turn."""
        text, tokens = " ".join(self.processor.tokenizer.convert_ids_to_tokens(self.words)), self.calls[-1].turn.tokens
        images = [self.images] if self.images else None
        inputs = self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        return net(**inputs).logits[0, -len(tokens) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens]


def play(sampler, processor, scripts, between_turns=lambda: None):
    """The episodes, and the plain log-probabilities of each one's turns."""
    episodes, expected = [Episode(processor) for _ in scripts], [[] for _ in scripts]
    for messages in zip(*scripts, strict=True):
        requests = [episode.ask(*parts) for episode, parts in zip(episodes, messages, strict=True)]
        for episode, own, (_, turn) in zip(episodes, expected, answer(sampler, requests), strict=True):
            episode.hear(turn)
            own.append(episode.plain_logp(sampler.model.lm.net))
            torch.testing.assert_close(turn.columns["logp"], own[-1].detach(), atol=2e-4, rtol=0)
        between_turns()
    return episodes, torch.cat([logp for own in expected for logp in own])


START, END = words(18, 0), [4, 5]
SCRIPTS = [
    [(START, noise(0), END), (END,), ([6], noise(2, (24, 16)), END)],
    [(START, noise(0), END), ([6], noise(3), [7], noise(4), END), (END,)],
    [(START, noise(1), END), (END,), (END,)],
    [(START,), (noise(0), END), (END,)],
]
"""Two are a group, one differs only in its pixels, and one gets its first image later."""


@pytest.mark.parametrize("name", MAKERS)
def test_images_in_any_turn_give_the_plain_log_probabilities_and_gradients(name, caplog):
    model, processor = model_of(name)
    episodes, expected = play(sampler := BuiltinSampler(model), processor, SCRIPTS)
    assert isinstance(backend_of(sampler), plain.PlainBackend) and "whole batches" not in caplog.text
    rollouts = to_rollouts([[Trace(one.calls, Completion(Sample("p"), "", finished=True)) for one in episodes]])
    logp_NV = model.lm.logits(trained_states(model.lm, rollouts)).log_softmax(1)
    found = logp_NV[range(len(logp_NV)), rollouts.token_ids_BT[rollouts.trained_BT]]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(*(gradients(model.lm, one.mean()) for one in (found, expected)), atol=2e-4, rtol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_rows_with_images_decode_in_replayed_steps(name, caplog):
    model, processor = model_of(name)
    with fake_cuda.gpu():
        play(sampler := BuiltinSampler(model), processor, SCRIPTS)
    assert isinstance(backend_of(sampler), cuda.CudaBackend) and "and so" not in caplog.text


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_long_context_that_has_lost_its_cache_is_prefilled_image_by_image(name, monkeypatch):
    monkeypatch.setattr(plain, "CPU_CHUNK", 3)
    model, processor = model_of(name)
    play(sampler := BuiltinSampler(model), processor, SCRIPTS[:2], sampler.pause)


@torch.no_grad()
def test_an_image_is_encoded_once_for_its_group_and_all_turns_and_its_rows_share_a_batch(passes):  # noqa: F811
    (model, processor), seen = model_of("smolvlm"), []
    episodes, _ = play(BuiltinSampler(model), processor, SCRIPTS)
    passes.clear()
    sampler, embedding = BuiltinSampler(model), model.lm.net.model.vision_model.embeddings.patch_embedding
    with embedding.register_forward_pre_hook(lambda _, x: seen.append(len(x[0]))):
        for seed, calls in enumerate(zip(*(episode.calls for episode in episodes), strict=True)):
            prompts = [prompt_of(one.calls, *call[:2]) for one, call in zip(episodes, calls, strict=True)]
            answer(sampler, [Request(prompt, 5, seed, params_of(ENDLESS), n) for n, prompt in enumerate(prompts)])
    assert sum(seen) == 6 and {tokens for kind, tokens, _ in passes if kind == "decode"} == {4}


@torch.no_grad()
def test_images_whose_digests_begin_alike_share_nothing(monkeypatch):
    def key(row, ids, own=BatchRow.key):
        (alike := own(row, ids))[np.flatnonzero(alike < 0)[:2]] = -1
        return alike

    monkeypatch.setattr(BatchRow, "key", key)
    model, processor = model_of("smolvlm")
    play(BuiltinSampler(model), processor, [SCRIPTS[0][:1], SCRIPTS[2][:1]])


@torch.no_grad()
@pytest.mark.parametrize("device", [contextlib.nullcontext, fake_cuda.gpu], ids=["cpu", "gpu"])
def test_where_the_trial_fails_whole_batches_take_the_images_and_the_user_is_told_once(device, monkeypatch, caplog):
    monkeypatch.setattr(decoder, "image_inputs", lambda *_: {})
    monkeypatch.setattr("rl4text.models.forward.fallbacks.reported", set())
    net, processor = tiny_vision.smolvlm()
    with device(), caplog.at_level(logging.WARNING):
        play(BuiltinSampler(Model(load(net))), processor, SCRIPTS)
    [message] = [record.message for record in caplog.records if record.name == "rl4text"]
    assert "samples prompts with images in whole batches, and so slower: its log-probabilities differ" in message


def test_joined_ids_keep_each_parts_images_in_their_places():
    part = Episode(model_of("smolvlm")[1]).ask([4], noise(0), END).prompt
    whole = joined([part, [6, 7], part])
    assert [(one.start, one.stop) for one in whole.arrays] == [(1, 8), (13, 20)] and whole == [*part, 6, 7, *part]


@torch.no_grad()
@pytest.mark.slow
@pytest.mark.parametrize("device", [contextlib.nullcontext, fake_cuda.gpu], ids=["cpu", "gpu"])
def test_with_lora_in_bfloat16_images_pass_their_trial(device, tmp_path, caplog):
    net, processor = qwen3_5()
    net.save_pretrained(tmp_path)
    model = Model(load(str(tmp_path), precision="bfloat16", lora=True))
    episode = Episode(processor)
    with device():
        [(_, turn)] = answer(sampler := BuiltinSampler(model), [episode.ask(*SCRIPTS[0][0])])
    episode.hear(turn)
    torch.testing.assert_close(turn.columns["logp"], episode.plain_logp(net), atol=0.2, rtol=0)
    assert sampler.schedulers and "and so" not in caplog.text
