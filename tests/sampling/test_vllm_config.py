"""What is known about sampling on vLLM without a server."""

import pickle
import socket
from dataclasses import replace

import pytest
import stable_baselines3
import torch
import transformers
from safetensors.torch import load_file

from rl4text import RunError, TextPolicy, UsageError
from rl4text.models.model import policy_alone
from rl4text.models.settings import SERVER_KEYS, ModelSettings, Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.weights.load import auto_class_for
from rl4text.sampling.sampler import SamplingParams
from rl4text.sampling.vllm.command import ServeCommand
from rl4text.sampling.vllm.sampler import _expected
from rl4text.sampling.vllm.turns import log_kept_mass
from rl4text.sampling.vllm.weights import Exports, export, planned_adapter
from tests import tiny
from tests.experiment.conftest import project  # noqa: F401


@pytest.fixture
def silent():
    """The address of a port that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def dry_run(project, silent):  # noqa: F811
    keys = "--dry-run", "sampling.engine=vllm", f"sampling.url={silent}"
    return lambda *more: project.run("train", project.config, *keys, *more)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("algorithm.id=nlpo", "sampling.engine vllm cannot apply the mask of nlpo"),
        ("eval.sampling.num_beams=2", "vllm cannot do beam search, which eval.sampling.num_beams asks for"),
        ("sampling.temperature=0.001", "vllm cannot sample with sampling.temperature between 0"),
        ("eval.sampling.engine=builtin", "eval.sampling.engine cannot differ from sampling.engine"),
        ("sampling.url=null", "sampling.url is required with vllm"),
        ("sampling.url=localhost:8000", "should be an address such as http://localhost:8000"),
        ("sampling.url=http://localhost:port", "should be an address such as http://localhost:8000"),
        ('sampling.url=["http://a.invalid", "http://a.invalid/v1/"]', "sampling.url names one server twice"),
    ],
)
def test_a_dry_run_refuses_what_cannot_work(dry_run, key, words):
    status, _, errors = dry_run(key)
    assert status == 2 and words in errors


@pytest.mark.parametrize(
    ("net", "words"),
    [({"architecture": "t5"}, "an encoder-decoder model"), ({"vocab_size": 2000}, "has 1982 that its tokenizer lacks")],
)
def test_a_dry_run_refuses_models_that_vllm_cannot_serve(dry_run, net, words):
    tiny.model(**net).save_pretrained("unfit")
    tiny.tokenizer().save_pretrained("unfit")
    status, _, errors = dry_run("model.name=unfit")
    assert status == 2 and "sampling.engine vllm cannot" in errors and words in errors


def test_a_dry_run_refuses_images(dry_run, project):  # noqa: F811
    (project.folder / "cat.png").touch()
    project.write_rows([{"prompt": "a", "answer": "b", "images": ["cat.png"]}])
    status, _, errors = dry_run()
    assert status == 2 and "sampling.engine vllm cannot take prompts with images" in errors


@pytest.mark.parametrize(
    ("keys", "rank"),
    [
        ([], None),
        (["model.lora.r=20"], 32),
        (["model.lora.r=4", "model.lora.rank_pattern.c_fc=16"], 16),
        (["model.lora.use_dora=true"], None),
        (["model.lora.init_lora_weights=pissa"], None),
        (["model.lora=true", "sampling.merge_lora=true"], None),
    ],
)
def test_a_dry_run_prints_the_command_for_the_server(dry_run, tiny_folder, silent, keys, rank):
    variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 " if rank else ""
    flags = f"--host 127.0.0.1 --port {silent.rpartition(':')[2]} --logprobs-mode processed_logprobs --max-model-len 13"
    flags += " --gpu-memory-utilization 0.3"
    flags += f" --enable-lora --max-lora-rank {rank} --api-server-count 1" if rank else ""
    status, *printed = dry_run(*keys)
    assert status == 0
    assert f"VLLM_SERVER_DEV_MODE=1 {variable}vllm serve {tiny_folder} {flags}" in "".join(printed).splitlines()


def test_a_temperature_that_vllm_would_refuse_is_refused_at_the_start(dry_run):
    status, _, errors = dry_run("sampling.temperature=2.5")
    assert status == 2 and "cannot sample with sampling.temperature above 2" in errors


TEXT = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
FAMILIES = {
    "qwen3_moe": TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma4_text": TEXT | {"vocab_size_per_layer_input": 24, "hidden_size_per_layer_input": 8, "global_head_dim": 8},
    "mistral3": {"text_config": TEXT, "vision_config": VISION, "image_token_index": 23},
}


def with_lora(family, folder, silent, **lora):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    auto_class_for(config).from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    settings = ModelSettings(name=str(folder), lora=lora, precision="float32", device="cpu")
    return settings, policy_alone(settings, Sampling(engine="vllm", url=silent))


@pytest.mark.parametrize(
    ("family", "lora", "rank"),
    [("qwen3_moe", {}, None), ("qwen3_moe", {"target_parameters": []}, 8), ("gemma4_text", {}, 8), ("mistral3", {}, 8)],
)
def test_a_dry_run_knows_whether_the_run_will_send_the_adapter(family, lora, rank, tmp_path, silent):
    settings, policy = with_lora(family, tmp_path, silent, **lora)
    planned = ServeCommand.of(settings, policy.sampling, 2, planned_adapter(settings))
    assert planned.lora_rank == _expected(policy).command.lora_rank == rank


def test_an_adapter_is_sent_without_its_vision_layers(tmp_path, silent):
    _, policy = with_lora("mistral3", tmp_path, silent, target_modules="all-linear")
    trained = [name for name, weight in policy.named_parameters() if weight.requires_grad]
    export(policy, tmp_path / "sent", as_adapter=True)
    sent = load_file(tmp_path / "sent/adapter_model.safetensors")
    assert len(sent) == sum("language_model" in name for name in trained) < len(trained)
    assert all("language_model" in name for name in sent)


def test_an_address_alone_does_not_silently_leave_sampling_here(silent):
    with pytest.raises(UsageError, match=r"sampling\.url needs sampling\.engine: vllm"):
        Sampling.parse({"url": silent}, "sampling")


def test_trainers_and_generate_refuse_it_by_name_too(project, tiny_folder, silent):  # noqa: F811
    sampling = {"engine": "vllm", "url": silent}
    with pytest.raises(UsageError, match="cannot apply the mask of nlpo"):
        tiny.trainer("nlpo", sampling=sampling)
    with pytest.raises(UsageError, match="cannot sample from an encoder-decoder"):
        tiny.trainer(net=tiny.model("t5"), sampling=sampling)
    stock = stable_baselines3.PPO(TextPolicy, tiny.env(), policy_kwargs={"model": tiny_folder, "sampling": sampling})
    with pytest.raises(UsageError, match="cannot serve stock SB3's algorithms"):
        stock.learn(1)
    status, _, errors = project.run("generate", tiny_folder, "a", "sampling.engine=vllm", f"sampling.url={silent}")
    assert status == 2 and "cannot serve rl4text generate" in errors


def test_with_no_server_it_says_how_to_start_one_without_the_password_and_leaves_no_files(silent, tmp_path):
    sampling = {"engine": "vllm", "url": silent.replace("//", "//me:secret@"), "max_wait": 0.1}
    trainer = tiny.trainer(sampling=sampling | {"weights_folder": tmp_path})
    with pytest.raises(RunError, match=r"(?s)for 0\.1 s, which is sampling\.max_wait.*vllm serve") as caught:
        trainer.learn(1)
    assert silent in str(caught.value) and "secret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_settings_that_were_pickled_before_these_keys_have_their_defaults():
    old = Sampling(top_k=3)
    for key in SERVER_KEYS:
        del vars(old)[key]
    assert pickle.loads(pickle.dumps(old)).model_dump() == Sampling(top_k=3).model_dump()


def test_the_weights_of_a_killed_run_are_removed_and_those_of_a_live_one_stay(tmp_path):
    policy = tiny.trainer().learner.policy
    live = Exports(policy, str(tmp_path), as_adapter=False)
    first, second = live.write(0).folder, live.write(1).folder
    (killed := tmp_path / "rl4text-weights-0123/7").mkdir(parents=True)
    (unrelated := tmp_path / "mine/7").mkdir(parents=True)
    Exports(policy, str(tmp_path), as_adapter=False)
    assert [path.exists() for path in (first, second, killed.parent, unrelated)] == [False, True, False, True]
    assert (second / "model.safetensors").stat().st_mode == (second / "config.json").stat().st_mode


@pytest.mark.parametrize(
    ("keys", "token", "too_short", "mass"),
    [
        ({}, 1, False, 0.95),
        ({"top_k": 2}, 1, False, 0.7),
        ({"top_k": 2}, 3, False, 0.8),
        ({"top_k": 2, "temperature": 0}, 0, False, 0.95),
        ({"top_p": 0.8}, 1, False, 0.85),
        ({"top_k": 2, "min_new_tokens": 1}, 1, True, 0.45),
    ],
)
def test_the_probability_that_the_cuts_leave(keys, token, too_short, mass):
    """EOS is the first token, and the tokenizer lacks the last."""
    params = SamplingParams(Sampling(**keys), replace(Vocabulary.of(tiny.tokenizer()), size=4))
    logp_NV = torch.tensor([[0.4, 0.3, 0.15, 0.1, 0.05]]).log()
    found_N = log_kept_mass(logp_NV, torch.tensor([token]), params, torch.tensor([too_short]))
    assert found_N.exp().item() == pytest.approx(mass)


def test_exporting_an_adapter_asks_the_hub_nothing_and_leaves_it_the_name_of_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", lambda *_: pytest.fail("It asked."))
    policy = tiny.trainer(model_keys={"lora": True}).learner.policy
    policy.lm.net.active_peft_config.base_model_name_or_path = "someone/model"
    exports = Exports(policy, str(tmp_path), as_adapter=True)
    assert (exports.write(0).folder / "adapter_model.safetensors").exists()
    assert policy.lm.net.active_peft_config.base_model_name_or_path == "someone/model"
