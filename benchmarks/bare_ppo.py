"""`ppo-sentiment` as a bare PyTorch loop, for `training.py` to time against. It has no environment, workers or logs."""

import copy
import random
import statistics
import time

import public_data
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from workloads import DISTILGPT2, SENTIMENT

ITERATIONS, N_EPISODES, MINIBATCH, PROMPT, NEW = 4, 16, 4, 16, 32
KL_COEF, GAE_LAMBDA = 0.05, 0.95


class Loop:
    """The critic is a second model."""

    def __init__(self) -> None:
        self.tokenizer, self.judge_tokenizer = map(AutoTokenizer.from_pretrained, (DISTILGPT2, SENTIMENT))
        self.policy = AutoModelForCausalLM.from_pretrained(DISTILGPT2, activation_function="gelu_pytorch_tanh").eval()
        self.judge = AutoModelForSequenceClassification.from_pretrained(SENTIMENT).eval()
        self.reference, self.critic = copy.deepcopy(self.policy), copy.deepcopy(self.policy.transformer)
        self.value_head = torch.nn.Linear(self.policy.config.n_embd, 1)
        torch.nn.init.zeros_(self.value_head.weight)
        self.trained = [*self.policy.parameters(), *self.value_head.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.AdamW(self.trained, 1e-5, fused=True)
        sentences = self.tokenizer(public_data.sst2_sentences()).input_ids
        self.prompts = [ids[:PROMPT] for ids in sentences if len(ids) >= PROMPT]

    def values(self, ids_BL: Tensor) -> Tensor:
        return self.value_head(completion_states(self.critic, ids_BL))[..., 0]

    def sample(self) -> Tensor:
        ids_BL = fed = torch.tensor(random.sample(self.prompts, N_EPISODES))
        cache = None
        for _ in range(NEW):
            output = self.policy(fed, past_key_values=cache, logits_to_keep=1)
            cumulative_BV, cache = output.logits[:, -1].softmax(-1).cumsum(-1), output.past_key_values
            fed = torch.searchsorted(cumulative_BV, torch.rand(N_EPISODES, 1) * cumulative_BV[:, -1:])
            ids_BL = torch.cat([ids_BL, fed], 1)
        return ids_BL

    @torch.no_grad()
    def rollout(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the ids, their log-probabilities, the returns and the whitened advantages."""
        ids_BL = self.sample()
        logp_BT, values_BT = logprobs(self.policy, ids_BL), self.values(ids_BL)
        rewards_BT = -KL_COEF * (logp_BT - logprobs(self.reference, ids_BL))
        texts = self.judge_tokenizer(self.tokenizer.batch_decode(ids_BL), padding=True, return_tensors="pt")
        rewards_BT[:, -1] += self.judge(**texts).logits.softmax(-1)[:, 1]
        advantages_BT, running_B, next_B = torch.zeros_like(values_BT), torch.zeros(1), torch.zeros(1)
        for t in reversed(range(NEW)):
            advantages_BT[:, t] = running_B = rewards_BT[:, t] + next_B - values_BT[:, t] + GAE_LAMBDA * running_B
            next_B = values_BT[:, t]
        return ids_BL, logp_BT, advantages_BT + values_BT, (advantages_BT - advantages_BT.mean()) / advantages_BT.std()

    def iterate(self) -> None:
        rollout = self.rollout()
        for rows in torch.randperm(N_EPISODES).split(MINIBATCH):
            ids_BL, old_BT, returns_BT, advantages_BT = (part[rows] for part in rollout)
            ratio_BT = (logprobs(self.policy, ids_BL) - old_BT).exp()
            surrogate_BT = torch.min(ratio_BT * advantages_BT, ratio_BT.clamp(0.8, 1.2) * advantages_BT)
            (-surrogate_BT.mean() + 0.5 * (self.values(ids_BL) - returns_BT).square().mean()).backward()
            torch.nn.utils.clip_grad_norm_(self.trained, 0.5, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()


def completion_states(transformer: torch.nn.Module, ids_BL: Tensor) -> Tensor:
    return transformer(ids_BL[:, :-1]).last_hidden_state[:, PROMPT - 1 :]


def logprobs(net: torch.nn.Module, ids_BL: Tensor) -> Tensor:
    logits_NV = net.lm_head(completion_states(net.transformer, ids_BL)).flatten(0, 1)
    return -torch.nn.functional.cross_entropy(logits_NV, ids_BL[:, PROMPT:].flatten(), reduction="none").view(-1, NEW)


if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    loop, seconds = Loop(), []
    for _ in range(ITERATIONS):
        start = time.perf_counter()
        loop.iterate()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[1:]))
