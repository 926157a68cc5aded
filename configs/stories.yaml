# GRPO on an agent whose context cannot hold a story, so that it must summarise. It needs rl4text[agents] and openai.
# It starts from the model that agents-sft.yaml leaves.
model: ../runs/agents-sft/model
data: {train: ../runs/stories.jsonl, eval_size: 48}
env: {agent: ../envs/story_agent.py:read, max_prompt_length: 72, max_episode_length: 64}
rewards: [../rewards/agent_answer.py:is_right]
algorithm: {id: grpo, group_size: 4, learning_rate: 2e-5}
run: {iterations: 20, eval_every: 0, save_every: 0}
