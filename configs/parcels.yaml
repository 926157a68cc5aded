# GRPO on an agent of the OpenAI Agents SDK, whose tool is on an MCP server. It needs rl4text[agents] and openai-agents.
# For the data, run this in the project's folder: python envs/agent_rows.py runs
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: ../runs/parcels.jsonl, eval_size: 32}
env: {agent: ../envs/parcel_agent.py:answer, max_turn_length: 64, max_episode_length: 256, timeout: 120}
rewards: [../rewards/agent_answer.py:is_right]
algorithm: grpo
