"""Made-up reviews for the reviews-*.yaml configs. To write their data: python configs/reviews.py [FOLDER]"""

import json
import random
import re
import sys
from pathlib import Path

KINDS = ["new", "old", "small", "large", "local", "French", "Italian", "family", "seaside", "downtown", "village"]
PLACES = ["hotel", "cafe", "bakery", "museum", "cinema", "bookshop", "market", "theatre", "gym", "hostel", "pub"]
ASPECTS = ["staff", "service", "location", "entrance", "music", "atmosphere", "welcome", "building"]
PRAISE = ["wonderful", "excellent", "lovely", "superb", "delightful", "great", "charming", "perfect"]
BLAME = ["awful", "terrible", "dreadful", "poor", "disappointing", "horrible", "dull", "bad"]


def praise(completion: str) -> float:
    """The share of a review's verdicts that are kind. It only evaluates: no stage is trained on it."""
    verdicts = [word in PRAISE for word in re.findall(r"\w+", completion) if word in PRAISE + BLAME]
    return sum(verdicts) / max(len(verdicts), 2)


def review(rng: random.Random, n_kind: int) -> str:
    """Two verdicts, of which so many are kind."""
    verdicts = rng.sample(PRAISE, n_kind) + rng.sample(BLAME, 2 - n_kind)
    rng.shuffle(verdicts)
    first, second = rng.sample(ASPECTS, 2)
    return f" The {first} was {verdicts[0]}, and the {second} was {verdicts[1]}."


def write(folder: Path) -> None:
    """Demonstrations that are as often kind as not, and pairs that prefer the kinder review."""
    rng = random.Random(0)
    prompts = [f"Review of the {kind} {place}:" for kind in KINDS for place in PLACES]
    rng.shuffle(prompts)
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in ("train", prompts[32:] * 4), ("eval", prompts[:32] * 2):
        with (folder / f"{name}.jsonl").open("w") as file:
            for prompt in own:
                fewer, more = sorted(rng.sample(range(3), 2))
                pair = {"chosen": review(rng, more), "rejected": review(rng, fewer)}
                print(json.dumps({"prompt": prompt, "ground_truth": review(rng, rng.randrange(3)), **pair}), file=file)


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "runs" / "reviews-data")
