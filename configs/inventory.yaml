# An agent books deliveries and sales in an SQLite database of its own, and is scored on how the table ends.
# It needs a model that already calls tools and writes SQL some of the time, and at that size a GPU. A smaller one must be
# taught first, as in calculator-sft.yaml. It has been run only for one step, with a tiny random model.
model: Qwen/Qwen2.5-0.5B-Instruct
env:
  id: ../envs/inventory.py:Inventory
  tools: [sql]
  max_turns: 4
  max_turn_length: 64
  max_episode_length: 384
rewards: [../envs/inventory.py:is_booked]
algorithm: {id: grpo, learning_rate: 5e-6}
