"""What the endpoint costs, and whether the model sees each token once. usage: agents.py [endpoint [AGENTS] | branches]

The model is tiny, and is made to answer every prompt with a few words and a tool call.
"""

import asyncio
import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

from measure import machine

CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
CALLS, SUB_AGENTS, PREFIX = 10, 8, 2000
TOOL = {"name": "look", "description": "Looks around.", "parameters": {"type": "object", "properties": {}}}


def look() -> str:
    """Looks around."""
    return "There is a door to the north. " * 4


async def looking(prompt: str, base_url: str, api_key: str, model: str) -> int:
    import openai

    messages: list[Any] = [{"role": "user", "content": prompt}]
    tools: list[Any] = [{"type": "function", "function": TOOL}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(CALLS):
            said = (
                (await client.chat.completions.create(model=model, messages=messages, tools=tools)).choices[0].message
            )
            messages += said, *({"role": "tool", "tool_call_id": one.id, "content": look()} for one in said.tool_calls)
    return 0


async def branching(prompt: str, base_url: str, api_key: str, model: str) -> int:
    import openai

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        tasks = (f"{prompt}\nSub-agent {number}, do your part." for number in range(SUB_AGENTS))
        await asyncio.gather(*(client.responses.create(model=model, input=task) for task in tasks))
    return 0


@contextlib.contextmanager
def learner_for(**env: Any) -> Iterator[tuple[Any, list[int]]]:
    """Yields a learner, and a list that gets the number of tokens in each of its model's passes."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from rl4text import Learner

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens([CALL])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=2)
    net, turn = LlamaForCausalLM(config), tokenizer.encode(f"\nLet me see what is here.{CALL}{tokenizer.eos_token}")
    with torch.no_grad():  # The layers add nothing, and the head maps each of the turn's tokens to the next.
        for name, weight in net.named_parameters():
            weight *= not any(part in name for part in ("o_proj", "down_proj", "lm_head"))
        for token, following in itertools.pairwise(turn):
            net.lm_head.weight[following] = 50 * net.get_input_embeddings().weight[token]
    model = {"name": net, "tokenizer": tokenizer, "device": "cpu", "precision": "float32"}
    limits = {"n_workers": 1, "max_prompt_length": 3000, "max_episode_length": 1000, "timeout": 600}
    with Learner(model, algorithm={"id": "grpo", "group_size": 2}, env=limits | env) as learner:
        learner.sample(["Warm up."], n=1)
        passes: list[int] = []
        net.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
        yield learner, passes


def n_distinct(rollouts: Any) -> int:
    """Counts the tokens that the model must read, if those that several segments begin with are read once."""
    from rl4text.models.forward.inputs import common_length
    from rl4text.models.forward.segments import Segments

    sequences = sorted(Segments.of(rollouts).sequences(), key=lambda ids: ids.tobytes())
    return sum(map(len, sequences)) - sum(itertools.starmap(common_length, itertools.pairwise(sequences)))


def loop_seconds() -> float:
    """Returns the CPU time of the thread that serves the endpoint and plays the episodes."""
    from rl4text.support import event_loop

    async def read() -> float:
        return time.thread_time()

    return event_loop.run(read())


def endpoint(n_agents: int = 256) -> None:
    print(f"endpoint: {n_agents} episodes of {CALLS} calls. The targets are each token once, and 3 ms a call.")
    prompts = [f"{number}: find the way out." for number in range(n_agents)]
    for name, env in ("env.agent", {"agent": looking}), ("env.tools", {"tools": [look], "max_turns": CALLS}):
        with learner_for(**env, n_envs=n_agents) as (learner, passes):
            start, cpu = time.perf_counter(), loop_seconds()
            rollouts = learner.sample(prompts, n=1)
            seconds, cpu = time.perf_counter() - start, loop_seconds() - cpu
        assert all(one.tool_calls >= CALLS - 1 for one in rollouts.completions), rollouts.scores[0].error
        print(
            f"  {name}: {seconds:.1f} s. The model read {sum(passes):,} tokens for {n_distinct(rollouts):,} distinct. "
            f"The trainer's event loop took {cpu / n_agents / CALLS * 1e3:.2f} ms of CPU a call."
        )


def branches() -> None:
    print(f"branches: {SUB_AGENTS} sub-agents share {PREFIX:,} tokens. The target is each token once, in both.")
    with learner_for(agent=branching) as (learner, passes):
        rollouts = learner.sample([" word" * PREFIX], n=1)
        assert len(rollouts.segments(0)) == SUB_AGENTS, rollouts.scores[0].error
        in_sampling = sum(passes)
        learner.backward(rollouts, loss=lambda rollouts, logp_BT: -logp_BT)
    print(
        f"  Of {n_distinct(rollouts):,} distinct tokens, the model read {in_sampling:,} in sampling, and "
        f"{sum(passes) - in_sampling:,} in the update."
    )


if __name__ == "__main__":
    print(machine())
    if sys.argv[1:2] != ["branches"]:
        endpoint(*map(int, sys.argv[2:]))
    if sys.argv[1:2] != ["endpoint"]:
        branches()
