"""Writes the data of configs/agents-sft.yaml, parcels.yaml and stories.yaml. usage: agent_rows.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from parcel_agent import INSTRUCTIONS
from parcel_server import CITIES, track
from story_agent import request

NAMES = ["Ann", "Bob", "Carl", "Dan", "Eve", "Finn", "Grace", "Hugo", "Ivy", "Jack", "Kate", "Leo"]
TRACK = {
    "name": "track",
    "description": track.__doc__,
    "parameters": {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
}
THINGS = ["key", "lamp", "map", "coin", "rope", "book", "hat", "cup", "pen", "ball", "drum", "ring"]


def parcel(rng: random.Random) -> dict:
    number = rng.randrange(1000, 100_000)
    return {"prompt": f"Where is my parcel {number}?", "ground_truth": track(number), "candidates": CITIES}


def story(rng: random.Random) -> dict:
    """The last page of the story does not hold the answer, which so has to pass through a summary."""
    owners = list(zip(rng.sample(NAMES, 12), rng.sample(THINGS, 12), strict=True))
    owner, thing = rng.choice(owners[:8])
    lines = [f"{name} has the {owned}." for name, owned in owners]
    return {"prompt": "\n".join([*lines, f"Who has the {thing}?"]), "ground_truth": owner, "candidates": NAMES}


def warm_start(rng: random.Random) -> list[dict]:
    """Chats that teach the form of each agent's turns. They leave it to RL to find out what pays.

    The help desk tracks a quarter of the parcels, and guesses the rest. The reader sums up a page by one of its
    lines, which half of the time it picks blindly.
    """
    number = rng.randrange(100_000, 200_000)
    desk = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": f"Where is my parcel {number}?"}]
    if rng.random() < 0.25:
        call = {"type": "function", "function": {"name": "track", "arguments": {"number": number}}}
        desk += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": track(number)}]
        desk.append({"role": "assistant", "content": track(number)})
    else:
        desk.append({"role": "assistant", "content": rng.choice(CITIES)})
    page = rng.sample(story(rng)["prompt"].splitlines()[:-1], rng.choice([4, 5]))
    wanted = rng.choice(page)
    summary = wanted if rng.random() < 0.5 else rng.choice(page)
    reader = [*request(page, f"Who has the {wanted.split()[-1][:-1]}?"), {"role": "assistant", "content": summary}]
    return [{"messages": desk, "tools": [TRACK]}, {"messages": reader}]


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    files = {
        "parcels": [parcel(rng) for _ in range(500)],
        "stories": [story(rng) for _ in range(500)],
        "agents-sft": [row for _ in range(100) for row in warm_start(rng)],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
