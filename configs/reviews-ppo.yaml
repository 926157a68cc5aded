# After reviews-reward-model.yaml: PPO on that model's scores. The metric counts kind words, and is not trained on.
model: ../runs/reviews-sft/model
data: {train: ../runs/reviews-data/train.jsonl, eval: ../runs/reviews-data/eval.jsonl}
rewards:
  - {id: classifier, args: {model: ../runs/reviews-reward-model/model}}
env: {n_envs: 32, n_workers: 1, max_prompt_length: 12, max_episode_length: 20}
algorithm: {id: ppo, learning_rate: 2e-5, minibatch_size: 16}
metrics: [reviews.py:praise]
run: {iterations: 15, eval_every: 0, save_every: 0, output: ../runs/reviews-ppo}
