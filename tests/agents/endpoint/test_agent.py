"""Users' functions and programs in real workers, on a tiny model."""

import json
import os
import sys
import threading

import pytest
import torch

from rl4text import Learner, UsageError
from rl4text.agents.endpoint.user_agent import UserAgent, printed_number, returned_number
from rl4text.data.load import load_rows
from rl4text.data.settings import DataSettings
from rl4text.envs.settings import EnvSettings
from tests import tiny
from tests.agents.endpoint import plain
from tests.processes import alive, wait_until

LATE = "did not call the model for"


def learner_for(agent, data=None, architecture="llama", **env):
    model = {"name": tiny.model(architecture), "tokenizer": tiny.tokenizer(), "precision": "float32"}
    env = {"agent": agent, "n_workers": 1, "max_prompt_length": 30, "max_episode_length": 30} | env
    return Learner(model, algorithm={"id": "grpo", "group_size": 2}, env=env, data=data or {})


def program(*arguments, **keys):
    return {"command": [sys.executable, plain.__file__, *arguments], **keys}


def outcomes(learner, prompts, **columns):
    """Returns each prompt's error, or else its reward and result."""
    rollouts = learner.sample([{"prompt": prompt, **columns} for prompt in prompts], n=1)
    is_program = any(isinstance(one.result, str) for one in rollouts.completions)
    rollouts = learner.score(rollouts, [printed_number if is_program else returned_number])
    pairs = zip(rollouts.completions, rollouts.scores, strict=True)
    return {one.sample.prompt: score.error or (score.value, one.result) for one, score in pairs}


def with_enough_time(play, *timely):
    """Returns `play(timeout)`, for the first timeout in which this machine lets the `timely` prompts' agents finish.

    One timeout serves all episodes, and a test has to wait it out for those that hang.
    """
    for timeout in 1, 4, 16, 64:
        found = play(timeout)
        if not any(LATE in str(found[prompt]) for prompt in timely):
            break
    return found


def checked_rollouts(agent, architecture):
    """Returns an agent's episodes, after holding each turn's log-probabilities against transformers'."""
    with learner_for(agent, architecture=architecture, max_prompt_length=60, max_episode_length=60) as learner:
        rollouts = learner.sample(["a b", "e"], n=2)
        net, again_BT = learner.policy.lm.net.eval(), learner.logprobs(rollouts)
    for row, completion in enumerate(rollouts.completions):
        segments, tokens_T, trained_T = rollouts.segments(row), rollouts.token_ids_BT[row], rollouts.trained_BT[row]
        parts = zip(segments, tokens_T.tensor_split([one.start for one in segments[1:]]), strict=True)
        expected_T = torch.cat([tiny.plain_logp(net, list(one.prompt_ids), part.tolist()) for one, part in parts])
        for found_BT in rollouts.logp_BT, again_BT:
            torch.testing.assert_close(found_BT[row][trained_T], expected_T[trained_T], atol=1e-4, rtol=0)
        assert sorted(tokens_T[trained_T].tolist()) == sorted(completion.token_ids)
    return rollouts


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_each_token_of_each_call_has_the_log_probability_that_transformers_gives_it(architecture):
    rollouts = checked_rollouts(plain.summarising, architecture)
    for row, completion in enumerate(rollouts.completions):
        _, second = rollouts.segments(row)
        assert tiny.tokenizer().decode(list(second.prompt_ids)).startswith("user : d")
        assert rollouts.token_ids_BT[row][rollouts.trained_BT[row]].tolist() == list(completion.token_ids)
        assert completion.result == list(completion.token_ids).count(tiny.GOOD) / 9


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_sub_agents_that_call_in_parallel_are_each_trained_on_once(architecture):
    rollouts = checked_rollouts(plain.branching, architecture)
    assert [len(rollouts.segments(row)) for row in range(4)] == [3] * 4


def test_256_def_agents_make_progress_together():
    def meet(base_url, api_key):
        plain.ask(base_url, api_key, "a", max_tokens=1)
        place = vars(plain).setdefault("everyone", threading.Barrier(256)).wait(250)
        plain.ask(base_url, api_key, "b", max_tokens=1)
        return place

    with learner_for(meet, n_envs=256, timeout=300) as learner:
        assert sorted(one.result for one in learner.sample(["a"], n=256).completions) == list(range(256))


either_kind = pytest.mark.parametrize("agent", [plain.unruly, program("unruly")], ids=["function", "program"])


def assert_children_end(folder, n_children):
    children = [int(path.name.split()[1]) for path in folder.glob("child *")]
    assert len(children) == n_children
    wait_until(lambda: not any(map(alive, children)))


@either_kind
def test_an_unruly_agent_fails_or_ends_only_its_own_episode_and_leaves_no_process(agent, tmp_path):
    prompts = ["works", "never calls", "raises", "calls without end", "calls without end, and never gives up"]
    with learner_for(agent, max_turns=3) as learner:
        found = outcomes(learner, prompts, folder=str(tmp_path))
        assert_children_end(tmp_path, 1)
        assert len(list(tmp_path.glob("began *"))) == len(prompts)
        assert outcomes(learner, ["works"], folder=str(tmp_path))["works"] == found["works"]
    assert found["works"] == (1, 1 if callable(agent) else "Working.\n1")
    assert "without an answer from the endpoint" in found["never calls"]
    assert "ValueError: on purpose" in found["raises"]
    assert found["calls without end"] == found["calls without end, and never gives up"] == (0, None)


