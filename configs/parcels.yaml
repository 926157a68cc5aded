# GRPO on an agent of the OpenAI Agents SDK, whose tool is on an MCP server. It needs rl4text[agents] and openai-agents.
# It starts from the model that agents-sft.yaml leaves.
model: ../runs/agents-sft/model
data: {train: ../runs/parcels.jsonl, eval_size: 48}
env: {agent: ../envs/parcel_agent.py:answer, max_turn_length: 64, max_episode_length: 256, timeout: 120}
rewards: [../rewards/agent_answer.py:is_right]
algorithm: {id: grpo, group_size: 4, learning_rate: 1e-5}
run: {iterations: 4, eval_every: 0, save_every: 0}
