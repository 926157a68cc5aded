"""Real chat templates, read from the installed TRL, on small tokenizers of the three common kinds."""

import functools
import json
import re
from pathlib import Path

import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
KINDS = ["byte-level", "sentencepiece", "legacy sentencepiece"]
"""The second puts a space before the text, and the third also after every added token."""

_SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>"
)
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>")
_CORPUS = ["Hi. Blue. The sky is blue,\n\nand the user asks the assistant: why?\n\n Working: 1 + 2 = 3.\n"] * 2


@functools.cache
def _backend(kind):
    backend = Tokenizer(models.BPE())
    if kind == "byte-level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
        backend.train_from_iterator(_CORPUS, trainer)
        return backend.to_str()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "removed")])
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(backend.to_str())["model"]
    vocabulary = {token: id for id, token in enumerate([*learnt["vocab"], *(f"<0x{n:02X}>" for n in range(256))])}
    backend = Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in learnt["merges"]], byte_fallback=True))
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend.to_str()


def tokenizer(name, kind="byte-level"):
    """Its added tokens are the template's. It puts BOS before a text, and its EOS is none of the template's own."""
    template = (FOLDER / f"{name}.jinja").read_text() if name in NAMES else name
    backend = Tokenizer.from_str(_backend(kind))
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(template)))])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted(set(_TAGS.findall(template)))])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>")
