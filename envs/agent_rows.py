"""Writes the data of configs/parcels.yaml and configs/stories.yaml. usage: agent_rows.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from parcel_server import track

NAMES = ["Ann", "Bob", "Cleo", "Dev", "Eve", "Finn", "Gus", "Hana"]
THINGS = ["lamp", "map", "coin", "rope", "book"]


def parcel(rng: random.Random) -> dict[str, str]:
    number = rng.randrange(1000, 100_000)
    return {"prompt": f"Where is my parcel {number}?", "ground_truth": track(number)}


def story(rng: random.Random) -> dict[str, str]:
    """The key changes hands only in the story's first half, so the answer has to pass through a summary."""
    owners = {thing: rng.choice(NAMES) for thing in ["key", *THINGS]}
    lines, key_moves = [], rng.sample(range(40), 3)
    for number in range(80):
        thing = "key" if number in key_moves else rng.choice(THINGS)
        giver = owners[thing]
        owners[thing] = rng.choice([name for name in NAMES if name != giver])
        lines.append(f"{giver} gives the {thing} to {owners[thing]}.")
    return {"prompt": "\n".join([*lines, "Who has the key at the end?"]), "ground_truth": owners["key"]}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, make in ("parcels", parcel), ("stories", story):
        rng = random.Random(0)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(make(rng)) + "\n" for _ in range(500)))
