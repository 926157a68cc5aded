"""A loop of the user's own."""

import copy
import gc
import json
import weakref
from dataclasses import replace

import pytest
import torch
import transformers

import rl4text
from rl4text import Learner, Reply, Sample, TextGenEnv, UsageError
from rl4text.rewards import Reward
from tests import tiny

GRPO = {"id": "grpo", "group_size": 4, "learning_rate": 1e-2}


def model(architecture="llama", **keys):
    return {"name": tiny.model(architecture), "tokenizer": tiny.tokenizer(), "precision": "float32", **keys}


def weights(learner):
    return copy.deepcopy(learner.policy.state_dict())


def iterate(learner, prompts=tiny.PROMPTS, **keys):
    rollouts = learner.score(learner.sample(prompts, max_new_tokens=5, **keys), rewards=[tiny.goodness])
    return learner.backward(rollouts) | learner.step()


@pytest.fixture
def learner():
    with Learner(model(), algorithm=GRPO) as learner:
        yield learner


@pytest.mark.parametrize(
    ("keys", "algorithm"),
    [
        ({}, GRPO),
        ({"lora": {"r": 2}}, {"id": "grpo", "group_size": 4, "kl_coef": 0.1, "kl_target": 0.01}),
        ({}, GRPO | {"id": "dr_grpo", "lr_schedule": "cosine", "warmup": 0.5}),
    ],
)
def test_a_hand_written_loop_gives_the_weights_and_metrics_of_train(tmp_path, keys, algorithm):
    trained = rl4text.train(
        model=model(**keys),
        data={"train": tiny.PROMPTS, "shuffle": False},
        rewards=[tiny.goodness],
        algorithm=algorithm,
        env={"n_envs": 8, "n_workers": 0, "max_episode_length": 5},
        run={"iterations": 4, "output": tmp_path, "seed": 3, "tensorboard": False},
    )
    with Learner(model(**keys), algorithm=algorithm, seed=3, steps=4) as learner:
        start, metrics = weights(learner), [iterate(learner, tiny.PROMPTS[at : at + 2]) for at in (0, 2, 0, 2)]
        torch.testing.assert_close(weights(learner), weights(trained.learner), rtol=0, atol=0)
        assert any(not torch.equal(start[name], weight) for name, weight in weights(learner).items())
    for own, line in zip(metrics, (tmp_path / "metrics.jsonl").read_text().splitlines(), strict=True):
        assert {"reward/mean", "loss", "grad_norm", "step"} < own.keys()
        assert own == pytest.approx({key: json.loads(line)[key] for key in own})


def test_prompts_are_texts_chats_rows_or_samples(learner):
    chat = [{"role": "user", "content": "a b"}]
    rollouts = learner.sample(
        ["a b", chat, {"prompt": "a b", "ground_truth": "c"}, Sample("a b", "c")], n=2, max_new_tokens=3
    )
    assert rollouts.prompt_ids == [tiny.ids("user : a b <end> assistant :")] * 8
    assert rollouts.group_B.tolist() == [0, 0, 1, 1, 2, 2, 3, 3] and rollouts.length_B.max() == 3
    scored = learner.score(rollouts, lambda completion, ground_truth: float(ground_truth == "c"))
    assert [score.value for score in scored.scores] == [0] * 4 + [1] * 4


def test_sampling_does_not_change_what_it_was_given_and_is_new_each_time(learner):
    sample = Sample("a b")
    first, second = (learner.sample([sample], n=8, max_new_tokens=8) for _ in range(2))
    assert sample == Sample("a b") and not torch.equal(first.token_ids_BT, second.token_ids_BT)


def test_logprobs_are_the_models_own(learner):
    rollouts, net = learner.sample(["a", "b c d"], n=2, max_new_tokens=4), tiny.model("llama").eval()
    for row, logp_T in enumerate(learner.logprobs(rollouts)):
        tokens = rollouts.completions[row].token_ids
        logits = tiny.plain_logits(net, rollouts.prompt_ids[row], tokens)
        torch.testing.assert_close(logp_T[: len(tokens)], logits.log_softmax(-1)[range(len(tokens)), tokens])


