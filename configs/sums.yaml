# SmolLM2 learns to add, checked by a rule. The environment makes its own questions, so there is no data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: {id: ../envs/sums.py:Sums, args: {largest: 49}, n_envs: 32, max_episode_length: 16}
rewards:
  - {id: math, args: {strict: false}}
algorithm: {id: grpo, learning_rate: 1e-5}
eval: {limit: 96}
run: {iterations: 12, eval_every: 0}
