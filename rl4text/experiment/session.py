"""A plan under way: the trainer's loop, with evaluation, dumps and checkpoints around it."""

import contextlib
import hashlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from huggingface_hub.utils import enable_progress_bars
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, configure
from transformers.utils import logging as transformers_logging

from rl4text.algorithms import checkpoint, ranks
from rl4text.algorithms.collect import Collector
from rl4text.algorithms.named import A2C, GRPO, NLPO, PPO
from rl4text.algorithms.policy import TextPolicy
from rl4text.algorithms.schedules import Prompts
from rl4text.algorithms.summary import CORE, Metrics
from rl4text.algorithms.trainer import Trainer
from rl4text.envs.vec import TextVecEnv
from rl4text.experiment import display
from rl4text.experiment.config import CallbackSettings
from rl4text.experiment.evaluation import Evaluation
from rl4text.experiment.folder import RunFolder
from rl4text.experiment.plan import Plan
from rl4text.experiment.signals import Signals
from rl4text.support import storage
from rl4text.support.environ import expand
from rl4text.support.imports import require
from rl4text.support.settings import SettingError
from rl4text.support.user_code import load_object


@contextlib.contextmanager
def workers(plan: Plan) -> Iterator[TextVecEnv]:
    """The environments, with their rewards loaded."""
    transformers_logging.disable_progress_bar()
    enable_progress_bars()  # Downloads keep theirs.
    settings = plan.config.env.for_workers
    settings["n_workers"] = ranks.workers_here(settings["n_workers"])
    env = TextVecEnv(plan.env_fns(), **settings)
    with contextlib.closing(env):
        for scorer in filter(None, dict.fromkeys(env._stage.scorers())):
            scorer.load()
        yield env


def evaluate(plan: Plan) -> Metrics:
    ranks.refuse_ray(plan.config.env.backend)
    with ranks.joined(), workers(plan) as env:
        evaluation = Evaluation(plan, env._stage)
        if not evaluation.starts:
            raise SettingError(["data", "eval"], "{key} or data.eval_size is required for evaluation.")
        model = plan.config.model.model_copy(update={"critic": None})
        spaces: tuple[Any, Any] = env.observation_space, env.action_space
        policy = TextPolicy(*spaces, lambda _: 0.0, model=model, sampling=plan.config.sampling, with_critic=False)
        return evaluation(Collector(env._stage, policy))[0]


