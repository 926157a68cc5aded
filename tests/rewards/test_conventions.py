import asyncio
import copy
import functools

import cloudpickle
import numpy as np
import pytest

from rl4text import Completion, Sample, Score, UsageError
from rl4text.compat.rl4lms import BatchedRewardFunction, RewardFunction
from rl4text.rewards import LazyReward, RewardPool, base, load_reward
from rl4text.rewards.asynchronous import AsyncReward
from tests.envs import talk

CHAT = [{"role": "user", "content": "Hi"}]
SAMPLE = Sample("Q", ["a", "b"], meta={"data_source": "quiz", "extra_info": [1], "answer": "a"})
COMPLETION = Completion(SAMPLE, "<|go|>a", token_ids=(5, 6), finished=False, tool_calls=2, plain_text="a")


def seen(function, *completions, **args):
    """What a function that returns `locals()`, or a list of them, was given."""
    reward = load_reward(function, **args)
    return reward(list(completions or [COMPLETION]))[0].extras["seen"]


def show(**values):
    return {"score": 0, "seen": values}


def test_our_signature_sees_special_tokens_and_any_field_by_name():
    def reward(prompt, completion, ground_truth, references, meta, token_ids, finished, tool_calls, state, messages):
        return show(**locals())

    assert seen(reward) == {
        "prompt": "Q",
        "completion": "<|go|>a",
        "ground_truth": ["a", "b"],
        "references": ["a", "b"],
        "meta": SAMPLE.meta,
        "token_ids": (5, 6),
        "finished": False,
        "tool_calls": 2,
        "state": {},
        "messages": (),
    }


def test_verl_sees_plain_text_and_gets_its_other_names_in_kwargs():
    expected = {"data_source": "quiz", "ground_truth": ["a", "b"], "extra_info": [1], "text": "a", "scale": 2}
    assert seen(lambda solution_str, **kwargs: show(text=solution_str, **kwargs), scale=2) == expected


@pytest.mark.parametrize(("meta", "expected"), [({}, {}), ({"extra_info": None}, {}), ({"extra_info": []}, [])])
def test_only_a_missing_extra_info_becomes_a_dict(meta, expected):
    completion = Completion(Sample("Q", meta=meta), "a")
    assert seen(lambda solution_str, extra_info=None: show(info=extra_info), completion) == {"info": expected}


def test_verl_sees_the_whole_decoded_response_and_counts_its_turns():
    env = talk.make(tools=[talk.add])
    episode = talk.play(env, talk.call(a=40, b=2) + talk.call(a=1, b=1), "Done.")
    given = seen(lambda solution_str, extra_info: show(text=solution_str, **extra_info), episode.completion)
    assert given["text"] == env.tokenizer.decode(episode.ids, skip_special_tokens=True)
    assert "42" in given["text"]
    assert (given["num_turns"], given["raw_prompt"]) == (4, talk.CHAT)  # The prompt, two turns, one round of results.


def test_after_one_turn_verls_keys_can_be_looked_up_and_the_column_is_untouched():
    def reward(solution_str, extra_info):
        copies = extra_info, extra_info.copy(), copy.deepcopy(extra_info)
        assert all((info["num_turns"], info.get("rollout_reward_scores")) == (2, {}) for info in copies)
        assert ("tool_rewards" in extra_info, extra_info.get("other", 7), extra_info) == (True, 7, {"index": 3})
        return extra_info.pop("index")

    completion = Completion(Sample("Q", meta={"extra_info": {"index": 3}}), "a")
    assert load_reward(reward)([completion] * 2) == [Score(3.0)] * 2


def test_batched_verl_gets_a_list_of_each():
    def reward(data_sources, solution_strs, ground_truths, extra_infos):
        return [show(**locals())]

    expected = {"data_sources": ["quiz"], "solution_strs": ["a"], "ground_truths": [["a", "b"]], "extra_infos": [[1]]}
    assert seen(reward) == expected


def test_one_function_may_return_numbers_bools_none_and_dicts():
    results = iter([np.float32(-2.5), True, None, {"score": 10**9, "pred": "x"}])
    scores = load_reward(lambda solution_str: next(results))([COMPLETION] * 4)
    assert scores == [Score(-2.5), Score(1.0), Score(None), Score(1e9, extras={"pred": "x"})]


