# The first stage of both chains: distilgpt2 learns the form of a review, and is kind about half of the time.
# For the data: python configs/reviews.py
model: distilbert/distilgpt2
data: {train: ../runs/reviews-data/train.jsonl, eval: ../runs/reviews-data/eval.jsonl}
env: {max_prompt_length: 12, max_episode_length: 20}
algorithm: {id: sft, learning_rate: 2e-4, warmup: 3}
metrics: [reviews.py:praise]
run: {iterations: 20, eval_every: 0, save_every: 0, output: ../runs/reviews-sft}
