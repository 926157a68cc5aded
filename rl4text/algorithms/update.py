"""From rollouts with advantages to new weights."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from rl4text.algorithms import distributed, losses, passes
from rl4text.algorithms.policy import TextPolicy
from rl4text.algorithms.recipes import Algorithm
from rl4text.algorithms.rollouts import Rollouts, spread
from rl4text.errors import UsageError

logger = logging.getLogger("rl4text")


@dataclass
class Update:
    policy: TextPolicy
    algorithm: Algorithm
    kl_coef: float
    own_loss: Callable[[Rollouts, Tensor], Tensor] | None = None

    def __call__(self, rollouts: Rollouts, minibatch_size: int, generator: torch.Generator) -> dict[str, float]:
        """A step of the optimiser for each minibatch of each epoch. Returns the means of their statistics."""
        history = []
        minibatches = self._minibatches(rollouts, minibatch_size, generator)
        for minibatch in minibatches:
            statistics = self.backward(minibatch, only_update=len(minibatches) == 1)
            if self.algorithm.target_kl is not None and statistics["approx_kl"] > 1.5 * self.algorithm.target_kl:
                self.policy.zero_grad()
                break
            statistics["grad_norm"] = self._step(statistics["loss"])
            history.append(statistics)
        return {key: fmean(statistics[key] for statistics in history) for key in history[0]} if history else {}

    def backward(self, minibatch: Rollouts, *, only_update: bool = False) -> dict[str, float]:
        """Gives the policy the minibatch's gradient, the same for any size of micro-batch or number of ranks."""
        algorithm, model = self.algorithm, self.policy.lm
        n_tokens, limit = int(minibatch.trained_BT.sum()), self.policy.max_episode_length
        aggregation = losses.Aggregation.of(algorithm.loss_aggregation, len(minibatch), n_tokens, limit)
        needed = minibatch.select(self._has_gradient(minibatch))
        own = distributed.own_share(needed)
        totals = dict.fromkeys(self._statistics(), 0.0)
        for rows in passes.micro_batches(own, algorithm.micro_batch_size, model):
            part = own.select(rows).to(model.device)
            with model.learning(), (self.policy.critic or model).learning():
                terms = self._terms(part, only_update)
                loss = aggregation.share(terms.pop("loss"), part.trained_BT)
                loss.backward()
            totals["loss"] += loss.item()
            for name, term_BT in terms.items():
                totals[name] += term_BT[part.trained_BT].sum().item() / int(needed.trained_BT.sum())
        return distributed.add_gradients(self.policy.parameters(), totals)

    def _terms(self, part: Rollouts, only_update: bool) -> dict[str, Tensor]:
        """The loss and its statistics, with a value a token."""
        algorithm, policy = self.algorithm, self.policy
        hidden_NH = passes.trained_states(policy.lm, part)
        temperature = 1.0 if algorithm.id == "sft" else policy.sampling.training_temperature
        logp_BT, entropy_BT = passes.logprobs(
            policy.lm, hidden_NH, part, temperature, with_entropy=algorithm.ent_coef > 0
        )
        if only_update:  # The policy is still the one that sampled.
            part = replace(part, logp_BT=logp_BT.detach())
        terms = {"loss": -logp_BT} if algorithm.id == "sft" else self._surrogate(part, logp_BT)
        if self.own_loss is not None:
            terms["loss"] = a_value_a_token(self.own_loss(part, logp_BT), part, "algorithm.loss")
        terms["loss"] = terms["loss"] - algorithm.ent_coef * entropy_BT
        if algorithm.kl_in_loss and part.ref_logp_BT is not None:
            terms["loss"] = terms["loss"] + self.kl_coef * losses.kl_estimate(logp_BT, part.ref_logp_BT)
        if part.values_BT is not None and part.returns_BT is not None:
            critic_NH = hidden_NH if policy.critic is None else passes.trained_states(policy.critic, part)
            values_BT = spread(policy._values(critic_NH), part.trained_BT)
            terms["value_loss"] = losses.value_error(
                values_BT, part.values_BT, part.returns_BT, algorithm.clip_range_vf
            )
            terms["loss"] = terms["loss"] + algorithm.vf_coef * terms["value_loss"]
        return terms

    def _surrogate(self, part: Rollouts, logp_BT: Tensor) -> dict[str, Tensor]:
        algorithm = self.algorithm
        assert part.advantages_BT is not None
        ratio_BT = losses.ratio(logp_BT - part.logp_BT, part.trained_BT, algorithm.ratio)
        low, high = algorithm.clip_range, algorithm.clip_range_high or algorithm.clip_range
        loss_BT, clipped_BT = losses.clipped_surrogate(ratio_BT, part.advantages_BT, low, high, algorithm.dual_clip)
        drift_BT = losses.kl_estimate(part.logp_BT, logp_BT.detach())
        return {"loss": loss_BT, "clip_fraction": clipped_BT.float(), "approx_kl": drift_BT}

    def _statistics(self) -> list[str]:
        surrogate = [] if self.algorithm.id == "sft" else ["clip_fraction", "approx_kl"]
        return ["loss", *surrogate, *(["value_loss"] if self.algorithm.has_critic else [])]

    def _has_gradient(self, minibatch: Rollouts) -> Tensor:
        """Where the advantage is all of the loss, a row whose advantage is 0 need not be computed."""
        algorithm = self.algorithm
        only_advantage = algorithm.has_groups and not (self.kl_coef or algorithm.ent_coef or self.own_loss)
        if only_advantage and minibatch.advantages_BT is not None:
            return minibatch.advantages_BT.ne(0).any(1)
        return torch.ones(len(minibatch), dtype=torch.bool)

    def _step(self, loss: float) -> float:
        """Returns the gradient's norm before clipping."""
        parameters = [parameter for parameter in self.policy.parameters() if parameter.grad is not None]
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, self.algorithm.max_grad_norm or math.inf, foreach=True))
        if math.isfinite(loss) and math.isfinite(norm):
            self.policy.optimizer.step()
        else:
            logger.warning("An update was skipped: its loss was %s, and its gradient's norm %s.", loss, norm)
        self.policy.zero_grad()
        return norm

    def _minibatches(self, rollouts: Rollouts, size: int, generator: torch.Generator) -> list[Rollouts]:
        """Of all epochs, and of near-equal size. Whole groups are shuffled, so a prompt is seldom computed twice."""
        groups, index_B = rollouts.group_B.unique(return_inverse=True)
        n_epochs, count = self.algorithm.n_epochs, math.ceil(len(rollouts) / size)

        def epoch() -> list[Rollouts]:
            order = torch.randperm(len(groups), generator=generator)[index_B].argsort(stable=True)
            return [rollouts.select(rows) for rows in order.tensor_split(count)] if count else []

        if self.policy.lm.precise or self.algorithm.id == "sft" or n_epochs * count == 1:
            return [minibatch for _ in range(n_epochs) for minibatch in epoch()]
        return [self._with_own_logp(minibatch) for minibatch in epoch()] * n_epochs

    def _with_own_logp(self, minibatch: Rollouts) -> Rollouts:
        """In bfloat16 another batch rounds otherwise, by more than GSPO's clip. So the old log-probabilities come from
        the very passes that the update will make."""
        needed_B, logp_BT = self._has_gradient(minibatch), minibatch.logp_BT.clone()
        temperature, size = self.policy.sampling.training_temperature, self.algorithm.micro_batch_size
        own_BT = distributed.column(
            minibatch.select(needed_B), lambda rows: passes.logprobs_under(self.policy.lm, rows, temperature, size)
        )
        logp_BT[needed_B, : own_BT.shape[1]] = own_BT
        return replace(minibatch, logp_BT=logp_BT)


def a_value_a_token(result: object, rollouts: Rollouts, key: str) -> Tensor:
    """Checks what a user's own `advantage` or `loss` returned. One column stands for every token of its row."""
    shape = rollouts.trained_BT.shape
    if not isinstance(result, Tensor) or result.shape not in (shape, (shape[0], 1)):
        got = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(f"{key} should return a tensor with a value a token, of shape {tuple(shape)}, not {got}.")
    return torch.where(rollouts.trained_BT, result.float(), 0)
