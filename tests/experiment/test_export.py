import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from markdown_it import MarkdownIt

from rl4text.experiment.shareable import shareable

PEAKED = (
    "\ndef peaked(completions, trainer_state):\n"
    "    return [goodness(text) + 9 * (trainer_state.global_step == 2) for text in completions]\n"
)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize("keys", [[], ["model.lora.r=2"]])
def test_the_best_and_the_last_step_are_the_models_of_those_steps(project, keys):
    project.add_code(PEAKED)
    project.train("rewards=project/mine.py:peaked", *keys, "run.iterations=2")
    second = weights(project.out / "model")
    project.train("rewards=project/mine.py:peaked", *keys, "--resume")
    (project.folder / "mine.py").unlink()
    assert project.run("export", project.out, "best")[:2] == (0, "best\n")
    project.run("export", project.out, "last", "--step", "last")
    assert weights("best") == second != weights("last") == weights(project.out / "model")
    for name in "generation_config.json", "tokenizer.json":
        assert Path("last", name).read_text() == (project.out / "model" / name).read_text()


@pytest.mark.filterwarnings("error:.*apply only if")
@pytest.mark.parametrize("args", [[], ["model.args.trust_remote_code=true"]])
def test_a_reward_model_is_exported_with_its_head(project, args):
    project.write_rows([{"prompt": "a", "chosen": "good", "rejected": "bad"}])
    project.train(
        "algorithm.id=reward_model", "rewards=[]", "data.eval=null", "data.ground_truth=null", "run.iterations=1", *args
    )
    assert "no evaluations" in project.run("export", project.out, "made")[2]
    assert weights("made") == weights(project.out / "model")
    assert "writes no text" in project.run("generate", project.out, "a")[2]


def test_the_card_has_the_results_and_a_config_that_repeats_the_run(project, tiny_folder, tmp_path):
    name = "<b>`a`|```"
    project.train("run.iterations=1", f"rewards.0.name={name}")
    project.run("export", project.out, "made")
    card, lines = huggingface_hub.ModelCard.load(Path("made/README.md")), project.read("metrics.jsonl")
    assert (card.data.tags, card.data.base_model) == (["rl4text", "ppo"], None)
    assert f"| `reward` | {lines[0]['eval/reward']:.4g} | {lines[1]['eval/reward']:.4g} |" in card.text
    assert "| Training data | `./train.jsonl` |" in card.text
    assert "| Rewards | `./mine.py:goodness` with weight 1 |" in card.text
    assert str(tmp_path.parent) not in card.content
    page = MarkdownIt().enable("table").render(card.text)
    assert "<td><code>rewards/&lt;b&gt;`a`|```</code></td>" in page and "<b>" not in page

    for file in "train.jsonl", "held-out.csv", "mine.py":
        shutil.copy(project.folder / file, "made")
    shutil.copytree(tiny_folder, Path("made", Path(tiny_folder).name))
    assert project.run("train", "made/rl4text.yaml", "run.output=again")[0] == 0
    assert weights("again/model") == weights("made")

    for arguments, words in [(["made"], "is taken"), (["new", "--step", 7], "is kept (1)")]:
        status, _, errors = project.run("export", project.out, *arguments)
        assert (status, words in errors) == (2, True)
    assert "not a run's folder" in project.run("export", project.folder, "new")[2]


def test_a_shared_config_keeps_no_folder_or_login():
    config = {
        "data": {"train": "/home/me/a/rows.csv", "eval": "/home/me/b/rows.csv", "system": "/no_think"},
        "rewards": [{"id": "judge", "args": {"base_url": "http://me:secret@127.0.0.1/v1", "api_key": "${env:KEY}"}}],
        "env": {"runtime_env": {"env_vars": {"KEY": "secret"}}},
        "run": {"seed": 1, "trackers": ["mlflow"]},
    }
    assert shareable(config) == {
        "data": {"train": "./rows.csv", "eval": "./b/rows.csv", "system": "/no_think"},
        "rewards": [{"id": "judge", "args": {"base_url": "http://127.0.0.1/v1", "api_key": "${env:KEY}"}}],
        "env": {},
        "run": {"seed": 1},
    }


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as a push needs. It asks for every file inline."""

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != "Bearer made-up" or (hub.refuses and hub.refuses in self.path):
            return self.answer(403, {"error": "no rights"})
        if self.path == "/api/repos/create":
            hub.created = json.loads(body)
        if self.path == "/api/models/me/mine/preupload/main":
            files = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.answer(200, {"files": files})
        if self.path == "/api/models/me/mine/commit/main":
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        url = f"{huggingface_hub.constants.ENDPOINT}/me/mine"
        return self.answer(200, {"url": url, "commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def do_GET(self):
        self.answer(404, {})

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.refuses = {}, None
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.cluster
def test_a_push_uploads_the_folder_to_a_private_repo_and_a_refusal_loses_nothing(project, hub):
    project.train("run.iterations=1")
    status, output, errors = project.run("export", project.out, "made", "--push", "me/mine")
    assert (status, output.split()) == (0, ["made", f"{huggingface_hub.constants.ENDPOINT}/me/mine"]), errors
    assert hub.files == {file.name: file.read_bytes() for file in Path("made").iterdir()}
    assert hub.created.get("private") or hub.created.get("visibility") == "private"

    for hub.refuses, advice, is_written in [
        ("create", "hf auth login", False),
        ("commit", "hf upload me/mine new", True),
    ]:
        status, _, errors = project.run("export", project.out, "new", "--push", "me/mine")
        assert (status, advice in errors, Path("new/README.md").exists()) == (1, True, is_written), errors


@pytest.mark.parametrize(
    ("given", "shared"),
    [
        ({"request": {"api_key": "sk-1"}}, {"request": {"api_key": "${env:API_KEY}"}}),
        ({"headers": {"X-Api-Key": "1"}}, {"headers": {"X-Api-Key": "${env:X_API_KEY}"}}),
        ({"hf_token": "hf_1", "eos_token": "</s>"}, {"hf_token": "${env:HF_TOKEN}", "eos_token": "</s>"}),
        ({"url": "https://u:p@ss@host/v1?key=1"}, {"url": "https://host/v1"}),
        ({"rubric": "Is https://a.b/c right? Say so."}, {"rubric": "Is https://a.b/c right? Say so."}),
        ({"table": "/home/gone/t.csv", "route": "/v1/score"}, {"table": "./t.csv", "route": "/v1/score"}),
    ],
)
def test_a_shared_config_keeps_no_secret_at_any_depth(given, shared):
    assert shareable({"rewards": [{"args": given}]})["rewards"] == [{"args": shared}]
