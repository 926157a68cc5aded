# The warm start for chain-sum.yaml: a few steps teach SmolLM2 to give the bare number that the task's scorer wants.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    source: reasoning_gym:chain_sum
    args: {size: 4000, min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2}
  eval_size: 300
  system: Answer with the number only.
rewards: [reasoning_gym]
env: {n_envs: 8, max_episode_length: 16}
algorithm: {id: sft, learning_rate: 1e-4, lr_schedule: linear}
run: {iterations: 10, eval_every: 0, save_every: 0, output: ../runs/chain-sum-sft}
