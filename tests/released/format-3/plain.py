"""Agents on nothing but the standard library, so that a worker starts quickly. As a script, it is a program."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path


def ask(base_url, api_key, *texts, **keys):
    """The texts are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    body, headers = json.dumps({"messages": messages, **keys}).encode(), {"Authorization": f"Bearer {api_key}"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def summarising(prompt, base_url, api_key):
    """Two calls that extend each other, and one that starts anew. The reward is how often the model says "good"."""
    first = ask(base_url, api_key, prompt, max_tokens=3)
    second = ask(base_url, api_key, prompt, first, "c", max_tokens=3, stop="h")
    third = ask(base_url, api_key, f"d {second}", max_tokens=3)
    return f"{first} {second} {third}".split().count("good") / 9


async def branching(prompt, base_url, api_key):
    """Three sub-agents go on from one answer at the same time, each for two calls. Two of them have the same task."""

    def sub_agent(task):
        said = ask(base_url, api_key, prompt, plan, task, max_tokens=3)
        ask(base_url, api_key, prompt, plan, task, said, "e", max_tokens=3)

    plan = await asyncio.to_thread(ask, base_url, api_key, prompt, max_tokens=3)
    await asyncio.gather(*(asyncio.to_thread(sub_agent, task) for task in "ccd"))
    return 0


def unruly(prompt, base_url, api_key, folder):
    """Does what the prompt says. It leaves a file for each time that it began, and one for any process of its own."""
    Path(folder, f"began {prompt} {api_key}").touch()
    if prompt == "never calls":
        return 1
    ask(base_url, api_key, "a", max_tokens=2)
    if prompt in ("hangs", "raises"):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path(folder, f"child {child.pid}").touch()
        if prompt == "raises":
            raise ValueError("on purpose")
        time.sleep(600)
    if prompt == "exits":
        os._exit(3)
    while prompt.startswith("calls without end"):
        try:
            ask(base_url, api_key, "a", max_tokens=2)
        except OSError:
            if prompt == "calls without end":
                raise
    return 1


async def unruly_coroutine(prompt, base_url, api_key):
    asking = asyncio.create_task(asyncio.to_thread(ask, base_url, api_key, "a", max_tokens=2))
    await asyncio.wait([asking], timeout=0.02 if prompt == "blocks while the model answers" else None)
    if prompt.startswith("blocks"):
        time.sleep(600)
    await asyncio.sleep(600 * (prompt == "hangs"))
    return 1


if __name__ == "__main__":
    given, connection = json.load(sys.stdin), (os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])
    if sys.argv[1] == "echo":
        ask(*connection, "a", max_tokens=2)
        print(json.dumps([given, {key: os.environ.get(key) for key in sys.argv[2:]}]))
    else:
        print("Working.", unruly(given["prompt"], *connection, given["meta"]["folder"]), sep="\n")
