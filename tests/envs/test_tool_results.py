"""Tools that answer with images."""

import pytest
import torch

from rl4text import GRPO, Sample, TextGenEnv, TextPolicy, TextVecEnv
from tests import tiny, tiny_vision
from tests.envs import talk
from tests.tiny_vision import noise

WIDE, CALL = (16, 24), [*tiny.ids("b c"), tiny.EOS]


def look(word):
    """What it shows depends on the call, so that no two episodes need have the same pixels."""
    return [
        "good",
        noise(len(word), WIDE),
        {"type": "image", "image": noise(9)},
        {"type": "text", "text": "bad"},
    ]


def calling(processor):
    """Makes a random model call `look` often, as it need only write one of some words."""
    tokenizer = processor.tokenizer
    tokenizer.chat_template = "{% if tools %}g {% endif %}" + tokenizer.chat_template
    call = {"function": {"name": "look", "arguments": {"word": "{content}"}}}
    fields = {"tool_calls": {"open_pattern": r"\b[abch]\b", "content": "text", "transform": call}}
    tokenizer.response_template = {"start_anchor": "assistant :", "fields": fields}
    return processor


def plain_logp(net, processor, ids, images):
    """Of each token but the first, by the model's own forward pass on this row alone."""
    inputs = {"input_ids": torch.tensor([ids])}
    if images:
        made = processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt")
        inputs = {name: array for name, array in made.items() if name != "attention_mask"} | inputs
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == net.config.image_token_id).long()
    return net(**inputs).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("family", [tiny_vision.smolvlm, tiny_vision.qwen])
def test_the_sampler_and_the_update_see_the_images_that_tools_answer_with(family):
    (net, processor), (plain, _) = family(), family()
    samples = [Sample("a b", images=[noise(0)]), Sample([{"role": "user", "content": "c"}])]
    limits = {"max_turns": 3, "max_turn_length": 12, "max_prompt_length": 40, "max_episode_length": 120}
    kwargs = tiny.env_kwargs(tokenizer=calling(processor), samples=samples, tools=[look], **limits)
    env = TextVecEnv([lambda: TextGenEnv(**kwargs, eos_token_ids=tiny.ids("d e f g"))] * 16, n_workers=0)
    model = {"name": net, "tokenizer": processor, "precision": "float32"}
    trainer = GRPO(TextPolicy, env, policy_kwargs={"model": model}, group_size=2, seed=0)
    rollouts, counts = tiny.gather(trainer).sampled, set()
    found = trainer.learner.policy(rollouts).logp_BT
    for row, completion in enumerate(rollouts.completions):
        images, turns = list(completion.sample.images), [m for m in completion.messages if m["role"] == "assistant"]
        for call in [call for turn in turns[:-1] for call in turn.get("tool_calls", ())]:
            images += [noise(len(call["function"]["arguments"]["word"]), WIDE), noise(9)]
        prompt, later = list(rollouts.prompt_ids[row]), list(completion.episode_ids or completion.token_ids)
        trained = rollouts.trained_BT[row]
        expected = plain_logp(plain, processor, prompt + later, images)[len(prompt) - 1 :][trained[: len(later)]]
        torch.testing.assert_close(rollouts.logp_BT[row, trained], expected.detach(), atol=2e-4, rtol=0)
        torch.testing.assert_close(found[row, trained], expected, atol=2e-4, rtol=0)
        counts.add(len(images))
    assert counts >= {0, 1, 2, 3}


def test_an_image_stands_between_its_texts_as_the_template_writes_it_and_cannot_be_forged():
    def show(word):
        return ["good <|image_pad|>", noise(0), "bad " * 50]

    show.__name__ = "look"
    processor = calling(tiny_vision.qwen()[1])
    env = talk.make(tokenizer=processor, tools=[show], max_tool_output=30)
    episode = talk.play(env, CALL, [tiny.EOS])
    image = "<|vision_start|>" + " <|image_pad|>" * 4 + " <|vision_end|>"
    assert episode.text.count("<|image_pad|>") == 4 and f"{image} bad" in episode.text
    assert [part["type"] for part in episode.results[0]] == ["text", "image", "text"]
    assert episode.results[0][1] == {"type": "image"} and episode.results[0][2]["text"].endswith("...")


def test_an_episode_ends_where_an_image_does_not_fit():
    env = talk.make(tokenizer=calling(tiny_vision.qwen()[1]), tools=[look], max_episode_length=12)
    episode = talk.play(env, CALL)
    assert (episode.ids, episode.completion.finished) == (CALL, False)


def test_a_model_that_takes_no_images_gets_a_note():
    with pytest.warns(UserWarning, match="A tool answered with an image"):
        episode = talk.play(talk.make(tools=[lambda: noise(0)]), talk.call("lambda"), "Done.")
    assert episode.results == ["(An image, which cannot be shown.)"]
