"""The scripts that features.py times, each as a user would write it. They read its files from the current folder."""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

TRL_ON_A_CPU: dict[str, Any] = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
"""TRL's defaults for the middle two would slow it down there."""


def letters(completion: str) -> float:
    return sum(map(ord, completion)) % 7


def rows(name: str, limit: int | None = None) -> list[dict[str, Any]]:
    with Path(f"{name}.jsonl").open() as lines:
        return [json.loads(line) for line in itertools.islice(lines, limit)]


def model(config: str = "grpo") -> dict[str, Any]:
    return json.loads(Path(f"{config}.yaml").read_text())["model"]


def train() -> None:
    import rl4text

    rl4text.train("grpo.yaml", run={"output": "from-python"})


def learner() -> None:
    import rl4text

    with rl4text.Learner(model(), algorithm="grpo") as learner:
        rollouts = learner.sample(rows("prompts")[:1], n=8, max_new_tokens=16)
        learner.backward(learner.score(rollouts, rewards=[letters]))
        learner.step()
        learner.save("learner")
        learner.save_pretrained("learner-model")


def sb3() -> None:
    from stable_baselines3.common.env_util import make_vec_env

    from rl4text import GRPO, Sample, TextGenEnv, TextPolicy, TextVecEnv

    samples = [Sample(row["prompt"]) for row in rows("prompts")]
    kwargs = {"tokenizer": model()["name"], "reward_function": letters, "samples": samples, "max_episode_length": 16}
    env = make_vec_env(TextGenEnv, 8, vec_env_cls=TextVecEnv, env_kwargs=kwargs | {"max_prompt_length": 80})
    trainer = GRPO(TextPolicy, env, policy_kwargs={"model": model()}).learn(1)
    trainer.save("sb3")
    trainer.policy.save_pretrained("sb3-model")
    env.close()


def evaluate() -> None:
    import rl4text

    rl4text.evaluate("grpo.yaml", data={"eval": "held_out.jsonl"})


def learner_sample() -> None:
    import rl4text

    with rl4text.Learner(model(), algorithm="grpo") as learner:
        learner.sample(rows("held_out"), n=1, max_new_tokens=16)


def reward_pool() -> None:
    from rl4text import Completion, Sample
    from rl4text.rewards import RewardPool, load_reward

    with RewardPool(load_reward("math"), n_workers=2) as pool:
        pool([Completion(Sample(row["input"], row["gts"]), row["output"]) for row in rows("answers")])


def transformers_generate() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model()["name"], padding_side="left")
    net = AutoModelForCausalLM.from_pretrained(model()["name"], dtype="float32")
    chats = [row["prompt"] for row in rows("held_out")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids_BL = net.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=16)
    print(sum(map(letters, tokenizer.batch_decode(ids_BL[:, inputs["input_ids"].shape[1] :]))))


def peft_merge() -> None:
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    AutoPeftModelForCausalLM.from_pretrained("lora/adapter", dtype="float32").merge_and_unload().save_pretrained(
        "merged"
    )
    AutoTokenizer.from_pretrained(model()["name"]).save_pretrained("merged")


def trl_score() -> None:
    from trl.rewards import accuracy_reward

    answers = rows("answers")
    accuracy_reward([[{"role": "assistant", "content": row["output"]}] for row in answers], [r["gts"] for r in answers])


def _trl_grpo(name: str, data: Any, folder: str, processor: Any = None, **keys: Any) -> Any:
    import trl

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [letters(turns[0]["content"]) for turns in completions]

    keys |= {"max_completion_length": 16, "model_init_kwargs": {"dtype": "float32"}}
    return trl.GRPOTrainer(
        name, reward, trl.GRPOConfig(folder, **TRL_ON_A_CPU, **keys), data, processing_class=processor
    )


def trl_grpo(steps: int = 1) -> None:
    import datasets

    data = datasets.Dataset.from_list(rows("prompts"))
    trainer = _trl_grpo(model()["name"], data, "trl", max_steps=steps, per_device_train_batch_size=8)
    trainer.train(resume_from_checkpoint=steps > 1)
    trainer.save_model()


def trl_resume() -> None:
    trl_grpo(steps=2)


def trl_images() -> None:
    import datasets
    from transformers import AutoProcessor

    settings = model("images")
    data = datasets.Dataset.from_list(rows("images")).cast_column("images", datasets.List(datasets.Image()))
    processor = AutoProcessor.from_pretrained(settings["name"], padding_side="left", **settings["processor_args"])
    sizes = {"max_steps": 1, "per_device_train_batch_size": 4 * len(data), "num_generations": 4}
    trainer = _trl_grpo(settings["name"], data, "trl-images", processor, **sizes)
    trainer.train()
    trainer.save_model()


def trl_sft() -> None:
    import datasets
    import trl

    keys = {"max_steps": 1, "max_length": None, "model_init_kwargs": {"dtype": "float32"}}
    config = trl.SFTConfig("trl-sft", per_device_train_batch_size=2, **TRL_ON_A_CPU, **keys)
    trainer = trl.SFTTrainer(model()["name"], config, train_dataset=datasets.Dataset.from_list(rows("transcripts")))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
