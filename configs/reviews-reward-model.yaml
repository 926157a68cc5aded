# After reviews-sft.yaml: a reward model learns from pairs that the kinder review is the better one.
model: ../runs/reviews-sft/model
data: {train: ../runs/reviews-data/train.jsonl, eval: ../runs/reviews-data/eval.jsonl}
env: {n_envs: 32, max_prompt_length: 12, max_episode_length: 20}
algorithm: {id: reward_model, learning_rate: 1e-4, center_coef: 0.01}
run: {iterations: 30, eval_every: 0, save_every: 0, output: ../runs/reviews-reward-model}
