"""Writes what rl4text 0.1 stores of a mixture of experts under `lora: true`, which then adapted the routers too.

It was run once, in a checkout of that release with today's `write.py`: python write_experts.py FOLDER
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import stable_baselines3
import torch
import transformers

import rl4text
from tests import tiny
from tests.released import write

SIZES = {"hidden_size": 8, "moe_intermediate_size": 8, "num_hidden_layers": 1, "num_experts": 4, "head_dim": 4}
MODEL = {"name": "./experts", "precision": "float32", "device": "cpu", "lora": True}

if __name__ == "__main__":
    torch.set_num_threads(1)
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write.write_inputs()
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
        config = transformers.Qwen3MoeConfig(**SIZES, **heads, vocab_size=24, eos_token_id=0, initializer_range=0.3)
        transformers.Qwen3MoeForCausalLM(config).save_pretrained("experts")
        tiny.tokenizer().save_pretrained("experts")
        text = write.config_of("lora: true", f"id: grpo, group_size: 4, {write.ADAM}", "train")
        write.write_run("run", text.replace("./tiny", "./experts"))
        keys = {"policy_kwargs": {"model": MODEL, "optimizer_kwargs": {"eps": 1e-3}}, "n_steps": 8, "batch_size": 32}
        stock = stable_baselines3.PPO(rl4text.TextPolicy, tiny.vec_env(), learning_rate=1e-2, seed=0, **keys)
        stock.learn(64).save("stock.zip")
        stock = stable_baselines3.PPO.load("stock.zip", tiny.vec_env())
        stock.set_random_seed(1)
        write.save_weights(stock.learn(64, reset_num_timesteps=False).policy, "stock.safetensors")
        Path("written-in.txt").write_text(f"{Path.cwd()}\n")
        unused = "__pycache__", ".lock", "report.html", "tiny", "roomy", "echo.py", "pairs.jsonl", "repeated.jsonl"
        shutil.copytree(scratch, target, ignore=shutil.ignore_patterns(*unused))
