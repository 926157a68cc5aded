"""Whether a step learns as much as TRL's: rl4text trains on sums, and TRL then trains on the very same completions.

It prints how far apart the two sets of weights end, as a share of how far TRL's have moved.
usage: same_samples.py [STEPS [MODEL]]
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from against_trl import Settings, is_right, rl4text_sections, sums, trl_trainer

import rl4text


def weights(model: str | Path) -> torch.Tensor:
    net = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.nn.utils.parameters_to_vector(net.parameters()).detach().double()


def main(steps: int, settings: Settings, folder: Path) -> None:
    rows, _ = sums(settings, seed=0)
    sampled: dict[int, list[list[int]]] = {}

    def reward(completion: str, ground_truth: int, token_ids: list[int], meta: dict) -> float:
        sampled.setdefault(meta["row"], []).append(list(token_ids))
        return is_right(completion, ground_truth)

    sections = rl4text_sections(settings, [row | {"row": number} for number, row in enumerate(rows)])
    sections["env"]["n_workers"] = 0
    rl4text.train(**sections, rewards=[reward], run={"iterations": steps, "output": folder / "ours", "save_every": 0})

    completions = (ids for number in sorted(sampled) for ids in sampled[number])
    theirs = trl_trainer(settings, rows, 0, steps, str(folder / "trl"))
    theirs._generate_single_turn = lambda prompts, *_, **__: ([next(completions) for _ in prompts], None, None)
    theirs.train()
    theirs.model.save_pretrained(folder / "trl")

    start, ours, trls = map(weights, (settings.model, folder / "ours/model", folder / "trl"))
    moved = (trls - start).norm()
    print(f"In {steps} steps TRL's weights moved by {moved:.5f}, and rl4text's by {(ours - start).norm():.5f}.")
    print(f"They end {(ours - trls).norm() / moved:.2%} of that apart.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(int(sys.argv[1]) if sys.argv[1:] else 12, Settings(*sys.argv[2:]), Path(temporary))
