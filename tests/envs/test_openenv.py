"""A real OpenEnv server, from the environment that `make test-slow` builds."""

import contextlib
import json
from pathlib import Path

import pytest

import rl4text
from rl4text import Sample, UsageError
from rl4text.envs import openenv, pooled
from rl4text.envs.openenv import OpenEnvAdapter, OpenEnvSettings, _Opening, find_server
from rl4text.errors import RunError
from rl4text.experiment.config.shareable import shareable
from tests import tiny
from tests.envs import scripted, talk
from tests.envs.scripted import answers, paid
from tests.envs.talk import CHAT, call

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture(scope="module")
def server(openenv_python):
    command = openenv_python, "-I", Path(__file__).with_name("openenv_server.py")
    with contextlib.closing(scripted.Server(*command)) as server:
        yield server


def playing(server, name, args=(), **options):
    found = find_server(f"{server.url}/{name}", OpenEnvSettings(**dict(args)))
    return scripted.playing(kind=OpenEnvAdapter, server=found, **{"n_workers": 0} | options)


def test_a_turn_is_an_action_of_one_text_and_episodes_queue_for_the_one_session(server):
    with playing(server, "echo", n_envs=4) as play:
        traces = play("<think>Hm.</think> tea", "jam", sample=Sample(CHAT, meta={"word": "tea", "seed": 5}))
    for trace in traces:
        assert trace.completion.sample.prompt_text == "Hi\n\ntext: Say tea.\nsecret: 5"
        assert (answers(trace), paid(trace)) == (["text: Turn 1.", "text: Turn 2."], [1.25, 0.25])


def test_an_action_with_fields_is_a_tool_and_done_ends_the_episode(server):
    turns = call("step", steps="far"), call("step", steps=-1), call("step", steps=1) + call("step", steps=2) * 2
    with playing(server, "line", system="Play.") as play:
        one, other = play(*turns)
    assert one.completion.sample.prompt[0] == {"role": "system", "content": "Play."}
    assert one.completion.sample.prompt != other.completion.sample.prompt
    invalid, *others = answers(one)
    assert invalid.startswith("Error: steps: Input should be a valid integer")
    assert others == [
        "Error: There is no way back.",
        "text: At 1.",
        "text: At 3.",
        "Error: not run, as the episode is over.",
    ]
    assert paid(one) == [0, 0, 4] and one.completion.finished and one.completion.state["text"] == "At 3."


def test_the_last_turns_action_is_taken_and_the_first_observation_is_state(server):
    with playing(server, "line", n_envs=1, max_turns=1) as play:
        assert paid(*play(call("step", steps=2))) == [2]
        assert play("No move.")[0].completion.state["text"] == "Go to 3."


def test_a_servers_own_tools_are_the_models(server):
    with playing(server, "shop") as play:
        for trace in play(call("put", item="tea"), call("put", item="jam") + call("put"), "Done.", sample=Sample(CHAT)):
            assert answers(trace)[:2] == ["tea", "tea+jam"] and answers(trace)[2].startswith("Error: ")
        with pytest.raises(UsageError, match="reset gave no text"):
            play("Done.")


def test_a_slow_server_that_restarts_costs_no_episode(server):
    def restart_once():
        if not restarts:
            restarts.append(server.restart())
        return "hi"

    restarts = []
    with playing(server, "echo", {"observation": "text"}, n_workers=1) as play:
        for trace in play("no", restart_once, sample=Sample(CHAT)):
            assert (answers(trace), paid(trace)) == (["Turn 1.", "Turn 2."], [0.25, 1.25])
        play.envs.timeout = 3  # Only now, as the worker's first episodes have imported all that they need.
        slow = play("hi", "hi", sample=Sample(CHAT, meta={"delay": 3.5}), n_episodes=1)
        assert paid(*slow) == [1.25, 1.25]


def test_a_server_that_never_answers_fails_only_its_episodes(server):
    with playing(server, "echo", n_envs=1) as play:
        [patient] = play.envs.ask("get", [(0, "_server")])
        play.envs.ask("assign", [(0, "_server", patient._replace(settings=OpenEnvSettings(max_wait=1)))])
        [trace] = play("hi", "hi", sample=Sample(CHAT, meta={"delay": 5}))
        assert "1 s, its max_wait" in trace.score.error
        play.envs.ask("assign", [(0, "_server", patient)])
        assert paid(*play("hi", "hi", sample=Sample(CHAT))) == [1.25, 1.25]


def holding_a_session(server, name):
    env = talk.make(OpenEnvAdapter, server=find_server(f"{server.url}/{name}", OpenEnvSettings()))
    env.reset(options={"sample": Sample(CHAT)})
    return contextlib.closing(env)


def test_a_server_that_others_keep_full_is_pointed_out_and_given_up(server, caplog, monkeypatch):
    def impatient(opening, seconds):
        """To it, `max_wait` has passed as soon as the user has been told."""
        return check(opening, 301 if "is full, and episodes wait" in caplog.text else seconds)

    check = _Opening.check
    with holding_a_session(server, "echo"), holding_a_session(server, "shop"), monkeypatch.context() as patch:
        patch.setattr(_Opening, "check", impatient)
        patch.setattr(pooled, "LONG_WAIT", 0)
        patch.setattr(openenv, "LONG_WAIT", 0)
        with playing(server, "echo") as play:
            assert all("kept the OpenEnv server full for 300 s" in trace.score.error for trace in play("hi"))
        caplog.clear()
        with pytest.raises(RunError, match="full for 300 s"):
            find_server(f"{server.url}/shop", OpenEnvSettings())


def test_a_run_trains_and_evaluates_on_a_server_with_one_session(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    tiny.model(n_positions=512, vocab_size=320).save_pretrained(tmp_path / "model")
    env = {"id": f"openenv:{server.url}/echo", "n_envs": 4, "n_workers": 0, "max_turn_length": 3}
    env["args"] = {"headers": {"Authorization": "Bearer ${env:KEY}"}}
    run, algorithm = {"iterations": 2, "output": tmp_path / "run"}, {"id": "grpo", "group_size": 2, "max_staleness": 1}
    rl4text.train(model=str(tmp_path / "model"), env=env, algorithm=algorithm, eval={"limit": 3}, run=run)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["reward/failed"], last["reward/mean"], last["eval/reward"]) == (2, 0, 0.5, 0.5)
    assert not scripted.files_with("hunter2", tmp_path / "run")
    assert str(server.port) not in str(shareable({"env": env}))


def test_a_wrong_address_or_field_is_refused(server):
    with pytest.raises(UsageError, match=r"env.id: no OpenEnv server answers at that URL \(status 404\)"):
        find_server(f"{server.url}/none", OpenEnvSettings())
    with pytest.raises(UsageError, match=r"no field txt\. Did you mean text"):
        find_server(f"{server.url}/echo", OpenEnvSettings(observation="txt"))
