# GRPO on one of reasoning-gym's tasks, sums and differences of two numbers, paid by the task's own scorer.
# It goes on from chain-sum-sft.yaml, and holds out the same problems.
model: ../runs/chain-sum-sft/model
data:
  train:
    source: reasoning_gym:chain_sum
    args: {size: 4000, min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2}
  eval_size: 300
  system: Answer with the number only.
rewards: [reasoning_gym]
env: {n_envs: 64, max_episode_length: 6}
algorithm: {id: grpo, learning_rate: 2e-5, lr_schedule: linear}
run: {iterations: 20, eval_every: 0, save_every: 0, output: ../runs/chain-sum}
