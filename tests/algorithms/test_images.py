"""Images, from a sample to a gradient."""

import copy
import io

import pytest
import torch
import transformers as hf

from rl4text import GRPO, Sample, TextGenEnv, TextPolicy, TextVecEnv, UsageError
from rl4text.data.encoding.images import Prepared
from tests import tiny, tiny_vision
from tests.tiny_vision import noise, picture

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


# Each as users give it, with the parts that it stands for.
CASES = [
    (Sample("a b", images=[noise(0)]), [IMAGE, text("a b")]),
    (Sample("a b", images=[noise(1)]), [IMAGE, text("a b")]),
    (Sample("c<image>d<image>", images=[noise(2, (24, 16)), noise(3)]), [text("c"), IMAGE, text("d"), IMAGE]),
    (Sample([{"role": "user", "content": "e f g"}]), [text("e f g")]),
]


class InTurn(TextGenEnv):
    """Each seed gets the next sample."""

    seen = {}

    def make_sample(self, rng):
        return self.samples[self.seen.setdefault(int(rng.integers(2**62)), len(self.seen)) % len(self.samples)]


def trainer_for(net, processor, samples, *, env_class=InTurn, n_envs=8, n_workers=0, model=None, **limits):
    kwargs = tiny.env_kwargs(tokenizer=processor, samples=samples, **{"max_prompt_length": 40, **limits})
    env = TextVecEnv([lambda: env_class(**kwargs)] * n_envs, n_workers=n_workers)
    model = {"name": net, "tokenizer": processor, "precision": "float32", **(model or {})}
    return GRPO(TextPolicy, env, policy_kwargs={"model": model}, group_size=2, seed=0)


def assert_plain(trainer, plain, processor, cases):
    rollouts = tiny.gather(trainer).sampled
    expected, seen = [], set()
    for completion in rollouts.completions:
        index, parts = next((n, parts) for n, (sample, parts) in enumerate(cases) if sample == completion.sample)
        chat, images = [{"role": "user", "content": parts}], list(completion.sample.images)
        expected.append(tiny_vision.plain_logp(plain, processor, chat, images, completion.token_ids))
        seen.add(index)
    expected = torch.cat(expected)
    assert len(seen) == len(cases)
    found = trainer.learner.policy(rollouts).logp_BT[rollouts.trained_BT]
    torch.testing.assert_close(rollouts.logp_BT[rollouts.trained_BT], expected.detach(), atol=2e-4, rtol=0)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    return found, expected


@pytest.mark.parametrize("make", [tiny_vision.smolvlm, tiny_vision.qwen])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_log_probabilities_and_gradients_are_the_plain_ones(make, checkpointing):
    net, processor = make()
    plain = copy.deepcopy(net)
    trainer = trainer_for(net, processor, [s for s, _ in CASES], model={"gradient_checkpointing": checkpointing})
    found, expected = assert_plain(trainer, plain, processor, CASES)
    gradients = [
        torch.autograd.grad(logp.mean(), list(model.parameters())) for logp, model in [(found, net), (expected, plain)]
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@torch.no_grad()
@pytest.mark.slow
def test_smolvlm_gives_the_plain_log_probabilities():
    name, args = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    cases = [(Sample("Which colour?", images=[picture("red", (64, 48))]), [IMAGE, text("Which colour?")])]
    limits = {"max_prompt_length": 96, "max_episode_length": 3, "processor_args": args}
    trainer = trainer_for(name, name, [cases[0][0]], n_envs=2, model={"processor_args": args}, **limits)
    assert_plain(trainer, trainer.policy.lm.net, hf.AutoProcessor.from_pretrained(name, **args), cases)
    assert "red" in trainer.policy.generate([cases[0][0]], temperature=0)[0].lower()


def test_a_groups_image_is_prepared_once_and_seen_once_a_pass(monkeypatch):
    net, processor = tiny_vision.smolvlm()
    trainer = trainer_for(net, processor, [Sample("a", images=[noise(n)]) for n in range(4)])
    prepared, seen, prepare = [], [], Prepared._by
    trainer.policy.generate([CASES[0][0]])  # The model's first prompt with images is its trial.
    monkeypatch.setattr(Prepared, "_latest", None)
    monkeypatch.setattr(Prepared, "_by", lambda *args: prepared.append(1) or prepare(*args))
    net.model.vision_model.embeddings.patch_embedding.register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
    trainer.learner.policy(tiny.gather(trainer).sampled)
    assert (len(prepared), seen) == (4, [1, 1, 1, 1, 4])


@pytest.mark.slow
def test_an_environments_own_images_come_back_from_its_worker():
    net, processor = tiny_vision.smolvlm()
    trainer = trainer_for(net, processor, [CASES[2][0]], env_class=TextGenEnv, n_envs=4, n_workers=1)
    try:
        assert_plain(trainer, net, processor, CASES[2:3])
    finally:
        trainer.env.close()


def test_a_checkpoint_and_a_saved_model_keep_the_processor(tmp_path):
    net, processor = tiny_vision.smolvlm()
    samples = [sample for sample, _ in CASES]
    trainer = trainer_for(net, processor, samples)
    trainer.save(tmp_path / "checkpoint.zip")
    trainer.policy.save_pretrained(tmp_path / "model")
    loaded = GRPO.load(tmp_path / "checkpoint.zip")
    assert loaded.policy.generate(samples, temperature=0) == trainer.policy.generate(samples, temperature=0)
    assert hf.AutoProcessor.from_pretrained(tmp_path / "model").image_seq_len == 4


def prompt_of(sample, limit=40):
    processor = tiny_vision.smolvlm()[1]
    observation, _ = tiny.env(tokenizer=processor, samples=[], max_prompt_length=limit).reset(
        options={"sample": sample}
    )
    return processor.tokenizer.convert_ids_to_tokens(observation["input_ids"][: observation["prompt_length"][0]])


def test_image_tokens_count_towards_the_limit_and_only_text_is_cut():
    tokens = prompt_of(Sample("a b c d e f g h", images=[noise(0)]), limit=14)
    assert (len(tokens), tokens.count("<image>"), tokens[-5:]) == (14, 4, ["g", "h", "<end>", "assistant", ":"])
    with pytest.raises(UsageError, match=r"images of sample 7, with the template, take 12 tokens.* is 11"):
        prompt_of(Sample("a", images=[noise(0)], id=7), limit=11)


@pytest.mark.parametrize("broken", [b"no image", "missing.png", 5, {"bytes": None, "path": None}, "cut short"])
def test_a_broken_image_names_its_sample(broken):
    noise(0).save(whole := io.BytesIO(), "png")
    with pytest.raises(UsageError, match="Image 2 of sample s7 cannot be read"):
        prompt_of(Sample("a", images=[noise(0), whole.getvalue()[:200] if broken == "cut short" else broken], id="s7"))


def test_a_prompt_must_place_all_its_images_or_none():
    with pytest.raises(UsageError, match="sample 3 has 2 image placeholders, but 1"):
        prompt_of(Sample("<image> a <image>", images=[noise(0)], id=3))


def test_stock_sb3_and_encoder_decoders_refuse_images():
    net, processor = tiny_vision.smolvlm()
    trainer = trainer_for(net, processor, [CASES[0][0]])
    with pytest.raises(UsageError, match="holds no pixels"):
        trainer.predict(trainer.env.reset())
    with pytest.raises(UsageError, match="encoder-decoder"):
        tiny.gather(trainer_for(tiny.model("t5", vocab_size=96), processor, [CASES[0][0]]))