def test_gradients_add_up_until_step(learner):
    def gradient():
        return torch.cat([weight.grad.flatten() for weight in learner.policy.parameters()])

    batches = [learner.score(learner.sample(tiny.PROMPTS, max_new_tokens=5), tiny.goodness) for _ in range(2)]
    each = []
    for batch in batches:
        learner.backward(batch)
        each.append(gradient())
        learner.step(learning_rate=0.0)
    for batch in batches:
        learner.backward(batch)
    torch.testing.assert_close(gradient(), each[0] + each[1])
    assert learner.step()["grad_norm"] == pytest.approx((each[0] + each[1]).norm().item(), rel=1e-4)


def test_a_loss_of_ones_own_needs_no_scores_and_replaces_the_algorithms(learner):
    rollouts = learner.sample(tiny.PROMPTS, max_new_tokens=5)
    before = (learner.logprobs(rollouts).sum(1) / rollouts.length_B).mean()
    metrics = learner.backward(rollouts, loss=lambda _, logp_BT: -logp_BT) | learner.step()
    assert metrics["loss"] == pytest.approx(-before.item(), rel=1e-5)
    assert (learner.logprobs(rollouts).sum(1) / rollouts.length_B).mean() > before


def test_a_second_step_on_the_same_rollouts_is_clipped(learner):
    rollouts = learner.annotate(learner.score(learner.sample(tiny.PROMPTS, max_new_tokens=5), tiny.goodness))
    first, second = (learner.backward(rollouts) | learner.step() for _ in range(2))
    assert first["clip_fraction"] == 0 < second["clip_fraction"]


@pytest.mark.parametrize("name", ["saved", "saved.zip"])
def test_a_loaded_checkpoint_goes_on_to_the_same_weights(tmp_path, name):
    with Learner(model(), algorithm=GRPO) as first, Learner(model(), algorithm=GRPO) as second:
        iterate(first)
        first.save(tmp_path / name)
        second.load(tmp_path / name)
        assert iterate(first) == iterate(second)
        torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def test_the_saved_model_has_the_adapter_merged_and_stops_at_the_end_of_a_turn(tmp_path):
    with Learner(model(lora={"r": 2}), algorithm=GRPO) as learner:
        iterate(learner)
        rollouts = learner.sample(["a"], n=1, max_new_tokens=4)
        learner.save_pretrained(tmp_path)
    net, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), rollouts.completions[0].token_ids
    logp_TV = tiny.plain_logits(net, rollouts.prompt_ids[0], tokens).log_softmax(-1)
    torch.testing.assert_close(logp_TV[range(len(tokens)), tokens], rollouts.logp_BT[0], atol=1e-4, rtol=0)
    assert tiny.END in net.generation_config.eos_token_id


class Talk(TextGenEnv):
    def make_sample(self, rng):
        return Sample(str(rng.choice(tiny.PROMPTS)))

    def reply(self, messages):
        return Reply("h", reward=tiny.goodness(messages[-1]["content"]))


@pytest.mark.parametrize("n_workers", [0, 1])
def test_with_an_environment_it_plays_whole_episodes_and_learns_from_what_they_are_paid(n_workers):
    env = {"id": Talk, "max_turns": 3, "max_turn_length": 3, "max_episode_length": 40, "n_workers": n_workers}
    with Learner(model(), algorithm=GRPO, env=env) as learner:
        rollouts = learner.sample(3)
        turns = [[m["content"] for m in one.messages if m["role"] == "assistant"] for one in rollouts.completions]
        assert list(map(len, turns)) == [3] * 12
        assert rollouts.return_B.tolist() == pytest.approx([sum(map(tiny.goodness, own)) for own in turns])
        more = learner.score(rollouts, [lambda completion: 2.0])
        torch.testing.assert_close(more.return_B, rollouts.return_B + 2)
        assert (learner.backward(rollouts) | learner.step())["grad_norm"] > 0
        assert learner.sample(["g"], n=1, max_new_tokens=2).completions[0].sample.prompt_text == "g"


