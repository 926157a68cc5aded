# GRPO on an agent whose context cannot hold a story, so that it must summarise. It needs rl4text[agents] and openai.
# For the data, run this in the project's folder: python envs/agent_rows.py runs
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: ../runs/stories.jsonl, eval_size: 32}
env: {agent: ../envs/story_agent.py:read, max_prompt_length: 448, max_episode_length: 1536}
rewards: [../rewards/agent_answer.py:is_right]
algorithm: grpo