class Session:
    """Under torchrun every rank runs this loop. The first alone has the callbacks, and writes."""

    def __init__(self, plan: Plan, env: TextVecEnv, folder: RunFolder) -> None:
        self.plan, self.run, self.folder, self.total = plan, plan.config.run, folder, plan.iterations
        callbacks = self.run.callbacks if ranks.is_first() else []
        self.callbacks = [_callback(index, settings) for index, settings in enumerate(callbacks)]
        self.evaluation = Evaluation(plan, env._stage)
        self.trainer = _trainer(plan, env)
        self._resumed_at = ranks.from_first(lambda: folder.last_saved)
        self._saveable = False  # Whether the weights are those of the last step in the folder's metrics.
        if self._resumed_at is not None:
            self._restore(self._resumed_at)

    @property
    def step(self) -> int:
        return self.trainer._learner.counters.iterations

    def train(self) -> None:
        """However the run ends, the last whole iteration is saved."""
        callback = self._begin()
        with Signals() as signals, contextlib.closing(self.trainer.logger):
            try:
                with display.progress(self.step, self.total) as show:
                    self._loop(callback, signals, show)
            finally:
                if self._saveable:
                    with signals.held():
                        self._save()
                        self._write_model()
                callback.on_training_end()

    def _loop(self, callback: BaseCallback, signals: Signals, show: Callable[[Metrics], None]) -> None:
        trainer, folder = self.trainer, self.folder
        if self._resumed_at is None and self.evaluation.starts:
            show(self._evaluate_and_record({**dict.fromkeys(CORE), "step": 0}))
        self._saveable = True

        while self.step < self.total:
            trainer._update_current_progress_remaining(self.step, self.total)
            batch = trainer._gather(callback, self.total)  # Samples and scores.
            if self.run.dump_rollouts and trainer.algorithm.id != "sft":
                folder.dump("rollouts", self.step + 1, batch.sampled)
            trainer._failures.check(batch.sampled)

            with signals.held():
                # No rank passes this before all hold their signals, so all make the update or none does.
                if not all(ranks.gather(trainer._report_steps(batch, callback))):
                    folder.cut_back(self.step)
                    break
                self._saveable = False
                metrics = trainer._improve(batch, self.step, self.total)  # Computes advantages and updates.
                show(self._evaluate_and_record(metrics))
                if self._due(self.run.save_every) or folder.best_step == self.step:
                    self._save()

        if ranks.from_first(lambda: bool(self.evaluation.starts) and "eval/reward" not in folder.history()[-1]):
            folder.amend(self._evaluate())  # The run was stopped early.

    def _begin(self) -> BaseCallback:
        """Readies the folder and the trainer, and returns the callbacks as one."""
        self.folder.cut_back(self._resumed_at)
        self.trainer.set_logger(self._logger())
        tokens = (self.total - self.step) * self.plan.config.env.n_envs * self.plan.config.env.max_episode_length
        _, callback = self.trainer._begin(tokens, self.callbacks, False, "")
        callback.on_training_start({"self": self.trainer, "total_timesteps": tokens}, {})
        return callback

    def _evaluate_and_record(self, metrics: Metrics) -> Metrics:
        """Evaluates if it is time to, and records the step, also if that evaluation fails."""
        try:
            if self.evaluation.starts and (self.step == 0 or self._due(self.run.eval_every)):
                metrics |= self._evaluate()
        finally:
            self.folder.record(metrics)
            self._saveable = self.step > 0
        self.trainer._log(metrics)
        return metrics

    def _evaluate(self) -> Metrics:
        figures, rollouts = self.evaluation(self.trainer._collector)
        self.folder.dump("evaluations", self.step, rollouts)
        return figures

    def _due(self, every: int) -> bool:
        return self.step == self.total or (every > 0 and self.step % every == 0)

    @ranks.first_only
    def _save(self) -> None:
        if self.folder.last_saved != self.step:
            self._saveable = False  # If this fails, trying again on the way out would only hide why.
            self.trainer.save(self.folder.checkpoint(self.step))
            self._saveable = True
            self.folder.prune()

    @ranks.first_only
    def _write_model(self) -> None:
        if self.step == 0:
            return
        policy = self.trainer.policy
        with storage.replacing(self.folder.path / "model") as scratch:
            policy.save_pretrained(scratch)
        if policy.lm.has_adapter:
            with storage.replacing(self.folder.path / "adapter") as scratch:
                policy.lm.net.save_pretrained(scratch)
        display.say(f"Step {self.step} of {self.total} is saved in {self.folder.path}")
        if self.step < self.total:
            display.say("To go on, train again with --resume.")
        if self.folder.best_step not in (None, self.step):
            display.say(f"The best by eval/reward was step {self.folder.best_step}, whose checkpoint is kept too.")

    def _restore(self, step: int) -> None:
        if step > self.total:
            raise SettingError(["run", "iterations"], f"{{key}} is {self.total}, and the run is already at {step}.")
        with checkpoint.opened(self.folder.checkpoint(step)) as saved:
            for name, key in ("samples", ["data", "train"]), ("weights", ["model", "name"]):
                if saved.record["notes"].get(name) != self.trainer._notes.get(name):
                    raise SettingError(key, f"{{key}} gives other {name} than the run began with.")
            self.trainer._restore(saved)
        display.say(f"Resuming from step {step}.")

    def _logger(self) -> Logger:
        if self.run.tensorboard:
            require("tensorboard", "tensorboard")
        if self.run.tensorboard is False or not ranks.is_first() or importlib.util.find_spec("tensorboard") is None:
            return Logger(None, [])
        self.trainer.tensorboard_log = str(self.folder.path / "tensorboard")
        return configure(self.trainer.tensorboard_log, ["tensorboard"])


def _trainer(plan: Plan, env: TextVecEnv) -> Trainer:
    config = plan.config
    named = GRPO if config.algorithm.has_groups else {"ppo": PPO, "a2c": A2C, "nlpo": NLPO}.get(config.algorithm.id)
    trainer = (named or Trainer)(
        TextPolicy,
        env,
        policy_kwargs={"model": config.model, "sampling": config.sampling},
        max_failure_rate=config.run.max_failure_rate,
        seed=config.run.seed,
        **config.algorithm.applicable(),
    )
    ranks.copy_from_first(trainer._learner.parameters())  # A script may have given each rank other random ones.
    trainer.policy.chat_template_kwargs = config.data.chat_template_kwargs
    trainer._prompts = Prompts(plan.train, plan.encoder, config.data.shuffle) if plan.train else None
    trainer._notes = {"samples": plan.fingerprint}
    if isinstance(config.model.name, str):  # The reference and the frozen weights come from there again on resume.
        trainer._notes["weights"] = _weights_digest(trainer.policy)
    return trainer


def _weights_digest(policy: TextPolicy) -> str:
    """A digest of the start of each pretrained tensor."""
    starts = [weight.flatten()[:64].tolist() for name, weight in policy.lm.named_parameters() if "lora_" not in name]
    return hashlib.sha256(repr(starts).encode()).hexdigest()


def _callback(index: int, settings: CallbackSettings) -> BaseCallback:
    """From a callback, or from a class or function that makes one."""
    key = ("run", "callbacks", index)
    found = load_object(settings.id) if isinstance(settings.id, str) else settings.id
    try:
        callback = found if isinstance(found, BaseCallback) else found(**expand(settings.args))
    except TypeError as error:
        raise SettingError(key, f"{{key}} cannot be made from its args: {error}") from None
    if not isinstance(callback, BaseCallback):
        raise SettingError(key, f"{{key}} should make an SB3 BaseCallback, not {callback!r}.")
    return callback
