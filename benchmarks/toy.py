"""A tiny random model and its config, for checks in which the model's cost would only hide the rest."""

from collections.abc import Sequence
from pathlib import Path

WORDS = ["<eos>", "<unk>", "good", "bad", *"abcdefgh"]
CONFIG = """\
model: {name: ./toy, precision: float32}
data: {train: prompts.txt, eval_size: 4}
rewards: [{id: regex, args: {pattern: good}}]
env: {n_envs: 16, n_workers: 1, max_prompt_length: 8, max_episode_length: 8}
algorithm: {id: ppo, learning_rate: 1e-4, kl_target: 0.01, lr_schedule: cosine}
run: {tensorboard: false}
"""


def write(folder: Path, width: int = 32, *, more_words: Sequence[str] = (), positions: int = 32) -> Path:
    """Returns the config's path."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = [*WORDS, *more_words]
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder / "toy")
    sizes = {"vocab_size": len(words), "n_embd": width, "n_layer": 2, "n_head": 2, "n_positions": positions}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder / "toy")
    (folder / "prompts.txt").write_text("".join(f"{a} {b}\n" for a in WORDS[2:] for b in WORDS[2:]))
    (folder / "toy.yaml").write_text(CONFIG)
    return folder / "toy.yaml"


def evenness(completion: str) -> float:
    """A reward for words such as w17. It varies in every group, and does not depend on the length."""
    words = completion.split()
    return sum(word[-1] in "02468" for word in words) / max(1, len(words))