def test_a_reward_that_fails_leaves_its_row_out(learner):
    def moody(prompt, completion):
        return len(completion) / (prompt != "a")

    rollouts = learner.score(learner.sample(["a", "b"], max_new_tokens=5), moody)
    assert rollouts.scored_B.tolist() == [False] * 4 + [True] * 4 and "ZeroDivisionError" in rollouts.scores[0].error
    assert learner.backward(rollouts)["reward/failed"] == 4
    with pytest.raises(UsageError, match=r"(?s)no scores.*ZeroDivisionError"):
        learner.backward(rollouts.select(range(4)))


def test_a_reward_is_built_once(learner):
    built = []
    rewards = [{"id": lambda: built.append(1) or tiny.goodness, "factory": True}]
    for _ in range(2):
        learner.score(learner.sample(["a"], max_new_tokens=2), rewards)
    assert built == [1]


def test_a_call_may_sample_greedily_but_not_for_a_policy_gradient(learner):
    rollouts = learner.score(learner.sample(["a"], n=3, max_new_tokens=6, temperature=0), tiny.goodness)
    assert len({one.token_ids for one in rollouts.completions}) == 1
    with pytest.raises(UsageError, match="other settings"):
        learner.backward(rollouts.select([0, 1]))


class Shaped(Reward):
    def __call__(self, completions):
        return [0.0] * len(completions)

    def per_token(self, completion):
        return 1.0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner, _: learner.step(), "no gradient to apply. Call backward first"),
        (lambda learner, rows: learner.backward(rows), "no scores to learn from. Call score first"),
        (lambda learner, rows: learner.backward(rows.select([])), "no rows"),
        (lambda learner, rows: learner.backward(rows.completions), "takes the Rollouts that sample returns"),
        (lambda learner, rows: learner.backward(rows, loss=lambda rows, _: rows.logp_BT), "gradient"),
        (lambda learner, rows: learner.score(rows, []), "at least one"),
        (lambda learner, rows: learner.score(rows, Shaped()), "per_token"),
        (lambda learner, _: learner.sample("a"), "should be a list"),
        (lambda learner, _: learner.sample([]), "should be a list"),
        (lambda learner, _: learner.sample(3), "should be a list"),
        (lambda learner, _: learner.sample(["a"], n=0), "^n "),
        (lambda learner, _: learner.sample(["a"], temprature=1), "Did you mean temperature"),
        (lambda learner, _: learner.sample(["a"], max_new_tokens=10**6), "context"),
        (lambda learner, _: learner.sample(["a " * 3000]), "max_prompt_length"),
        (lambda learner, _: [learner.close(), learner.sample(["a"])], "closed"),
    ],
)
def test_wrong_use_gets_a_message(learner, call, message):
    with pytest.raises(UsageError, match=message):
        call(learner, learner.sample(["a"], max_new_tokens=2))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": {"n_epochs": 2}}, "algorithm.n_epochs is for rl4text.train"),
        ({"algorithm": {"lr_schedule": "cosine"}}, "Give the Learner steps"),
        ({"data": {"train": ["a"]}}, "data.train is for rl4text.train"),
        ({"algorithm": {"optimizer": "torch:float32"}}, "optimiser's class"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        Learner(model(), **keys)


def test_a_step_is_that_of_the_optimiser_which_was_named():
    optimizer = {"id": "torch.optim:SGD", "args": {"momentum": 0.9}}
    with Learner(model(), algorithm=GRPO | {"optimizer": optimizer, "max_grad_norm": None}) as learner:
        learner.backward(learner.score(learner.sample(tiny.PROMPTS, max_new_tokens=5), tiny.goodness))
        expected = [weight.detach() - 1e-2 * weight.grad for weight in learner.policy.parameters()]
        learner.step()
        torch.testing.assert_close(list(learner.policy.parameters()), expected)
        assert learner.policy.optimizer.param_groups[0]["momentum"] == 0.9


@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, "torch.optim:RMSprop", "transformers:Adafactor"])
def test_a_run_with_another_optimiser_resumes_to_the_same_weights(tmp_path, tiny_folder, optimizer):
    arguments = {"relative_step": False} if optimizer == "transformers:Adafactor" else {}

    def train(name, iterations):
        return rl4text.train(
            model={"name": tiny_folder, "precision": "float32"},
            data={"train": tiny.PROMPTS},
            rewards=[tiny.goodness],
            algorithm=GRPO | {"optimizer": {"id": optimizer, "args": arguments}},
            env={"n_workers": 0, "max_episode_length": 5},
            run={"iterations": iterations, "output": tmp_path / name, "tensorboard": False},
            resume=True,
        ).learner

    train("parts", 2)
    torch.testing.assert_close(weights(train("parts", 4)), weights(train("whole", 4)), rtol=0, atol=0)


