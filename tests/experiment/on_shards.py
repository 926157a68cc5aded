"""A user's script of many small runs with `model.shard`, for test_sharding.py to start under torchrun."""

import contextlib
import errno
import io
import itertools
from pathlib import Path
from unittest import mock

import torch
import transformers
from stable_baselines3.common.callbacks import BaseCallback
from torch.distributed.checkpoint import HuggingFaceStorageWriter

import rl4text
from rl4text.algorithms.registry import BUILT_IN as ALGORITHMS
from rl4text.cli import main
from rl4text.models.forward import logprobs
from rl4text.models.sharded import ShardedModel
from tests import tiny, tiny_vision
from tests.experiment import on_ranks
from tests.experiment.on_ranks import GROUPS, RANK, ending, interrupt, loss_that, refuse


def write_models(folder):
    sizes = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "eos_token_id": 0}
    experts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 3, "initializer_range": 0.1}
    nets = {name: tiny.model(name) for name in ("gpt2", "llama", "t5")}
    nets["teacher"] = tiny.model("qwen", seed=1)
    nets["gemma in bfloat16"] = tiny.model("gemma").bfloat16()
    nets["experts"] = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **experts))
    hybrid = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "mamba", "hybrid"], "num_attention_heads": 2}
    hybrid |= {"mamba_d_state": 4, "n_mamba_heads": 2, "chunk_size": 8, "use_mem_rope": False, "initializer_range": 0.1}
    nets["zamba"] = transformers.Zamba2ForCausalLM(transformers.Zamba2Config(**sizes | hybrid))
    for name, net in nets.items():
        net.save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)
    for part in tiny_vision.smolvlm():
        part.save_pretrained(folder / "vision")


def cases(models):
    """Each one's model, and what it changes in the config."""
    reference, small = GROUPS | {"kl_coef": 0.1}, {"micro_batch_size": 2}
    teacher = {"id": "distill", "teacher": str(models / "teacher"), "group_size": 4}
    samples = [rl4text.Sample("a", images=[tiny_vision.noise(0)]), rl4text.Sample("b c"), rl4text.Sample("c")]
    pictured = {"data": {"train": samples, "eval": samples, "ground_truth": None, "shuffle": False}}
    pictured["env"] = {"max_prompt_length": 24}
    lora = {"lora": {"r": 3}}
    return {
        **{id: ("llama", on_ranks.settings(id)) for id in ALGORITHMS},
        "distill": ("llama", {"algorithm": teacher}),
        "a teacher that is whole": ("llama", on_ranks.settings("distill")),
        **{name: ("gpt2", on_ranks.CASES[name]) for name in ("no gradient at all", "one row", "metrics")},
        "unequal numbers of passes": ("gpt2", {"algorithm": reference | small | {"mask_unfinished": True}}),
        "lora": ("llama", {"model": lora, "algorithm": reference}),
        "lora and a separate critic": (
            "gpt2",
            {"model": lora | {"critic": "separate", "gradient_checkpointing": True}, "algorithm": small},
        ),
        "lora and a trained head": ("llama", {"model": {"lora": {"modules_to_save": ["lm_head"]}}}),
        "lora in a reward model": ("llama", on_ranks.settings("reward_model") | {"model": lora}),
        "checkpointing": ("llama", {"model": {"gradient_checkpointing": True}, "algorithm": reference}),
        "staleness": ("llama", {"algorithm": GROUPS | {"max_staleness": 1}}),
        "encoder-decoder": ("t5", {"algorithm": small}),
        "capped logits": ("gemma in bfloat16", {"algorithm": reference}),
        "experts": ("experts", {"algorithm": GROUPS | {"router_loss_coef": 0.1}}),
        "images on one rank": ("vision", {"algorithm": GROUPS, **pictured}),
        "lora with images on one rank": ("vision", {"model": lora, "algorithm": GROUPS, **pictured}),
        "layers that share weights": ("zamba", {"algorithm": GROUPS}),
    }


def config(models, model, output, changes, *, shard):
    changes = changes | {"model": changes.get("model", {}) | {"shard": shard}}
    return on_ranks.config(str(models / model), output, **changes)


def gradients(config):
    with mock.patch.object(logprobs, "LOGITS_AT_ONCE", 4 * 24 * 5):  # So that chunks are computed again.
        return on_ranks.gradients(config)


RESUMED = {
    "nlpo": ("llama", on_ranks.settings("nlpo")),
    "lora": ("gpt2", {"model": {"lora": {"r": 3}, "critic": "separate"}}),
}


def lasting(changes, iterations):
    return changes | {"run": {"iterations": iterations, "save_every": 1, "eval_every": 1}}


class Saving(BaseCallback):
    def _on_step(self):
        self.model.save("never written")


