# After reviews-sft.yaml: DPO learns from the pairs directly. The metric counts kind words, and is not trained on.
model: ../runs/reviews-sft/model
data: {train: ../runs/reviews-data/train.jsonl, eval: ../runs/reviews-data/eval.jsonl}
env: {n_envs: 32, max_prompt_length: 12, max_episode_length: 20}
algorithm: {id: dpo, learning_rate: 1e-5, sft_coef: 0.2}
metrics: [reviews.py:praise]
run: {iterations: 20, eval_every: 0, save_every: 0, output: ../runs/reviews-dpo}