def test_a_returned_trainer_goes_on_as_the_run_would_have(tmp_path):
    def train(iterations):
        return rl4text.train(
            model=model(),
            data={"train": tiny.PROMPTS},
            rewards=[tiny.goodness],
            algorithm=GRPO,
            env={"n_workers": 1, "max_episode_length": 5},
            run={"iterations": iterations, "output": tmp_path / str(iterations), "tensorboard": False},
        )

    trainer = train(1).learn(1).learn(1)
    torch.testing.assert_close(weights(trainer.learner), weights(train(3).learner), rtol=0, atol=0)
    assert iterate(trainer.learner)["step"] == 4


def gradient(learner, rollouts, **keys):
    learner.backward(rollouts, **keys)
    found = torch.cat([weight.grad.flatten() for weight in learner.parameters() if weight.grad is not None])
    learner.step(learning_rate=0)
    return found


def scored(learner, prompts=tiny.PROMPTS, max_new_tokens=8):
    return learner.score(
        learner.sample(prompts, max_new_tokens=max_new_tokens), rewards=[lambda completion: len(completion)]
    )


def test_in_half_precision_later_minibatches_are_not_clipped_for_the_samplers_rounding():
    with Learner(model(precision="bfloat16"), algorithm={"id": "gspo", "learning_rate": 0}) as learner:
        rollouts = learner.annotate(scored(learner))
        assert [(learner.backward(rollouts) | learner.step())["clip_fraction"] for _ in range(2)] == [0, 0]


def test_a_pair_may_have_its_chosen_row_second_but_needs_exactly_one():
    with Learner(model(), algorithm="dpo") as learner:
        pair = learner.sample(["a"], n=2, max_new_tokens=8)
        first, second = (
            gradient(learner, replace(pair, chosen_B=torch.tensor([one, not one]))) for one in (True, False)
        )
        assert first.norm() > 0
        torch.testing.assert_close(first, -second)
        for wrong in pair, replace(pair, chosen_B=torch.tensor([True, True])):
            with pytest.raises(UsageError, match="exactly one row of each pair"):
                learner.annotate(wrong)
        with pytest.raises(UsageError, match="takes no loss of your own"):
            learner.backward(replace(pair, chosen_B=torch.tensor([True, False])), loss=lambda _, logp_BT: logp_BT)


def test_a_reward_that_learns_from_the_data_set_never_takes_a_batch_for_it(learner):
    class Counting(Reward):
        count = 0

        def prepare(self, samples):
            self.count = len(samples)

        def __call__(self, completions):
            return [self.count] * len(completions)

    rollouts, prepared = learner.sample(["a"], max_new_tokens=2), Counting()
    prepared.prepare(range(7))
    assert learner.score(rollouts, prepared).return_B.tolist() == [7] * 4
    assert learner.score(rollouts, Counting(), samples=tiny.PROMPTS[:3]).return_B.tolist() == [3] * 4
    with pytest.raises(UsageError, match="cider must first see the data set"):
        learner.score(rollouts, "cider")


def test_rollouts_keep_the_length_limit_that_they_were_sampled_under():
    with Learner(model(), algorithm=GRPO | {"id": "dr_grpo"}) as learner:
        expected = gradient(learner, rollouts := scored(learner, max_new_tokens=20))
        learner.sample(["a"], max_new_tokens=5)
        torch.testing.assert_close(gradient(learner, rollouts), expected, atol=1e-6, rtol=1e-3)


