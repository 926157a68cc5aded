"""From an `alg` with `id: supervised` to our sections."""

from typing import Literal

from rl4text.compat.convert.base import Theirs, Tree
from rl4text.compat.convert.generation import Generation
from rl4text.support.settings import Count, NonNegative, Positive, Share, Whole


class TrainingArgs(Theirs):
    """Arguments of transformers' `Trainer`, and its defaults. One of its steps is one of our iterations."""

    harmless = ("save_total_limit", "output_dir", "report_to", "per_device_eval_batch_size", "seed")
    passed_on = "alg.training_args"
    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
    num_train_epochs: Positive = 3
    max_steps: int = -1
    learning_rate: Positive = 5e-5
    lr_scheduler_type: Literal["constant", "constant_with_warmup", "linear", "cosine"] = "linear"
    warmup_steps: Whole = 0
    warmup_ratio: Share = 0
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    logging_steps: Count = 500
    save_steps: Count = 500

    def algorithm(self) -> Tree:
        return {
            "id": "sft",
            **self.model_dump(include={"learning_rate", "weight_decay", "max_grad_norm"}),
            "lr_schedule": self.lr_scheduler_type.removesuffix("_with_warmup"),
            "warmup": 0 if self.lr_scheduler_type == "constant" else self.warmup_steps or self.warmup_ratio,
            "micro_batch_size": self.per_device_train_batch_size,
        }

    def run(self) -> Tree:
        length = {"iterations": self.max_steps} if self.max_steps > 0 else {"epochs": self.num_train_epochs}
        # RL4LMs evaluates whenever the Trainer logs.
        return length | {"eval_every": self.logging_steps, "save_every": self.save_steps}


class Supervised(Theirs):
    harmless = ("id", "model_type")
    model_name: str
    training_args: TrainingArgs = TrainingArgs()
    generation_kwargs: Generation = Generation()

    def sections(self, max_prompt_length: int, truncation_side: str) -> Tree:
        training = self.training_args
        length = self.generation_kwargs.max_new_tokens or 128
        episodes = training.per_device_train_batch_size * training.gradient_accumulation_steps
        return {
            "model": {"name": self.model_name},
            "data": {"truncation_side": truncation_side},
            "env": {"n_envs": episodes, "max_prompt_length": max_prompt_length, "max_episode_length": length},
            "algorithm": training.algorithm(),
            "eval": {"sampling": self.generation_kwargs.sampling(length, beams=True)},
            "run": training.run(),
        }
