"""Whole runs through the CUDA backend's and the update's own code."""

import pytest

import rl4text
from rl4text.models.cuda import compiler
from rl4text.sampling.backends.cuda import CudaBackend
from tests import fake_cuda, tiny
from tests.cuda.test_backend import NETS
from tests.experiment.test_torchrun import lines


def train(output, net, iterations, model=None, env=None, algorithm=None, **sections):
    return rl4text.train(
        model={"name": net, "tokenizer": tiny.tokenizer(), "precision": "float32", **(model or {})},
        data={"train": tiny.PROMPTS, "eval": ["a b", "c"], "chat": False},
        rewards=[tiny.goodness],
        env={"n_envs": 16, "n_workers": 0, "max_prompt_length": 6, "max_episode_length": 5, **(env or {})},
        algorithm={"id": "grpo", "learning_rate": 0.02, **(algorithm or {})},
        run={"iterations": iterations, "output": output, "tensorboard": False, "eval_every": 2},
        **sections,
    )


@pytest.mark.slow
def test_a_tiny_model_learns_with_the_triton_kernel_in_replayed_steps(tmp_path, caplog):
    with fake_cuda.gpu(interpreted=True) as gpu:
        trainer = train(tmp_path, tiny.model("qwen2", num_hidden_layers=1, num_key_value_heads=1), 12)
    metrics = lines(tmp_path / "metrics.jsonl")
    assert metrics[0]["eval/reward"] < 0.3 and metrics[-1]["eval/reward"] > 0.7
    assert all(line["sampler/kl"] is None or line["sampler/kl"] < 1e-6 for line in metrics[1:])
    assert isinstance(trainer.learner.sampler.schedulers[None].backend, CudaBackend) and gpu.n_replays > 50
    assert trainer.policy.lm.uses_varlen and "slower" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "algorithm"),
    [
        ("biases", {}, {"kl_coef": 0.1, "max_staleness": 1}),
        ("biases", {"lora": True, "gradient_checkpointing": True, "precision": "bfloat16"}, {}),
        ("window", {"precision": "bfloat16"}, {"id": "ppo"}),
        ("caps", {}, {}),
        ("sinks", {}, {}),
        ("experts", {"precision": "bfloat16"}, {}),
    ],
)
def test_layers_are_compiled_whole_and_never_after_the_first_iteration(
    name, model, algorithm, tmp_path, caplog, capsys
):
    def advantage(rollouts):
        counts.append(len(gpu.compiled))
        return rollouts.advantages_BT

    with fake_cuda.gpu(recorded=False) as gpu:
        counts, keys = [], {"learning_rate": 1e-3, "micro_batch_size": 7, "advantage": advantage}
        sampling = {"sampling": {"max_batch": 12}, "eval": {"sampling": {"temperature": 0.5}}}
        train(
            tmp_path,
            NETS[name](),
            5,
            model | {"compile": True},
            {"max_episode_length": 20},
            keys | algorithm,
            **sampling,
        )
    assert "slower" not in caplog.text
    assert 5 <= counts[1] == len(gpu.compiled)
    assert capsys.readouterr().err.count("Compiling sampling, which takes up to a minute") == 1


def test_where_the_compiler_fails_the_run_goes_on_uncompiled_and_says_so(tmp_path, caplog):
    def no_compiler(*_, **__):
        raise OSError("No working C++ compiler was found.")

    with fake_cuda.gpu(recorded=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "BACKEND", no_compiler)
        trainer = train(tmp_path / "failed", NETS["biases"](), 2, {"compile": True})
    expected = train(tmp_path / "plain", NETS["biases"](), 2)
    warnings = [message for message in caplog.messages if "uncompiled" in message]
    assert [message.split()[0] for message in warnings] == ["Sampling", "Training"]
    assert all("No working C++ compiler" in message for message in warnings)
    found, plain = (lines(tmp_path / run / "metrics.jsonl")[-1] for run in ("failed", "plain"))
    assert found["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-2)
    assert trainer.policy.lm.uses_varlen and not expected.policy.lm.uses_varlen


@pytest.mark.parametrize(
    ("net", "algorithm", "losses", "why"),
    [
        (lambda: tiny.model("t5"), {}, ["sampled", "trained"], "it is an encoder-decoder model"),
        (NETS["experts"], {"router_loss_coef": 0.1}, ["trained"], "algorithm.router_loss_coef needs whole rows"),
    ],
)
def test_a_run_that_never_reaches_a_fast_path_says_so_once(net, algorithm, losses, why, tmp_path, caplog):
    with fake_cuda.gpu(recorded=False):
        train(tmp_path, net(), 2, env={"n_envs": 8, "max_episode_length": 3}, algorithm=algorithm)
    warnings = [message for message in caplog.messages if "and so" in message]
    assert [message.split()[2] for message in warnings] == losses and all(why in message for message in warnings)
