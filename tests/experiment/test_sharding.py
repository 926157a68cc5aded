"""`model.shard` under real torchrun on gloo. What one process does is the expected value."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rl4text
from rl4text.cli import main
from rl4text.errors import UsageError
from rl4text.training.archive import Damaged
from tests import tiny
from tests.experiment import on_shards
from tests.experiment.on_shards import RESUMED, config, gradients, lasting
from tests.experiment.test_torchrun import assert_same_run, lines, torchrun


def on_torchrun(test):
    return pytest.mark.cluster(pytest.mark.slow(test))


def launch(n_ranks, function, *arguments):
    script = f"import sys, tests.conftest, {on_shards.__name__} as script; script.{function}(*sys.argv[1:])"
    with torchrun(n_ranks, "--no-python", sys.executable, "-c", script, *arguments) as process:
        errors = process.communicate(timeout=550)[1]
    assert process.returncode == 0, errors


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    on_shards.write_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, models):
    """With the runs that on_shards.py made on two ranks. It goes on with those that one process has begun."""
    folder = tmp_path_factory.mktemp("shards")
    for name, (model, changes) in RESUMED.items():
        rl4text.train(config(models, model, folder / f"resumed {name}", lasting(changes, 1), shard=False))
    launch(2, "run_on_two", models, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_same_but_for_checkpoints(found, expected, tmp_path, of_pairs=False):
    ignored = shutil.ignore_patterns("checkpoints", "config.yaml")
    copies = [shutil.copytree(run, tmp_path / name, ignore=ignored) for name, run in (("a", found), ("b", expected))]
    assert_same_run(*copies, of_pairs)


def assert_same_gradients(found, expected):
    """Where one process gives a weight no gradient, FSDP2 gives it zeros."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        zeros = {name: torch.zeros_like(gradient) for name, gradient in ours.items()}
        torch.testing.assert_close(ours, zeros | theirs, atol=1e-5, rtol=0)


@on_torchrun
@pytest.mark.parametrize("case", on_shards.cases(Path()))
def test_two_ranks_give_the_gradients_metrics_and_model_of_one(case, models, folder, ranks, tmp_path):
    model, changes = on_shards.cases(models)[case]
    expected = gradients(config(models, model, tmp_path / "one", changes, shard=False))
    assert any(one.abs().max() > 1e-3 for step in expected for one in step.values()) == (case != "no gradient at all")
    assert_same_gradients(ranks[0][case], expected)
    assert_same_but_for_checkpoints(folder / case, tmp_path / "one", tmp_path, "dpo" in case or "reward" in case)


@on_torchrun
@pytest.mark.parametrize("case", ["held", "held experts"])
def test_a_rank_holds_its_half_and_never_loads_more(case, ranks):
    """Three experts do not divide by two, so the ranks' shares are added."""
    for shares in zip(*(seen[case] for seen in ranks), strict=True):
        assert sum(shares) == pytest.approx(1, abs=0.01) and max(shares) < (0.51 if case == "held" else 0.67)


@on_torchrun
def test_a_run_goes_from_one_process_to_two_ranks_to_three_and_back(models, folder, tmp_path):
    launch(3, "run_on_three", models, folder)
    for name, (model, changes) in RESUMED.items():
        run, whole = folder / f"resumed {name}", tmp_path / name / "whole"
        assert [len(list(run.glob(f"checkpoints/{step}/weights/*.safetensors"))) for step in (2, 3)] == [2, 3]
        for output in run, whole:
            rl4text.train(config(models, model, output, lasting(changes, 4), shard=True), resume=True)
        assert_same_but_for_checkpoints(run, whole, tmp_path / name)
        for file in "checkpoints/4/weights.safetensors", "checkpoints/4/optimizer.safetensors":
            torch.testing.assert_close(load_file(run / file), load_file(whole / file), atol=1e-5, rtol=0)


@on_torchrun
@pytest.mark.parametrize("case", ["ppo", "lora"])
def test_a_sharded_checkpoint_opens_in_one_process_and_as_a_model(case, models, folder, ranks, tmp_path):
    checkpoint, written = folder / case / "checkpoints/2", load_file(folder / case / "model/model.safetensors")
    rl4text.PPO.load(checkpoint).policy.save_pretrained(tmp_path / "loaded")
    assert main(["export", str(folder / case), str(tmp_path / "exported"), "--step", "last"]) == 0
    for name in "loaded", "exported":
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), written, atol=0, rtol=0)
    start = config(models, "llama", tmp_path / "one", {"model": {"name": str(checkpoint)}}, shard=False)
    assert_same_gradients(ranks[0][f"from {case}"], gradients(start))