@either_kind
def test_an_agent_that_hangs_fails_alone_and_leaves_no_process(agent, tmp_path):
    def play(timeout):
        (folder := tmp_path / str(timeout)).mkdir()
        with learner_for(agent, timeout=timeout) as learner:
            found = outcomes(learner, ["works", "hangs"], folder=str(folder))
            if not any(folder.glob("child *")):
                return {"works": LATE}
            assert_children_end(folder, 1)
        return found

    found = with_enough_time(play, "works")
    assert found["works"][0] == 1 and LATE in found["hangs"]


def test_a_coroutine_that_hangs_or_blocks_fails_alone(caplog):
    def play(timeout):
        with learner_for(plain.unruly_coroutine, timeout=timeout) as learner:
            return outcomes(learner, ["works", *late])

    late = "hangs", "blocks", "blocks while the model answers"
    found = with_enough_time(play, "works")
    assert found["works"] == (1, 1) and all(LATE in found[prompt] for prompt in late)
    assert "An episode was lost" not in caplog.text


def test_an_agent_that_takes_its_worker_down_fails_alone(tmp_path):
    with learner_for(plain.unruly) as learner:
        found = outcomes(learner, ["works", "exits"], folder=str(tmp_path))
    assert found["works"] == (1, 1) and "exited with status 3" in found["exits"]


def test_the_time_that_the_model_takes_is_not_the_agents(monkeypatch):
    def play(timeout):
        def slowly(request):
            threading.Event().wait(2 * timeout)
            return submit(request)

        with learner_for(plain.unruly_coroutine, timeout=timeout) as learner:
            submit = learner.sampler.submit
            monkeypatch.setattr(learner.sampler, "submit", slowly)
            return outcomes(learner, ["works"])

    assert with_enough_time(play, "works") == {"works": (1, 1)}


ROW = {"prompt": "a b", "city": "Oslo", "key": "Secret", "extra_info": {"answer": "Secret", "index": 4}}


def test_an_agent_is_handed_the_ground_truth_only_if_it_names_it():
    def inputs(agent):
        return UserAgent(EnvSettings(agent=agent).agent, data).inputs(load_rows([ROW], data, "rows")[0])

    data = DataSettings(ground_truth="key")
    unasked = {"prompt": "a b", "id": 1, "meta": {"city": "Oslo", "extra_info": {"index": 4}}}
    assert inputs(lambda **given: 0) == unasked
    assert inputs(lambda base_url, api_key, ground_truth, city: 0) == {"ground_truth": "Secret", "city": "Oslo"}
    assert inputs(program(fields="ground_truth")) == unasked | {"ground_truth": "Secret"}
    with learner_for(program("echo"), {"ground_truth": "key"}) as learner:
        assert json.loads(learner.sample([ROW], n=1).completions[0].result)[0] == unasked


@pytest.mark.parametrize(
    ("columns", "meta"),
    [
        ({"reward_model.ground_truth": "Secret", "extra_info.answer": "Secret"}, {}),
        ({"reward_model": '{"ground_truth": "Secret", "style": "rule"}'}, {"reward_model": '{"style": "rule"}'}),
        ({"extra_info": "{'answer': 'Secret', 'index': 4}"}, {"extra_info": '{"index": 4}'}),
        ({"steps": [{"question": "Why?", "Answer": "Secret"}]}, {"steps": [{"question": "Why?"}]}),
        ({"code": "{'a':  1}", "note": "[answer]"}, {"code": "{'a':  1}", "note": "[answer]"}),
    ],
)
def test_the_ground_truth_is_kept_out_of_meta_however_the_file_holds_it(columns, meta):
    [sample] = load_rows([{"prompt": "a", **columns}], data := DataSettings(), "rows")
    assert UserAgent(lambda meta, **_: 0, data).inputs(sample)["meta"] == meta


def test_a_program_gets_no_variable_that_leads_its_client_to_a_real_provider(monkeypatch):
    urls = "OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"
    unset = "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_BEDROCK", "OPENAI_PROXY"
    for name in (names := (*urls, *unset, "OPENAI_API_KEY", "ANTHROPIC_API_KEY")):
        monkeypatch.setenv(name, "the user's")
    with learner_for(program("echo", *names)) as learner:
        _, variables = json.loads(learner.sample(["a"], n=1).completions[0].result)
    assert "the user's" not in variables.values()
    assert all(variables[name].startswith("http://127.0.0.1:") for name in urls)


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_a_function_sends_no_traces_to_openai_unless_the_user_asks(monkeypatch, given, expected):
    def agent(base_url, api_key):
        plain.ask(base_url, api_key, "a", max_tokens=1)
        return os.getenv(name)

    name = "OPENAI_AGENTS_DISABLE_TRACING"
    monkeypatch.setenv(name, given) if given else monkeypatch.delenv(name, raising=False)
    with learner_for(agent) as learner:
        assert learner.sample(["a"], n=1).completions[0].result == expected


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"agent": lambda prompt: 1}, "must take base_url and api_key"),
        ({"agent": 3}, "should be a function"),
        ({"agent": {"comand": ["x"]}}, "Did you mean command"),
        ({"agent": plain.summarising, "tools": [plain.ask]}, "env.tools does not go with env.agent"),
    ],
)
def test_a_mistaken_agent_is_refused(env, message):
    with pytest.raises(UsageError, match=message):
        learner_for(**env)
