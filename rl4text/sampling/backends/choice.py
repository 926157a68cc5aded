"""Which backend samples from a model. The CUDA backend is used only once it has agreed with the plain pass here."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future

import torch

from rl4text.data.encoding.images import arrays_of
from rl4text.models.cuda import runtime
from rl4text.models.cuda.decoding_copy import DecodingCopy
from rl4text.models.forward.attention_limits import shortened
from rl4text.models.forward.fallbacks import described, report
from rl4text.models.forward.trial import logp_problem, plain_logp, random_ids
from rl4text.models.lm import LanguageModel
from rl4text.models.memory.out_of_memory import RowLimit
from rl4text.models.model import Model
from rl4text.models.settings import Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.backends.base import Backend
from rl4text.sampling.backends.cuda import CudaBackend
from rl4text.sampling.backends.plain import PlainBackend
from rl4text.sampling.sampler import Request, SamplingParams, Turn
from rl4text.sampling.scheduler import Scheduler

TUNED_ROWS = 256
"""The compiler tunes its kernels for the first batch that it sees."""

_TRIAL_ROWS = (0, 5, 3), (0, 5, 10), (1, 2, 2), (2, 4, 9)
"""Each one's prompt, the prompt's length, and the turn's. Two share a prompt, and the last joins as others leave."""

_copies = weakref.WeakKeyDictionary[LanguageModel, DecodingCopy | None]()
"""One for each model, whichever sampler asks. None where it has failed its trial."""

_IMAGE_TRIAL_TOKENS = 8
_image_problems = weakref.WeakKeyDictionary[LanguageModel, str | None]()


def backend_for(model: Model, mask_model: Model | None) -> Backend:
    lms = [model.lm, mask_model.lm] if mask_model else [model.lm]
    copies = [copy for lm in lms if runtime.is_gpu(lm.device) and (copy := _copy_of(lm))]
    return CudaBackend(model, mask_model, copies) if len(copies) == len(lms) else PlainBackend(model, mask_model)


def use_compiler(backend: Backend) -> None:
    """Compiles the layers of a CUDA backend, unless that has been tried."""
    for lm in backend.lms if isinstance(backend, CudaBackend) else ():
        if (copy := _copies[lm]) is not None and not copy.compiler.was_tried:
            with copy.compiler.starting():
                if (problem := _problem(lm, copy, n_first=TUNED_ROWS)) is not None:
                    copy.compiler.give_up(problem)


def takes_images(model: Model, prompt: Sequence[int]) -> bool:
    """Whether the scheduler can take the images that this prompt has. A model's first such prompt is its trial."""
    if not (arrays := arrays_of(prompt)):
        return True
    lm, problem = model.lm, "a prompt ends with an image" if arrays[-1].stop == len(prompt) else None
    if problem is None and lm not in _image_problems:
        requests = [Request(prompt, _IMAGE_TRIAL_TOKENS, 0, _params(lm, None))]
        _image_problems[lm] = _disagreement(backend_for(Model(lm), None), [], requests)
    if (problem := problem or _image_problems[lm]) is not None:
        report(f"{lm.name} samples prompts with images in whole batches, and so slower", problem)
    return problem is None


def report_without_graphs(lm: LanguageModel, problem: str) -> None:
    if runtime.is_gpu(lm.device):
        report(f"{lm.name} is sampled without CUDA graphs, and so several times slower", problem)


def _copy_of(lm: LanguageModel) -> DecodingCopy | None:
    if lm not in _copies:
        _copies[lm], problem = _proven_copy(lm)
        if problem is not None:
            report_without_graphs(lm, problem)
    return _copies[lm]


def _proven_copy(lm: LanguageModel) -> tuple[DecodingCopy | None, str | None]:
    """A model may call the layers that would be joined in another order, or only some of them."""
    if (problem := runtime.obstacle(lm.device, lm.dtype)) is not None:
        return None, problem
    for joins in True, False:
        try:
            copy = DecodingCopy(lm, joins=joins)
        except Exception as error:  # A model may hold anything, and not all can be copied.
            problem = described(error)
            continue
        with shortened(lm.net), shortened(copy.lm.net):
            if (problem := _problem(lm, copy)) is None:
                return copy, None
    return None, problem


def _problem(lm: LanguageModel, copy: DecodingCopy, n_first: int = 0) -> str | None:
    """Why the CUDA backend cannot be used, if so. Before the trial's rows, `n_first` others get two tokens."""
    backend = CudaBackend(Model(lm), None, [copy])
    backend.refuses_waits = True
    few, many = _params(lm, 3), _params(lm, None)
    requests = [Request(random_ids(lm, n, p), t, seed, few) for seed, (p, n, t) in enumerate(_TRIAL_ROWS)]
    return _disagreement(backend, [Request(random_ids(lm, 1, 0), 2, 0, many)] * n_first, requests)


def _params(lm: LanguageModel, max_batch: int | None) -> SamplingParams:
    vocabulary = Vocabulary(None, lm.vocabulary_size, 0, frozenset(), frozenset(), image_ids=tuple(lm.image_ids))
    return SamplingParams(Sampling(max_batch=max_batch), vocabulary)


def _disagreement(backend: Backend, first: Sequence[Request], requests: Sequence[Request]) -> str | None:
    """How the requests' turns differ from the plain pass's, if they do. The `first` are sampled and not compared."""
    lm = backend.model.lm
    try:
        _sample(backend, first)
        turns = _sample(backend, requests)
        with torch.no_grad():
            rows = (
                plain_logp(lm, [request.prompt], torch.tensor([turn.tokens], device=lm.device))
                for request, turn in zip(requests, turns, strict=True)
            )
            expected_N, logits_N = (torch.cat(column).cpu() for column in zip(*rows, strict=True))
        return logp_problem(lm, torch.cat([turn.columns["logp"] for turn in turns]), expected_N, logits_N)
    except Exception as error:  # A model or a GPU that it does not fit may fail in any way.
        return described(error)


def _sample(backend: Backend, requests: Sequence[Request]) -> list[Turn]:
    scheduler = Scheduler(backend, RowLimit("The trial of the sampler", "sampling.max_batch", ""))
    futures = [Future[Turn]() for _ in requests]
    try:
        for request, future in zip(requests, futures, strict=True):
            scheduler.submit(request, future)
        while scheduler.is_busy:
            scheduler.step(0)
    finally:
        scheduler.cancel()
    return [future.result() for future in futures]
