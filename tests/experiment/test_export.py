import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from markdown_it import MarkdownIt
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rl4text.experiment.config.shareable import shareable
from rl4text.experiment.evaluation.standard_error import Figure
from rl4text.models.model import Policy
from tests import tiny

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
    before, after = (Figure.of(line, "eval/reward") for line in lines[:2])
    assert f"| `reward` | {before} | {after} |" in card.text and "±" in str(before)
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


def test_a_shared_config_keeps_no_folder_or_address():
    config = {
        "data": {"train": "/home/me/a/rows.csv", "eval": "/home/me/b/rows.csv", "system": "/no_think"},
        "rewards": [{"id": "judge", "args": {"base_url": "http://me:secret@127.0.0.1/v1", "api_key": "${env:KEY}"}}],
        "env": {"runtime_env": {"env_vars": {"KEY": "secret"}}},
        "run": {"seed": 1, "trackers": ["mlflow"]},
    }
    assert shareable(config) == {
        "data": {"train": "./rows.csv", "eval": "./b/rows.csv", "system": "/no_think"},
        "rewards": [{"id": "judge", "args": {"base_url": "${env:BASE_URL}", "api_key": "${env:KEY}"}}],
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


def test_a_shared_config_keeps_only_texts_that_are_known_to_be_harmless(project):
    own = {"github_token": "s", "api_keys": ["s", "s"], "db": {"dsn": "s:${env:A}"}, "key": "${env:A}", "n": 2}
    config = {
        "model": {"name": "org/m", "args": {"dtype": "auto", "proxies": {"http": "s"}}, "lora": {"bias": "all"}},
        "data": {"train": [{"prompt": "s"}], "map_args": {"table": str(project.config), "salt": "s"}, "system": "Hi"},
        "rewards": [
            {"id": "<mine>", "args": own, "when": {"kind": "chat"}},
            {"id": "judge", "args": {"rubric": "Be fair.", "request": {"user": "s"}}},
        ],
        "env": {"args": {"login": "s"}},
        "algorithm": {"id": "a.py:Mine", "lr_schedule": "linear", "webhook": "s"},
    }
    hidden = {"github_token": "${env:GITHUB_TOKEN}", "api_keys": ["${env:API_KEYS_0}", "${env:API_KEYS_1}"]}
    assert shareable(config) == {
        "model": config["model"] | {"args": {"dtype": "auto", "proxies": {"http": "${env:HTTP}"}}},
        "data": {"train": "<1 rows>", "map_args": {"table": "./config.yaml", "salt": "${env:SALT}"}, "system": "Hi"},
        "rewards": [
            {"id": "<mine>", "args": own | hidden | {"db": {"dsn": "${env:DSN}"}}, "when": {"kind": "chat"}},
            {"id": "judge", "args": {"rubric": "Be fair.", "request": {"user": "${env:USER}"}}},
        ],
        "env": {"args": {"login": "${env:LOGIN}"}},
        "algorithm": {"id": "a.py:Mine", "lr_schedule": "linear", "webhook": "${env:WEBHOOK}"},
        "run": {},
    }


def test_no_secret_or_folder_is_in_an_export_a_report_or_what_a_resume_says(project, tmp_path):
    project.add_code("def keyed(prompt, db_password):\n    return 1 if prompt != 'c' else {}[db_password]")
    keys = "train", project.config, "rewards.0.id=project/mine.py:keyed", "model.lora.r=2", "--resume"
    project.run(*keys, "rewards.0.args.db_password=hunter2", "run.iterations=1", "run.max_failure_rate=1")
    project.run("report", project.out)
    page = (project.out / "report.html").read_text()
    assert "KeyError" in page and "hunter2" not in page
    status, _, errors = project.run(*keys, "rewards.0.args.db_password=hunter3", "run.max_failure_rate=1")
    assert (status, "db_password" in errors, "hunter" in errors) == (0, True, False)
    assert project.run("export", project.out, "made")[0] == 0
    for file in filter(Path.is_file, Path("made").rglob("*")):
        assert b"hunter" not in file.read_bytes() and bytes(tmp_path.parent) not in file.read_bytes(), file
    assert "hunter" not in (project.out / "changes.jsonl").read_text()


def test_lora_in_bfloat16_is_exported_with_all_that_it_learnt_and_its_adapter(project):
    tiny.model("llama").bfloat16().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    project.train("model.name=base", "model.lora=true", "model.precision=bfloat16", "algorithm.learning_rate=1e-4")
    project.run("export", project.out, "made", "--step", "last")
    base = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    name = "model.layers.0.mlp.up_proj.weight"
    before = base.state_dict()[name].clone()
    learnt = peft.PeftModel.from_pretrained(base, "made/adapter").merge_and_unload().state_dict()[name] - before
    assert 0 < learnt.abs().mean() < 2**-9 * before.abs().mean()  # It is below bfloat16's rounding.
    for folder in "made", project.out / "model":
        kept = AutoModelForCausalLM.from_pretrained(folder).state_dict()[name] - before
        assert (kept - learnt).norm() < 1e-3 * learnt.norm()

    project.run("export", project.out, "half", "--step", "last", "--dtype", "bfloat16")
    half = {name: weight.bfloat16() for name, weight in load_file("made/model.safetensors").items()}
    torch.testing.assert_close(load_file("half/model.safetensors"), half, atol=0, rtol=0)


def test_an_empty_folder_is_filled_in_place_and_a_full_disk_gives_a_message(project, monkeypatch):
    def full(_, folder):
        folder.mkdir(exist_ok=True)
        (folder / "model.safetensors").touch()
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    project.train("run.iterations=1")
    Path("mount/lost+found").mkdir(parents=True)
    inode = Path("mount").stat().st_ino
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "save_pretrained", full)
        status, _, errors = project.run("export", project.out, "mount")
    assert (status, "Cannot write mount: " in errors, "No space left" in errors) == (1, True, True)
    assert [path.name for path in Path("mount").iterdir()] == ["lost+found"]
    assert project.run("export", project.out, "mount")[0] == 0
    assert (Path("mount").stat().st_ino, weights("mount")) == (inode, weights(project.out / "model"))