def test_trl_gets_columns_ids_and_the_trainers_state(monkeypatch):
    monkeypatch.setattr(base.progress, "step", 3)
    monkeypatch.setattr(base.progress, "max_steps", 9)

    def reward(completions, trainer_state, log_metric, log_extra, **rest):
        return [show(completions=completions, steps=(trainer_state.global_step, trainer_state.max_steps), **rest)]

    assert seen(reward) == {
        "completions": ["a"],
        "prompts": ["Q"],
        "completion_ids": [[5, 6]],
        "steps": (3, 9),
        "answer": ["a"],
        "data_source": ["quiz"],
        "extra_info": [[1]],
        "ground_truth": [["a", "b"]],
    }


def test_trl_gets_a_chat_completion_as_messages():
    answered = Completion(Sample(CHAT), "<|go|>Yo", plain_text="Yo")
    turns = [{"role": role, "content": "x"} for role in ("assistant", "tool", "assistant")]
    with_tools = Completion(Sample(CHAT), "xx", messages=CHAT + turns)
    given = seen(lambda completions: [show(got=completions)] * 2, answered, with_tools)
    assert given["got"] == [[{"role": "assistant", "content": "Yo"}], turns]


def test_a_column_that_only_other_rows_have_is_none():
    reward = load_reward(lambda completions, **columns: [level is None for level in columns["level"]])
    reward.prepare([SAMPLE, Sample("Q", meta={"level": 1})])
    assert cloudpickle.loads(cloudpickle.dumps(reward))([COMPLETION]) == [Score(1.0)]


def test_a_column_named_like_another_conventions_parameter_is_still_a_column():
    assert seen(lambda prompts, data_source: [show(source=data_source)]) == {"source": ["quiz"]}


def test_what_trl_logs_becomes_extras():
    def reward(completions, log_metric, log_extra):
        log_metric("hits", 1)
        log_metric("hits", 0)
        log_extra("parsed", ["x", "y"])
        return [1, None]

    assert load_reward(reward)([COMPLETION] * 2) == [
        Score(1.0, extras={"hits": 0.5, "parsed": "x"}),
        Score(None, extras={"hits": 0.5, "parsed": "y"}),
    ]


def test_nothing_that_trl_logs_fails_the_call():
    def reward(completions, log_metric, log_extra):
        log_metric("mean", float("nan")), log_metric("mean", 3), log_metric("word", "x"), log_extra("few", [])
        return [1]

    assert load_reward(reward)([COMPLETION]) == [Score(1.0, extras={"mean": 3, "word": "x", "few": []})]


def test_trls_environments_are_their_states_unless_a_column_has_that_name():
    reward = load_reward(lambda environments, **kwargs: [environment.points for environment in environments])
    reward.prepare([SAMPLE])
    assert reward([Completion(SAMPLE, "", state={"points": 4})]) == [Score(4.0)]
    listed = Completion(Sample("Q", meta={"environments": "x"}), "")
    assert seen(lambda completions, environments: [show(got=environments)], listed) == {"got": ["x"]}


def test_a_required_column_that_no_sample_has_is_refused():
    with pytest.raises(UsageError, match=r"needs answers.*Did you mean answer\?"):
        load_reward(lambda completions, answers: []).prepare([SAMPLE])


@pytest.mark.parametrize(
    "function", [lambda completion, references: 0, lambda solution_strs, ground_truths: 0, lambda ground_truth: 0]
)
def test_a_required_ground_truth_that_no_sample_has_is_refused(function):
    with pytest.raises(UsageError, match="needs a ground truth"):
        load_reward(function).prepare([Sample("Q")])


def test_an_optional_ground_truth_is_not_needed():
    assert not load_reward(lambda completion, ground_truth=None: 0).needs_ground_truth


@pytest.mark.parametrize("result", [[1.0], "11", 1.0, [1.0, "1"]])
def test_a_batch_function_that_returns_the_wrong_thing_is_named(result):
    def my_batch(completions):
        return result

    with pytest.raises((TypeError, ValueError), match="my_batch returned"):
        load_reward(my_batch)([COMPLETION] * 2)


def test_only_functions_of_lists_may_compare_their_rows():
    single, listed = load_reward(lambda completion: 0), load_reward(lambda completions: [])
    assert (single.scope, single.batch_size, listed.scope) == ("completion", 1, "auto")


