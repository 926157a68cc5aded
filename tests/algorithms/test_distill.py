import copy
import json

import datasets
import pytest
import torch
import trl

import rl4text
from rl4text.models.forward import logprobs
from tests import tiny
from tests.algorithms.test_preferences import PLAIN, assert_same_gradients


def nothing(completion):
    return 0.0


def student(teacher, reward=nothing, id="distill", **keys):
    keys |= {"teacher": {"name": teacher, "tokenizer": tiny.tokenizer()}} if teacher else {}
    net, env = tiny.model("llama", attention_dropout=0), tiny.vec_env(reward_function=reward)
    return tiny.trainer(id, net, env, {"tokenizer": tiny.tokenizer()}, {"temperature": 0.8}, **keys)


def padded(rows, side):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -1, side)
    return ids.clamp(min=0), (ids >= 0).long()


def test_the_same_as_trl(tmp_path, monkeypatch):
    teacher = tiny.model("gemma", seed=1, hidden_size=48, attention_dropout=0)  # Wider, and it caps its logits.
    teacher.save_pretrained(tmp_path / "teacher")
    tiny.model("llama", attention_dropout=0).save_pretrained(tmp_path / "student")
    ours = student(teacher)
    rollouts = tiny.annotated(ours)
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 4 * 5 * tiny.PADDED_VOCABULARY)
    statistics = tiny.backward(ours, rollouts, micro_batch_size=3)

    theirs = trl.DistillationTrainer(
        str(tmp_path / "student"),
        str(tmp_path / "teacher"),
        args=trl.DistillationConfig(str(tmp_path), beta=1.0, temperature=0.8, **PLAIN),
        train_dataset=datasets.Dataset.from_dict({"prompt": tiny.PROMPTS}),
        processing_class=copy.deepcopy(tiny.tokenizer()),
    )
    columns = *padded(rollouts.prompt_ids, "left"), *padded([c.token_ids for c in rollouts.completions], "right")
    inputs = dict(zip(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], columns, strict=True))
    loss = theirs.compute_loss(theirs.model.train(), inputs)
    loss.backward()
    assert [statistics["loss"], statistics["teacher_kl"]] == pytest.approx([loss.item()] * 2, rel=1e-4)
    assert_same_gradients(ours.policy.lm.net, theirs.model)
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("group_size", [1, 4])
def test_rewards_add_the_gradient_of_grpo(group_size):
    def gradient(trainer):
        tiny.backward(trainer, rollouts := tiny.annotated(trainer, batch))
        return torch.cat([weight.grad.flatten() for weight in trainer.policy.lm.parameters()]), rollouts

    teacher = tiny.model("llama", seed=1, vocab_size=32)  # Padded to another size.
    both = student(teacher, len_of, group_size=group_size)
    batch = tiny.gather(both)
    total, rollouts = gradient(both)
    rewards_PG = rollouts.rewards_BT.sum(1).view(-1, 8 if group_size == 1 else group_size)
    expected_PG = (rewards_PG - rewards_PG.mean(1, keepdim=True)) / (rewards_PG.std(1, keepdim=True) + 1e-4)
    torch.testing.assert_close(rollouts.advantages_BT[:, 0], expected_PG.flatten())

    grpo = student(None, id="grpo", loss_aggregation="token", advantage=lambda _: rollouts.advantages_BT)
    alone = student(teacher, advantage=lambda _: 0 * rollouts.advantages_BT)
    of_reward = gradient(grpo)[0]
    assert of_reward.any()
    torch.testing.assert_close(total, gradient(alone)[0] + of_reward)


def len_of(completion):
    return len(completion)


def test_a_teacher_with_another_vocabulary_is_refused():
    keys = {"name": tiny.model(vocab_size=300), "tokenizer": tiny.byte_tokenizer()}
    with pytest.raises(rl4text.UsageError, match=r"algorithm\.teacher has another vocabulary"):
        tiny.trainer("distill", model_keys={"tokenizer": tiny.tokenizer()}, teacher=keys)
    with pytest.raises(rl4text.UsageError, match="another vocabulary: 10 tokens"):
        tiny.trainer("distill", teacher=tiny.model(vocab_size=10))


def test_a_checkpoint_names_its_teacher_and_runs_none_of_its_code(tiny_folder, tmp_path):
    trainer = tiny.trainer(
        "distill", tiny.model(seed=1), teacher={"name": tiny_folder, "args": {"trust_remote_code": True}}
    )
    trainer.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/checkpoint.json").read_text())["algorithm"]["teacher"]["name"] == tiny_folder
    with pytest.warns(match="trust_remote_code"):
        loop = rl4text.PPO.load(tmp_path / "saved").loop
    assert loop.learner.algorithm.teacher.args == {"trust_remote_code": False}
    torch.testing.assert_close(loop.learner.passes.frozen["teacher"].lm.net.state_dict(), tiny.model().state_dict())