@on_torchrun
def test_a_checkpoint_that_lacks_a_ranks_file_is_damaged(folder, tmp_path):
    checkpoint = shutil.copytree(folder / "ppo/checkpoints/2", tmp_path / "2")
    max(checkpoint.glob("weights/*")).unlink()
    with pytest.raises(Damaged, match="safetensors is missing"):
        rl4text.PPO.load(checkpoint)
    assert main(["generate", str(checkpoint), "a"]) != 0


@on_torchrun
@pytest.mark.parametrize(
    ("case", "first", "second", "saved"),
    [
        ("signal in a pass", ("KeyboardInterrupt", "15"), ("Stopped", "15"), 1),
        ("signal in a long update", ("KeyboardInterrupt", "15"), ("Stopped", "15"), 2),
        ("once more", *[("RunError", "Start torchrun again")] * 2, None),
        ("a callback saves", *[("UsageError", "A callback cannot")] * 2, 0),
        ("a mistake between passes", ("UsageError", "On rank 1: no such luck"), ("UsageError", "no such luck"), 2),
        ("a mistake in a pass", ("RunError", "lost contact"), ("UsageError", "no such luck"), 2),
        ("a full disk", *[("RunError", "No space left on device. Earlier ones are intact")] * 2, 1),
        ("dora", *[("UsageError", "starts from a whole weight")] * 2, None),
    ],
)
def test_what_ends_one_rank_ends_both_and_saves_where_it_can(case, first, second, saved, folder, ranks):
    for seen, (kind, words) in zip(ranks, (first, second), strict=True):
        assert seen[case][0] == kind and words in seen[case][1], seen[case]
    assert max((int(path.name) for path in (folder / case).glob("checkpoints/*")), default=None) == saved


@on_torchrun
def test_a_callback_stops_both_ranks(folder, ranks):
    assert [seen["a callback stops"] for seen in ranks] == [None, None]
    assert (folder / "a callback stops/checkpoints/1").exists() and (folder / "a callback stops/model").exists()


@on_torchrun
@pytest.mark.parametrize("case", ["bfloat16", "bfloat16 lora"])
def test_in_bfloat16_the_ratio_starts_at_one_and_the_reference_agrees(case, folder):
    last = lines(folder / case / "metrics.jsonl")[-1]
    assert last["grad_norm"] > 0 and (last["clip_fraction"], last["approx_kl"]) == (0, 0) and abs(last["kl"]) < 0.01


@on_torchrun
def test_after_training_all_ranks_can_save_and_generate(folder, ranks):
    loaded = rl4text.PPO.load(folder / "by hand/checkpoint")
    for texts, (kind, message) in (seen["after"] for seen in ranks):
        assert texts == loaded.policy.generate(tiny.PROMPTS, temperature=0)
        assert kind == "UsageError" and "Save to a folder" in message
    by_hand, by_run = (load_file(folder / name / "model/model.safetensors") for name in ("by hand", "after"))
    torch.testing.assert_close(by_hand, by_run, atol=0, rtol=0)


@on_torchrun
def test_eval_gives_the_figures_of_one_process(folder, ranks, capsys):
    assert main(["eval", str(folder / "metrics/config.yaml"), 'rewards=["length"]']) == 0
    assert json.loads(ranks[0]["eval"]) == pytest.approx(json.loads(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"lora": True, "quantize": "nf4"}, "quantised"),
        ({"lora": {"init_lora_weights": "pissa"}}, "needs the whole base"),
        ({"name": tiny.model, "tokenizer": tiny.tokenizer}, "a name or a folder"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_torchrun_is_needed(keys, words, tiny_folder, tmp_path):
    keys = {key: value() if callable(value) else value for key, value in keys.items()}
    with pytest.raises(UsageError, match=f"model.shard .*{words}"):
        rl4text.train(config(Path(tiny_folder), "", tmp_path, {"model": keys}, shard=True))