def test_sampling_from_a_returned_trainers_learner_leaves_its_run_alone(tmp_path):
    def go_on(name, peek):
        trainer = rl4text.train(
            model=model(),
            data={"train": tiny.PROMPTS},
            rewards=[tiny.goodness],
            algorithm=GRPO | {"id": "dr_grpo"},
            env={"n_envs": 8, "n_workers": 0, "max_episode_length": 10},
            run={"iterations": 1, "output": tmp_path / name, "tensorboard": False},
        )
        if peek:
            trainer.learner.sample(["a"], max_new_tokens=2)
        return weights(trainer.learn(1).learner)

    torch.testing.assert_close(go_on("peeked", True), go_on("plain", False), rtol=0, atol=0)


def test_a_step_with_no_row_left_changes_no_weight():
    with Learner(model(), algorithm=GRPO | {"mask_unfinished": True}, sampling={"min_new_tokens": 5}) as learner:
        start = weights(learner)
        assert iterate(learner)["grad_norm"] == 0
        torch.testing.assert_close(weights(learner), start, rtol=0, atol=0)


def test_the_kl_is_reported_and_adapts_its_coefficient_after_annotate():
    with Learner(model(), algorithm={"id": "ppo", "kl_target": 0.5}) as learner:
        rollouts = learner.annotate(scored(learner))
        assert learner.backward(rollouts.select([0, 1]))["kl"] == pytest.approx(0, abs=1e-5)
        learner.backward(rollouts.select([2, 3]))
        learner.step()
        assert learner.state.adapted == pytest.approx({"kl_coef": 0.05 * 0.98})


def test_the_groups_of_two_calls_stay_apart(learner):
    both = rl4text.Rollouts.concat([learner.sample([prompt], max_new_tokens=2) for prompt in "ab"])
    assert not learner.annotate(learner.score(both, lambda prompt: prompt == "a")).advantages_BT.any()


def test_new_scores_and_weights_count_and_only_new_rewards_load(learner):
    class Length(Reward):
        def __init__(self):
            made.append(weakref.ref(self))

        def __call__(self, completions):
            return [len(completion.text) for completion in completions]

    made, rewards = [], [{"id": Length, "weight": 1}, None]
    rewards[1] = lambda completion: 0
    rollouts = learner.annotate(learner.score(learner.sample(tiny.PROMPTS, max_new_tokens=8), rewards))
    expected = -gradient(learner, rollouts)
    rewards[0]["weight"], rewards[1] = -1, lambda completion: 1
    torch.testing.assert_close(gradient(learner, learner.score(rollouts, rewards)), expected, atol=1e-4, rtol=1e-3)
    assert len(made) == 1


def test_rewards_that_are_no_longer_used_are_let_go(learner):
    rollouts, references = learner.sample(["a"], max_new_tokens=2), []
    for _ in range(40):
        references.append(weakref.ref(reward := lambda completion: 0))
        learner.score(rollouts, reward)
    gc.collect()
    assert references[0]() is None and references[-1]() is not None


@pytest.mark.parametrize("algorithm", ["sft", GRPO])
def test_a_loss_never_sees_a_row_whose_reward_failed(algorithm):
    def loss(rollouts, logp_BT):
        seen.extend(completion.sample.prompt for completion in rollouts.completions)
        return -logp_BT

    with Learner(model(), algorithm=algorithm) as learner:
        seen, rollouts = [], learner.sample(["a", "b"], n=2, max_new_tokens=3)
        learner.backward(learner.score(rollouts, lambda prompt: 1 / (prompt == "a")), loss=loss)
        assert seen == ["a", "a"]
        with pytest.raises(UsageError, match="ZeroDivisionError"):
            learner.backward(learner.score(rollouts, lambda prompt: 1 / 0), loss=loss)


def test_a_wrong_learning_rate_is_refused_and_the_gradient_kept(learner):
    learner.backward(scored(learner))
    with pytest.raises(UsageError, match="learning_rate"):
        learner.step(float("nan"))
    assert learner.step()["grad_norm"] > 0
    with pytest.raises(UsageError, match=r"Set algorithm\.learning_rate"):
        Learner(model(), algorithm={"optimizer": {"id": "torch.optim:SGD", "args": {"lr": 0.5}}})
