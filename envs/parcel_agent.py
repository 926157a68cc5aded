"""A help desk on the OpenAI Agents SDK, which tracks parcels through an MCP server. configs/parcels.yaml trains it."""

import sys
from pathlib import Path

from agents import Agent, AgentsException, OpenAIResponsesModel, RunConfig, Runner
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

INSTRUCTIONS = "Track the customer's parcel, and answer with its city alone."
SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("parcel_server.py"))]}


async def answer(prompt: str, base_url: str, api_key: str, model: str) -> str:
    async with (
        AsyncOpenAI(base_url=base_url, api_key=api_key) as client,
        MCPServerStdio(SERVER, client_session_timeout_seconds=120) as parcels,
    ):
        desk = Agent(
            "Desk", instructions=INSTRUCTIONS, mcp_servers=[parcels], model=OpenAIResponsesModel(model, client)
        )
        try:
            result = await Runner.run(desk, prompt, max_turns=3, run_config=RunConfig(tracing_disabled=True))
        except AgentsException:  # The model has made up a tool, or has not finished.
            return "I could not find it."
        return result.final_output
