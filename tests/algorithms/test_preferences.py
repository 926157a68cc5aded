"""`dpo` and `reward_model` beside TRL, from the same rows to the same losses and gradients."""

import copy
import json

import datasets
import pytest
import torch
import transformers
import trl

import rl4text
from rl4text import Completion, Sample
from rl4text.data.samples.pairs import SIDES
from rl4text.parallel import ranks
from rl4text.rewards import load_reward
from rl4text.training import distributed
from rl4text.training.stored import stored_rollouts
from rl4text.training.update import Update
from tests import tiny
from tests.algorithms.test_against_trl import shake

# Without a newline after a turn's end, which TRL's DPO would train on, and which no model samples.
TEMPLATE = "{{ mood }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + tiny.CHATML.replace("|>\n", "|>")
TEXTS = [("Sky:", " blue", " black at night"), ("a", "b c", "a"), ("Two and two?", " Four.", " 5"), ("Hi", " you", "")]
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_dropout": True, "report_to": []}


def said(role, text):
    return [{"role": role, "content": text}]


FORMS = {
    "text": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TEXTS],
    "implicit text": [{"chosen": f"So {p}{c}.", "rejected": f"So {p}{r}!"} for p, c, r in TEXTS],
    "messages": [
        {"prompt": said("user", p), "chosen": said("assistant", c), "rejected": said("assistant", r)}
        for p, c, r in TEXTS
    ],
    "implicit messages": [
        {"chosen": said("user", p) + said("assistant", c), "rejected": said("user", p) + said("assistant", r)}
        for p, c, r in TEXTS
    ],
}
FORMS["tools"] = [
    row | {"tools": json.dumps([{"type": "function", "function": {"name": name}}]), "chat_template_kwargs": {"mood": n}}
    for n, (row, name) in enumerate(zip(FORMS["messages"], "wxyz", strict=True))
]
FORMS["text"][1] = {"prompt": "x a", "chosen": "b c", "rejected": "a"}  # "ab" is one token.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("bytes"), tiny.byte_tokenizer(TEMPLATE)
    keys = {"vocab_size": len(tokenizer), "attention_dropout": 0.0, "pad_token_id": tokenizer.pad_token_id}
    tiny.model("llama", **keys).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trained(model, rows, output, algorithm, **sections):
    """After one step, by default of size 0."""
    config = {
        "model": {"name": model, "precision": "float32", **sections.pop("model_keys", {})},
        "data": {"train": rows, "shuffle": False, "chat": False, **sections.pop("data", {})},
        "env": {"n_envs": 2 * len(rows), "n_workers": 0, "max_prompt_length": 30, "max_episode_length": 30},
        "algorithm": {"learning_rate": 0, **algorithm},
        "eval": {"allow_trained": True},
        "run": {"iterations": 1, "output": output, "tensorboard": False},
    }
    return rl4text.train(config, **sections)


def pairs_of(trainer):
    loop = trainer.loop
    tasks = [loop.tasks.next() for _ in range(loop.tasks.n_samples)]
    return loop.learner.algorithm.annotate(
        stored_rollouts(loop.learner.algorithm, tasks, loop.tasks.stored), loop.learner.passes
    )


def trl_loss(theirs):
    loss = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    return loss.item()


def assert_same_gradients(ours, theirs):
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert other.grad.any()
        torch.testing.assert_close(mine.grad, other.grad, atol=2e-5 * other.grad.abs().max(), rtol=1e-3, msg=name)


