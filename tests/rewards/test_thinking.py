"""No built-in takes an answer from the reasoning, whoever opened it. The examples are model-written."""

import pytest

from rl4text import Completion, Sample, TextGenEnv
from rl4text.rewards import load_reward
from rl4text.rewards.builtin._thinking import reasoning_starts
from tests import templates
from tests.rewards.scorer_helpers import values

GYM = {"metadata": {"source_dataset": "chain_sum"}}
READERS = [
    ("math", {}, r"\boxed{7}", 7),
    ("math", {}, "<answer>7</answer>", 7),
    ("math", {"strict": False}, "7", 7),
    ("math", {"require": r"Result: (\d+)"}, "Result: 7", 7),
    ("exact_match", {}, "Oslo", "Oslo"),
    ("multiple_choice", {}, "The answer is C.", "C"),
    ("reasoning_gym", {}, "<answer>7</answer>", "7"),
    ("chrf", {}, "A fine film.", "A fine film."),
    ("rouge", {}, "A fine film.", "A fine film."),
    ("code", {"sandbox": False}, "```python\ndef one(): return 1\n```", "assert one() == 1"),
]
OPEN_PROMPTS = [
    "Q\n<think>\n",
    "User: Q\nAssistant: <think>Let me see.",
    [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "<think>\nLet me see."}],
]


@pytest.mark.parametrize("prompt", OPEN_PROMPTS)
@pytest.mark.parametrize(("id", "args", "answer", "truth"), READERS)
def test_reasoning_that_the_prompt_opened_earns_nothing_until_it_closes(id, args, answer, truth, prompt):
    sample = Sample(prompt, truth, meta=GYM)
    cut, closed = Completion(sample, answer, finished=False), Completion(sample, f"Hm.</think>{answer}", finished=False)
    assert values(load_reward(id, **args), cut, closed) == [0, 1]


@pytest.mark.parametrize(("id", "args", "answer", "truth"), READERS)
def test_reasoning_in_special_tokens_earns_nothing(id, args, answer, truth):
    cut = Completion(Sample("Q", truth, meta=GYM), f"<think>{answer}", plain_text=answer, finished=False)
    assert values(load_reward(id, **args), cut) == [0]


@pytest.mark.parametrize(
    "prompt",
    ["Reason in <think> tags. Q", "Use this form:\n<think>\n…\n</think>\nQ", [{"role": "user", "content": "<think>"}]],
)
def test_a_prompt_that_only_shows_the_tag_opens_nothing(prompt):
    assert values(load_reward("math"), Completion(Sample(prompt, 7), r"\boxed{7}", finished=False)) == [1]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ],
)
def test_reasoning_in_a_channel_is_skipped(opening, closing):
    texts = [f"{opening}Oslo", f"{opening}Bergen?{closing}Oslo"]
    assert values(load_reward("exact_match"), *(Completion(Sample("Q", "Oslo"), text) for text in texts)) == [0, 1]


def test_each_turn_that_the_template_opened_must_close_its_reasoning():
    chat, opened = Sample([{"role": "user", "content": "Q"}], 7), "assistant\n<think>\n"
    scores = []
    for turns in [r"\boxed{7}"], ["Hm.</think>A call.", r"\boxed{7}"], ["Hm.</think>A call.", r"So.</think>\boxed{7}"]:
        starts = reasoning_starts([opened] * len(turns), turns)
        scores += values(load_reward("math"), Completion(chat, "\n".join(turns), reasoning_starts=starts))
    assert scores == [0, 0, 1]


@pytest.mark.parametrize(("starts", "expected"), [((0,), 1), ((), 0)])
def test_think_format_wants_the_opening_tag_unless_the_template_wrote_it(starts, expected):
    chat = Sample([{"role": "user", "content": "Q"}])
    completion = Completion(chat, "Hm.</think><answer>7</answer>", reasoning_starts=starts)
    assert values(load_reward("think_format"), completion) == [expected]


@pytest.mark.parametrize(
    ("template", "is_opened"), [("deepseek_r1_distill", True), ("qwen3_5_think", True), ("qwen3_5_nothink", False)]
)
def test_an_episode_knows_what_a_real_chat_template_opened(template, is_opened):
    tokenizer = templates.tokenizer(template)
    ids = tokenizer.encode(r"So \boxed{7}, or", add_special_tokens=False)
    samples = [Sample([{"role": "user", "content": "Q"}], 7)]
    env = TextGenEnv(
        tokenizer=tokenizer, reward_function="math", samples=samples, max_prompt_length=256, max_episode_length=len(ids)
    )
    env.reset(seed=0)
    assert sum(env.step(token)[1] for token in ids) == (0 if is_opened else 1)