def troubles():
    return {
        "signal in a pass": loss_that(interrupt, on_rank=1, in_update=2) | {"run": {"iterations": 5}},
        "signal in a long update": loss_that(interrupt, on_rank=1, in_update=5, n_epochs=3),
        "a callback stops": {"run": {"iterations": 5, "callbacks": [on_ranks.StopInSecondIteration]}},
        "a callback saves": {"run": {"callbacks": [Saving]}},
        "a mistake between passes": {
            "algorithm": GROUPS | {"advantage": advantage_that_fails_later()},
            "run": {"iterations": 5},
        },
        "dora": {"model": {"lora": {"use_dora": True}}},
    }


def advantage_that_fails_later():
    calls = iter(range(1, 9))

    def advantage(rollouts):
        if next(calls) == 3 and RANK == 1:
            refuse()
        return rollouts.rewards_BT

    return advantage


def with_a_full_disk(config):
    """On the second rank, from the second checkpoint on."""
    write, calls = HuggingFaceStorageWriter.write_data, itertools.count(1)

    def failing(*arguments):
        if next(calls) > 2 and RANK == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    with mock.patch.object(HuggingFaceStorageWriter, "write_data", failing):
        return ending(rl4text.train, config)


def held_while_loading(config):
    """The share of the layers' matrices that is in memory once the model's files have been read."""
    shares, of = [], ShardedModel.of

    def noting(net, *args, **kwargs):
        matrices = [weight for weight in net.model.layers.parameters() if weight.ndim > 1]
        held = sum(tensor.untyped_storage().nbytes() for weight in matrices for tensor in (weight, weight.own_rows))
        shares.append(held / sum(weight.nbytes for weight in matrices))
        return of(net, *args, **kwargs)

    with mock.patch.object(ShardedModel, "of", noting):
        loop = rl4text.train(config).loop
    state = [
        moment for moments in loop.learner.policy.optimizer.state.values() for moment in moments.values() if moment.ndim
    ]
    tensors = [*loop.learner.parameters(), *state]
    return shares[0], sum(t.to_local().nbytes for t in tensors) / sum(t.nbytes for t in tensors)


def after_training(config, folder):
    trainer = rl4text.train(config)
    trainer.save(folder / "checkpoint")
    trainer.policy.save_pretrained(folder / "model")
    return trainer.policy.generate(tiny.PROMPTS, temperature=0), ending(trainer.save, folder / "checkpoint.zip")


def run_on_two(models, folder):
    models, folder = Path(models), Path(folder)

    def sharded(name, model, changes):
        return config(models, model, folder / name, changes, shard=True)

    seen = {name: gradients(sharded(name, *case)) for name, case in cases(models).items()}
    for name, changes in troubles().items():
        seen[name] = ending(rl4text.train, sharded(name, "llama", changes))
    seen["a full disk"] = with_a_full_disk(sharded("a full disk", "llama", lasting({}, 3)))
    for name, (model, changes) in RESUMED.items():
        rl4text.train(sharded(f"resumed {name}", model, lasting(changes, 2)), resume=True)
    for name in "ppo", "lora":
        start = {"model": {"name": str(folder / name / "checkpoints/2")}}
        seen[f"from {name}"] = gradients(sharded(f"from {name}", "llama", start))
    still = {"id": "gspo", "group_size": 4, "learning_rate": 0, "minibatch_size": 6, "kl_coef": 0.1}
    for name, keys in ("bfloat16", {}), ("bfloat16 lora", {"lora": True}):
        rl4text.train(sharded(name, "llama", {"model": {"precision": "bfloat16", **keys}, "algorithm": still}))
    seen["held"] = held_while_loading(sharded("held", "llama", {"algorithm": GROUPS | {"kl_coef": 0.1}}))
    seen["held experts"] = held_while_loading(sharded("held experts", "experts", {}))
    seen["after"] = after_training(sharded("after", "llama", {}), folder / "by hand")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["eval", str(folder / "metrics/config.yaml"), 'rewards=["length"]'])
    seen["eval"] = output.getvalue()
    # The last, as it ends the ranks' contact.
    in_a_pass = loss_that(refuse, on_rank=1, in_update=6, n_epochs=2)
    seen["a mistake in a pass"] = ending(rl4text.train, sharded("a mistake in a pass", "llama", in_a_pass))
    seen["once more"] = ending(rl4text.train, sharded("once more", "llama", {}))
    torch.save(seen, folder / f"{RANK}.pt")


def run_on_three(models, folder):
    for name, (model, changes) in RESUMED.items():
        output = Path(folder, f"resumed {name}")
        rl4text.train(config(Path(models), model, output, lasting(changes, 3), shard=True), resume=True)
