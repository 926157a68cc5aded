"""Whole runs on models with recurrent layers or shared keys."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.models.families import FAMILIES, family


@pytest.mark.parametrize(
    "name", [name if name == "qwen3_5_text" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_a_resumed_run_exports_the_same_weights_as_an_unbroken_one(name, project):
    for part in (base := family(name)), tiny.tokenizer():
        part.save_pretrained(project.folder / "base")
    keys = [f"model.name={project.folder / 'base'}", "algorithm.id=grpo", "algorithm.group_size=4", "data.eval=null"]
    project.add_code("\ndef varied(completion):\n    return sum(completion.encode()) % 11\n")
    keys += ["env.n_workers=0", "run.eval_every=0", f"rewards={project.folder / 'mine.py'}:varied"]
    for output, *more in (
        ["whole", "run.iterations=2"],
        ["cut", "run.iterations=1"],
        ["cut", "run.iterations=2", "--resume"],
    ):
        project.train(*keys, f"run.output={project.out / output}", *more)
    whole, cut = (AutoModelForCausalLM.from_pretrained(project.out / output / "model") for output in ("whole", "cut"))
    torch.testing.assert_close(whole.state_dict(), cut.state_dict(), atol=0, rtol=0)
    mixer = next(key for key, weight in base.named_parameters() if weight.ndim > 1 and ".0." in key)
    assert not torch.equal(whole.get_parameter(mixer), base.get_parameter(mixer))
    assert abs(project.read("whole/metrics.jsonl")[-1]["sampler/kl"]) < 1e-5