def test_calls_of_an_async_function_overlap():
    everyone = asyncio.Barrier(3)

    async def meet(solution_str, bonus):
        await everyone.wait()
        return len(solution_str) + bonus

    reward = load_reward(functools.partial(meet, bonus=1)).with_options(timeout=20)
    assert isinstance(reward, AsyncReward)
    assert reward([COMPLETION] * 3) == [Score(2.0)] * 3


def test_an_async_object_of_lists_sees_all_its_rows():
    class Counter:
        async def __call__(self, completions):
            return [len(completions)] * len(completions)

    reward = load_reward(Counter())
    assert (reward.name, reward.scope, reward([COMPLETION] * 2)) == ("Counter", "auto", [Score(2.0)] * 2)


def test_positional_only_parameters_are_filled():
    assert seen(lambda prompt, completion, /, n: show(got=(prompt, completion, n)), n=1) == {"got": ("Q", "<|go|>a", 1)}


def test_args_and_a_partials_keywords_win_over_columns():
    def reward(completions, answer):
        return [show(answer=answer)]

    assert seen(reward, answer="z") == seen(functools.partial(reward, answer="z")) == {"answer": "z"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completoin: 0, "completoin is not a known name. Did you mean completion?"),
        (lambda solution_str, threshold: 0, "threshold is not a known name"),
        (lambda *args, **kwargs: 0, "none of its parameters has a known name"),
        (max, "none of its parameters has a known name"),
    ],
)
def test_a_signature_that_fits_no_convention_is_refused(function, message):
    with pytest.raises(UsageError, match="unsupported signature") as caught:
        load_reward(function)
    assert message in str(caught.value)


class Letters:
    """A vocabulary in which 0 is the special token that ends a text."""

    def token(self, id):
        return "$abc"[id]

    def decode(self, ids, *, skip_special=False):
        return "".join(self.token(id) for id in ids if id or not skip_special)


class Steps(RewardFunction):
    def __call__(self, old, act, new, is_last, info=None):
        if not is_last:
            return 10 * len(old.context_text) + act
        return show(old=old.action_history, new=new.action_history, act=act, text=new.context_text, info=info)


def so_far(ids, done):
    return Completion(SAMPLE, Letters().decode(ids, skip_special=True), token_ids=ids, done=done)


@pytest.mark.parametrize("make", [lambda: Steps(), lambda: Steps, lambda: LazyReward(lambda: Steps())])
def test_an_rl4lms_class_is_called_on_every_token_and_once_with_done(make):
    reward = load_reward(make())
    reward._bind(Letters())
    assert reward._has_per_token()
    reward = cloudpickle.loads(cloudpickle.dumps(reward))
    steps = [so_far([3], False), so_far([3, 1], False), so_far([3, 1, 0], True)]
    assert [reward.per_token(step) for step in steps] == [3, 11, 0]
    expected = {"old": ["c", "a"], "new": ["c", "a", "$"], "act": 0, "text": "ca", "info": SAMPLE.meta}
    assert reward(steps[-1:])[0].extras["seen"] == expected


def test_without_a_tokenizer_an_rl4lms_class_sees_words():
    assert seen(Steps, Completion(SAMPLE, "one two"))["new"] == ["one", "two"]


def test_a_batched_rl4lms_class_gets_its_lists_by_position():
    class Lists(BatchedRewardFunction):
        def __call__(self, a, b, c, d, e=None):
            return [show(got=(a, b, c, d, e))]

    assert seen(Lists) == {"got": (["Q"], ["a"], [["a", "b"]], [True], [SAMPLE.meta])}
    assert not load_reward(Lists)._has_per_token()


def test_without_the_column_extra_info_is_false_as_an_empty_dict_is():
    def reward(solution_str, extra_info):
        return show(index=extra_info["index"] if extra_info else "none")

    assert seen(reward, Completion(Sample("Q"), "a")) == {"index": "none"}


def test_nan_from_a_trl_function_means_that_it_does_not_apply():
    def partial(completions):
        return [float("nan"), np.float32("nan"), 1.0]

    async def waiting(completions):
        return partial(completions)

    for function in partial, waiting:
        with RewardPool(function, n_workers=0, scope="group") as pool:
            assert pool([COMPLETION] * 3) == [Score(None), Score(None), Score(1.0)]