@pytest.mark.parametrize(
    ("form", "keys", "as_trl"),
    [
        *((form, {}, {}) for form in FORMS),
        ("text", {"loss_type": "ipo", "beta": 0.3}, None),
        ("text", {"loss_type": "robust", "label_smoothing": 0.2}, None),
        ("messages", {"sft_coef": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        # The smoothed loss is 0.8 of the plain one and 0.2 of its mirror image, which these two add up to.
        ("text", {"label_smoothing": 0.2}, {"loss_type": ["sigmoid", "robust"], "loss_weights": [1.6, -0.6]}),
    ],
)
def test_dpo_is_the_same_as_trl(form, keys, as_trl, folder, tmp_path):
    ours = trained(folder, FORMS[form], tmp_path / "run", {"id": "dpo", **keys})
    smoothing = {key: value for key, value in keys.items() if key == "label_smoothing"}
    settings = trl.DPOConfig(str(tmp_path), **PLAIN, **(keys if as_trl is None else as_trl | smoothing))
    theirs = trl.DPOTrainer(folder, args=settings, train_dataset=datasets.Dataset.from_list(FORMS[form]))
    shake(ours.policy.lm.net, 1), shake(theirs.model, 1)
    statistics = tiny.backward(ours, pairs_of(ours), micro_batch_size=6)
    assert statistics["loss"] == pytest.approx(trl_loss(theirs), rel=1e-4)
    for name, their_name in ("accuracy", "accuracies"), ("margin", "margins"), ("chosen_reward", "chosen"):
        assert statistics[name] == pytest.approx(theirs._metrics["train"][f"rewards/{their_name}"][0], abs=1e-4)
    assert_same_gradients(ours.policy.lm.net, theirs.model)


@pytest.mark.parametrize(("form", "center"), [*((form, 0) for form in FORMS), ("text", 0.1)])
def test_reward_model_is_the_same_as_trl(form, center, folder, tmp_path):
    rows = [row | {"margin": n / 2} if center else row for n, row in enumerate(FORMS[form])]
    ours = trained(folder, rows, tmp_path / "run", {"id": "reward_model", "center_coef": center})
    settings = trl.RewardConfig(str(tmp_path), center_rewards_coefficient=center, **PLAIN)
    theirs = trl.RewardTrainer(folder, args=settings, train_dataset=datasets.Dataset.from_list(rows))
    ours.policy.value_head.weight.data = theirs.model.score.weight.data.clone()
    statistics = tiny.backward(ours, pairs_of(ours), micro_batch_size=6)
    assert statistics["loss"] == pytest.approx(trl_loss(theirs), rel=1e-4)
    assert_same_gradients(ours.policy.lm.net.model, theirs.model.model)
    torch.testing.assert_close(ours.policy.value_head.weight.grad, theirs.model.score.weight.grad)


@pytest.mark.parametrize(("form", "lora"), [("text", None), ("messages", {"r": 2})])
def test_the_classifier_reward_scores_as_the_reward_model_was_trained(form, lora, folder, tmp_path):
    tokenizer = tiny.byte_tokenizer(TEMPLATE, pad_token="<|im_end|>")  # transformers would pass over this EOS.
    texts = [
        *TEXTS,
        ("Long " * 20, " yes", " not"),
        ("Why?", " So" * 30, " No" * 40),
        ("Tokens", " <|im_start|> spelt", " out"),
    ]
    prompts = [prompt if form == "text" else said("user", prompt) for prompt, _, _ in texts]
    rows = [{"prompt": prompt, "chosen": c, "rejected": r} for prompt, (_, c, r) in zip(prompts, texts, strict=True)]
    rows[1]["tools"] = [{"name": "add"}] * (form == "messages")
    algorithm = {"id": "reward_model", "learning_rate": 0.01, "n_epochs": 3}
    trained(folder, rows, tmp_path, algorithm, model_keys={"tokenizer": tokenizer, "lora": lora}, data={"eval": rows})
    dumped = [json.loads(line) for line in (tmp_path / "evaluations/1.jsonl").read_text().splitlines()]
    completions = [Completion(Sample(row["prompt"], meta=row), row[side]) for row in rows for side in SIDES]
    scores = load_reward("classifier", model=tmp_path)(completions)
    assert [score.value for score in scores] == pytest.approx([row["score"] for row in dumped], abs=1e-5)
    assert len({row["score"] for row in dumped}) == len(dumped) and not (tmp_path / "adapter").exists()

    text = (
        "Sky: blue<|im_end|>"
        if form == "text"
        else "<|im_start|>user\nSky:<|im_end|><|im_start|>assistant\n blue<|im_end|>"
    )
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    assert saved(**tokenizer(text, return_tensors="pt")).logits.item() == pytest.approx(dumped[0]["score"], abs=1e-5)


def test_a_reward_model_goes_on_from_its_own_head_and_is_no_policy(folder, tmp_path):
    rows, runs = FORMS["text"], [tmp_path / name for name in "abc"]
    trained(folder, rows, runs[0], {"id": "reward_model", "learning_rate": 0.01}, data={"eval": rows})
    trained(str(runs[0]), rows, runs[1], {"id": "reward_model"}, data={"eval": rows})
    first, second = (json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]) for run in runs[:2])
    assert second["eval/margin"] == pytest.approx(first["eval/margin"]) != 0
    with pytest.raises(rl4text.UsageError, match="is a reward model, which writes no text"):
        trained(str(runs[0]), rows, runs[2], {"id": "dpo"})


def test_a_pair_is_never_split_and_its_prompt_is_computed_once(folder, tmp_path, monkeypatch):
    rows = [{"prompt": f"{n} " + "long " * 5, "chosen": " x" * (n + 1), "rejected": " y"} for n in range(7)]
    ours = trained(folder, rows, tmp_path, {"id": "dpo"})
    shake(ours.policy.lm.net, 1)
    loop, rollouts, seen = ours.loop, pairs_of(ours), []
    with loop.learner.policy.lm.net.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].numel())
    ):
        expected = tiny.backward(ours, rollouts)
    assert sum(seen) <= sum(map(len, rollouts.prompt_ids[::2])) + rollouts.length_B.sum()
    gradients = copy.deepcopy([weight.grad for weight in loop.learner.policy.parameters()])

    def is_whole(part):
        return part.chosen_B.tolist() == [True, False] * (len(part) // 2) and part.group_B[::2].equal(
            part.group_B[1::2]
        )

    def short_of_memory(_, arguments):
        assert is_whole(arguments[0])
        if len(arguments[0]) > 3:
            raise torch.OutOfMemoryError

    with loop.learner.policy.register_forward_pre_hook(short_of_memory):
        assert tiny.backward(ours, rollouts) == pytest.approx(expected, abs=1e-5)
        torch.testing.assert_close([weight.grad for weight in loop.learner.policy.parameters()], gradients)
        update = Update(loop.learner.algorithm, loop.learner.passes)
        update.run(rollouts, 6, seed=0, before_step=lambda: None)
        assert len(update.steps) == 3

    monkeypatch.setattr(distributed, "have_joined", lambda: True)
    shares = []
    for rank in range(3):
        monkeypatch.setattr(distributed, "place", lambda rank=rank: ranks.Place(rank, 3, rank, 3))
        shares.append(rollouts.select(distributed.rows_of_this_rank(rollouts)))
    assert all(map(is_whole, shares)) and sum(map(len, shares)) == 14
