"""Turns on flash attention and the compiler for a model's passes, once each agrees with the plain pass on this GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl4text.models.cuda import runtime
from rl4text.models.forward.attention_limits import shortened
from rl4text.models.forward.fallbacks import described, report
from rl4text.models.forward.inputs import Ids
from rl4text.models.forward.logprobs import token_logprobs
from rl4text.models.forward.trial import logp_problem, plain_logp, random_ids
from rl4text.models.lm import LanguageModel
from rl4text.parallel import ranks, shards

LONG_TRIAL_TOKENS = 8192
"""The compiler tunes its kernels for the first sizes that it sees."""

_GROUP, _PROMPT, _COMPLETION = 4, 8, 8
_GRADIENT_SAMPLE = 1024
"""So many numbers of each weight's gradient are compared."""


class _Batch(NamedTuple):
    prompts: list[list[int]]
    tokens_BT: Tensor


def use_varlen(lm: LanguageModel) -> None:
    """All ranks call this together, as they do `use_compiler`."""
    if not runtime.is_gpu(lm.device) or not (lm.packs and lm.suits_kernels) or lm.uses_varlen:
        return
    if (problem := _of_any_rank(lm, runtime.obstacle(lm.device, lm.dtype))) is None:
        lm.uses_varlen = True
        with shortened(lm.net):
            problem = _problem(lm, [_batch(lm, 2, _COMPLETION)])
        lm.uses_varlen = problem is None
    if problem is not None:
        _report(lm, problem)


def report_if_unpacked(lm: LanguageModel, prompts: Sequence[Ids]) -> None:
    if runtime.is_gpu(lm.device) and (problem := lm.obstacle("packed rows", prompts)):
        _report(lm, problem)


def use_compiler(lm: LanguageModel, longest: int) -> None:
    """`longest` is the most tokens that a row may have. Call it before each pass."""
    lm.compiler.turn_off_if_failed()
    if not runtime.is_gpu(lm.device) or lm.compiler.was_tried:
        return
    n_tokens = min(LONG_TRIAL_TOKENS, lm.tokens_at_once) if lm.uses_varlen else 0
    n_tokens = min(ranks.gather(n_tokens)) if lm.is_sharded else n_tokens
    length = max(2, min(128, longest - _PROMPT))
    batches = [_batch(lm, max(2, n_tokens // (_PROMPT + _GROUP * length)), length), _batch(lm, 3, min(length, 5))]
    with lm.compiler.starting():
        if (problem := _problem(lm, batches)) is not None:
            lm.compiler.give_up(problem)


def _report(lm: LanguageModel, problem: str) -> None:
    report(f"{lm.name} is trained without flash attention or compiled layers, and so slower", problem)


def _batch(lm: LanguageModel, n_groups: int, length: int) -> _Batch:
    prompts = [random_ids(lm, _PROMPT - group % 3, seed=group) for group in range(n_groups) for _ in range(_GROUP)]
    tokens_BT = torch.tensor(random_ids(lm, len(prompts) * length, seed=n_groups)).view(-1, length)
    return _Batch(prompts, tokens_BT.to(lm.device))


def _problem(lm: LanguageModel, batches: list[_Batch]) -> str | None:
    """Why the model's passes, as they are now set, cannot be used."""

    def fast(batch: _Batch) -> Tensor:
        hidden_NH = lm.states(*batch, np.ones(batch.tokens_BT.shape, bool))
        return token_logprobs(lm, hidden_NH, batch.tokens_BT.flatten(), 1.0)[0]

    def plain(batch: _Batch) -> Tensor:
        logp_N, logits_N = plain_logp(lm, *batch)
        logits.append(logits_N)
        return logp_N

    logits: list[Tensor] = []
    groups = [_Batch(p[n : n + _GROUP], t[n : n + _GROUP]) for p, t in batches for n in range(0, len(p), _GROUP)]
    with ranks.in_step("try the fast paths") if lm.is_sharded else contextlib.nullcontext():
        try:
            (found_N, found), (expected_N, expected) = _results(lm, fast, batches), _results(lm, plain, groups)
            problem = logp_problem(lm, found_N, expected_N, torch.cat(logits))
            problem = problem or _gradient_problem(lm, found, expected)
        except Exception as error:  # A model or a GPU that it does not fit may fail in any way.
            lm.abandon_pass()
            problem = described(error)
    return _of_any_rank(lm, problem)


def _results(lm: LanguageModel, logp_of: Callable[[_Batch], Tensor], batches: list[_Batch]) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and a sample of their sum's gradient. A frozen model has none."""
    trained, logps = [weight for weight in lm.parameters() if weight.requires_grad], []
    with _own_gradients(trained), torch.set_grad_enabled(bool(trained)):
        for batch in batches:
            logps.append((logp_N := lm(functools.partial(logp_of, batch))).detach())
            if trained:
                logp_N.sum().backward()
        gradients = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in trained)
        flat = ((shards.own_rows(one) if lm.is_sharded else one).flatten() for one in gradients)
        sample = [one[:: 1 + len(one) // _GRADIENT_SAMPLE].float() for one in flat]
        return torch.cat(logps), torch.cat([logps[0].new_zeros(1), *sample])


@contextlib.contextmanager
def _own_gradients(weights: list[torch.nn.Parameter]) -> Iterator[None]:
    were = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in zip(weights, were, strict=True):
            weight.grad = gradient


def _gradient_problem(lm: LanguageModel, found: Tensor, expected: Tensor) -> str | None:
    """In half precision, rounding alone moves a deep model's gradient by a tenth, and more where it changes experts."""
    error, size = (found - expected).norm(), expected.norm()
    if error <= size * (1e-3 if lm.precise else 0.4):
        return None
    return f"its gradient differs from the plain pass's by {error / size:.1%}"


def _of_any_rank(lm: LanguageModel, problem: str | None) -> str | None:
    """The ranks of a sharded model must make the same passes."""
    return next(filter(None, ranks.gather(problem)), None) if lm.is_sharded else problem
