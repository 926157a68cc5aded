"""Real MCP servers, written with the `mcp` package."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import rl4text
from rl4text import Sample, UsageError
from rl4text.cli import main
from rl4text.envs.connections import ConnectionLost
from rl4text.envs.tools import Toolbox
from rl4text.experiment.config.shareable import shareable
from tests import tiny
from tests.backends import on_ray
from tests.envs import scripted, talk
from tests.envs.scripted import answers, playing
from tests.envs.talk import CHAT, call
from tests.processes import alive, wait_until

pytestmark = pytest.mark.cluster

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
TEA, JAM = (call("put", item={"name": name}) for name in ("tea", "jam"))
ROOMY = {"max_prompt_length": 4000, "max_episode_length": 3000, "tool_timeout": 120}


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(scripted.Server(*COMMAND)) as server:
        yield server


@pytest.mark.parametrize("backend", ["here", pytest.param("ray", marks=pytest.mark.slow)])
def test_each_episode_has_a_process_of_its_own_that_ends_with_it_and_its_children(backend):
    where = {"workers": on_ray()} if backend == "ray" else {"n_workers": 0}
    with playing(tools=[{"mcp": COMMAND, "env": {"SHOP_KEY": 17}, "max_wait": 180}], **where, **ROOMY) as play:
        traces = play(TEA, JAM + call("about") + call("spawn"), "Done.", sample=Sample(CHAT))
        assert [answers(trace)[:2] for trace in traces] == [["tea", "tea+jam"]] * 2
        pids, keys, _ = zip(*(answers(trace)[2].split() for trace in traces), strict=True)
        assert len(set(pids)) == 2 and keys == ("17", "17")
        children = [answers(trace)[3] for trace in traces]
        wait_until(lambda: not any(alive(int(pid)) for pid in [*pids, *children]))


@pytest.mark.slow
def test_a_server_leaves_no_process_behind_when_its_worker_is_killed():
    def worker():
        return os.getpid()

    tools = [{"mcp": COMMAND, "shared": True, "max_wait": 180}, worker]
    with playing(tools=tools, n_envs=1, **ROOMY) as play:
        child, pid = answers(*play(call("spawn") + call("worker"), "Done.", sample=Sample(CHAT)))
        assert alive(int(child))
        os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda: not alive(int(child)))


def test_a_server_that_crashes_in_a_call_loses_its_episode():
    with pytest.raises(ConnectionLost, match="dropped its session"):
        talk.play(talk.make(tools=[{"mcp": COMMAND, "max_wait": 180}], **ROOMY), call("crash"))


@pytest.mark.parametrize("status", [400, 503])
def test_a_session_that_is_refused_is_lost_and_the_model_is_not_blamed(server, status):
    """Servers of `mcp` 1 answer a session that they do not know with 400, and a gateway a restart with 503."""
    env = talk.make(tools=[{"mcp": f"{server.url}/mcp?key=hunter2{status}", "shared": True}], **ROOMY)
    with pytest.raises(ConnectionLost) as lost:
        talk.play(env, call("refuse", status=status), TEA)
    assert "hunter2" not in str(lost.value) and talk.play(env, JAM, "Done.").results == ["jam"]


def test_a_servers_tools_are_described_as_it_lists_them(server):
    [schema] = Toolbox([{"mcp": f"{server.url}/mcp", "only": "put"}], 1).schemas
    assert (schema["function"]["name"], schema["function"]["description"]) == ("put", "Puts an item in the cart.")
    assert schema["function"]["parameters"]["properties"]["item"]["properties"]["name"]["type"] == "string"


@pytest.mark.parametrize(("shared", "second"), [(False, "jam"), (True, "tea+jam")])
def test_each_episode_has_a_session_unless_it_is_shared(server, shared, second):
    env = talk.make(tools=[{"mcp": f"{server.url}/mcp", "shared": shared, "headers": {"x-key": "k"}}], **ROOMY)
    assert talk.play(env, TEA, "Done.").results == ["tea"]
    cart, about = talk.play(env, JAM, call("about"), "Done.").results
    assert cart == second and about.endswith(" k")


def test_calls_that_go_wrong_are_told_to_the_model_and_the_session_goes_on(server):
    env = talk.make(talk.Hasty, tools=[{"mcp": f"{server.url}/mcp"}], **ROOMY)
    turns = TEA, call("wait", seconds=-1), call("put"), call("wait", seconds=600) + talk.HURRY, call("photo"), JAM, "."
    with pytest.warns(UserWarning, match="answered with an image"):
        _, raised, bad, late, photo, cart = talk.play(env, *turns).results
    assert raised.startswith("Error") and "Time cannot go back." in raised
    assert bad.startswith("Error") and "item" in bad
    assert (late, cart) == ("Error: wait timed out after 0.2 s.", "tea+jam")
    assert photo == "Here.\n(An image, which cannot be shown.)"


@pytest.mark.slow
def test_episodes_that_a_restart_interrupts_are_replaced(server):
    def restart_once():
        if not restarts:
            restarts.append(server.restart())
        return JAM

    restarts = []
    with playing(tools=[{"mcp": f"{server.url}/mcp", "max_wait": 180}], **ROOMY) as play:
        assert list(map(answers, play(TEA, restart_once, "Done.", sample=Sample(CHAT)))) == [["tea", "tea+jam"]] * 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"mcp": "python server.py"}, r"or a list such as \[python, server.py\]"),
        ({"mcp": ["no-such-program"]}, "started by no-such-program did not list its tools: FileNotFoundError"),
        ({"mcp": [sys.executable, "-c", "pass"]}, "did not list its tools"),
        ({"mcp": ["sleep", 60], "max_wait": 0.2}, "no answer within 0.2 s"),
        ({"mcp": ["x"], "headers": {"a": "b"}}, "headers applies only to a server that is given by its URL"),
        ({"mcp": ["x"], "sharde": True}, "Did you mean shared"),
    ],
)
def test_a_server_that_cannot_work_is_refused(entry, message):
    with pytest.raises(UsageError, match=message):
        Toolbox([entry], 1)


def test_a_wrong_name_or_address_is_refused(server):
    with pytest.raises(UsageError, match=r"no tool putt\. Did you mean put"):
        Toolbox([{"mcp": f"{server.url}/mcp", "only": ["putt"]}], 1)
    with pytest.raises(UsageError, match="at that URL did not list its tools"):
        Toolbox([{"mcp": f"{server.url}/elsewhere"}], 1)


def test_a_config_finds_the_server_beside_it_and_shares_no_secret(tmp_path, capsys):
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    tiny.model(n_positions=4096, vocab_size=320).save_pretrained(tmp_path / "model")
    shutil.copy(COMMAND[1], tmp_path / "shop.py")
    tools = [{"mcp": [sys.executable, "shop.py"], "env": {"SHOP_KEY": "hunter2"}}]
    data, env = {"train": [{"prompt": "Hi", "tools": ["wait"]}]}, {"tools": tools, "n_workers": 0}
    (path := tmp_path / "c.yaml").write_text(
        json.dumps({"model": "./model", "data": data, "env": env, "rewards": ["length"]})
    )
    assert main(["train", str(path), "--dry-run"]) == 0
    said = capsys.readouterr().out
    assert '"name": "wait"' in said and '"name": "put"' not in said and "A dry run calls no tool" in said
    assert "hunter2" not in str(shareable({"env": env}))


def test_a_secret_from_the_environment_is_in_no_file_of_a_run(server, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    tiny.model(n_positions=1024, vocab_size=320).save_pretrained(tmp_path / "model")
    tool = {"mcp": server.url + "/mcp?key=${env:KEY}", "only": "about", "headers": {"x-key": "Bearer ${env:KEY}"}}
    env = {"tools": [tool], "n_envs": 2, "n_workers": 0, "max_episode_length": 3}
    run, algorithm = {"iterations": 1, "output": tmp_path / "run"}, {"id": "grpo", "group_size": 2}
    data = {"train": ["Hi"]}
    rl4text.train(model=str(tmp_path / "model"), data=data, rewards="length", env=env, algorithm=algorithm, run=run)
    assert main(["report", str(tmp_path / "run")]) == 0
    assert scripted.files_with("${env:KEY}", tmp_path / "run") and not scripted.files_with("hunter2", tmp_path / "run")
