# An agent books deliveries and sales in an SQLite database of its own, and is scored on how the table ends.
# The model must already call tools now and then, or be taught to as in calculator-sft.yaml.
model: Qwen/Qwen2.5-0.5B-Instruct
env:
  id: ../envs/inventory.py:Inventory
  tools: [sql]
  max_turns: 4
  max_turn_length: 64
  max_prompt_length: 256
  max_episode_length: 384
rewards: [../envs/inventory.py:is_booked]
algorithm: {id: grpo, learning_rate: 5e-6}
