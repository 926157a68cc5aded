"""Prints the rows for configs/calculator-sft.yaml: each a chat so far, and the turn that follows it.

Half of the questions are answered by way of the calculator and half directly, all correctly. So the rows teach how to
call it, and leave it to RL to find that calling pays.
"""

import json
import random


def rows(a: int, b: int, *, with_tool: bool) -> list[dict]:
    question, answer = {"role": "user", "content": f"What is {a} * {b}?"}, f"The answer is {a * b}."
    if not with_tool:
        return [{"prompt": [question], "turn": answer}]
    call = f"<tool_call>{json.dumps({'name': 'calculate', 'arguments': {'expression': f'{a} * {b}'}})}</tool_call>"
    chat = [question, {"role": "assistant", "content": call}, {"role": "tool", "content": str(a * b)}]
    return [{"prompt": [question], "turn": call}, {"prompt": chat, "turn": answer}]


if __name__ == "__main__":
    rng = random.Random(0)
    for index in range(200):
        for row in rows(rng.randrange(100, 1000), rng.randrange(100, 1000), with_tool=index % 2 == 0):
            print(json.dumps(row))
