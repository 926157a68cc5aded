# GRPO teaches the model that calculator-sft.yaml leaves to use its calculator. Only the right answer is rewarded.
model: ../runs/calculator-sft/model
env:
  id: ../envs/calculator.py:Products
  tools: ../envs/calculator.py:calculate
  max_turns: 2
  max_episode_length: 96
rewards:
  - {id: math, args: {strict: false}}
algorithm: {id: grpo, learning_rate: 2e-5}
eval: {limit: 48}
run: {iterations: 8, eval_every: 0, save_every: 0}
