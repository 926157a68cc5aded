"""Reward functions written for the verifiers library."""

import pytest

from rl4text import Completion, Sample, UsageError
from rl4text.rewards import load_reward
from tests.envs import talk

SAMPLE = Sample("What is 2 + 3?", meta={"answer": "5", "info": '{"level": 2}'})


def given(function, completion):
    [score] = load_reward(function)([completion])
    return score.extras["seen"]


@pytest.fixture(scope="module")
def episode():
    return talk.play(
        talk.make(tools=[talk.add]), talk.call(a=2, b=3), "<think>Hm.</think> 5\n", sample=SAMPLE
    ).completion


def test_a_rubrics_function_gets_messages_and_the_rows_parts(episode):
    def rubric(completion, answer, info, **kwargs):
        return {"score": 0, "seen": (completion, answer, info, kwargs["prompt"], kwargs["state"]["answer"])}

    question = [{"role": "user", "content": SAMPLE.prompt}]
    expected = [{"role": "assistant", "content": "Six."}], "5", {"level": 2}, question, "5"
    assert given(rubric, Completion(SAMPLE, "Six.")) == expected
    assert [message["role"] for message in given(rubric, episode)[0]] == ["assistant", "tool", "assistant"]


def test_a_tasks_method_gets_its_data_and_a_trace(episode):
    class Task:
        async def correct(self, trace, task):
            [call] = trace.assistant_messages[0].tool_calls
            seen = self.data.answer, task.prompt_text, trace.last_reply, trace.num_turns, call.name, call.arguments
            return {"score": 0, "seen": (*seen, trace.tool_messages[0].content, len(trace.messages))}

    assert given(Task.correct, episode) == ("5", SAMPLE.prompt, "5", 2, "add", '{"a": 2, "b": 3}', "5", 4)


@pytest.mark.parametrize(
    "function", [lambda completion, answer: answer in completion, lambda completion, answer: completion == answer]
)
def test_a_function_that_expects_a_text_is_told_so(function):
    with pytest.raises(TypeError, match="a list of messages"):
        load_reward(function)([Completion(SAMPLE, "5")])


def test_an_answer_that_is_optional_or_given_leaves_the_text_a_text():
    def ours(completion, answer="5"):
        return answer in completion

    assert load_reward(ours)([Completion(SAMPLE, "5")])[0].value == 1
    assert (
        load_reward(lambda completion, answer: answer in completion, answer="5")([Completion(SAMPLE, "5")])[0].value
        == 1
    )


def test_what_cannot_be_supplied_is_refused_before_training():
    with pytest.raises(UsageError, match="needs answer"):
        load_reward(lambda completion, answer: 0).prepare([Sample("a")])
    with pytest.raises(UsageError, match="parser is not supplied"):
        load_reward(lambda completion, answer, parser: 0)
