# The warm start for e2e-bleurt.yaml: T5-small learns to describe a restaurant from its facts.
# For the data, run this in the project's folder: git clone https://github.com/tuetschek/e2e-dataset
model: google-t5/t5-small
data:
  train: ../e2e-dataset/trainset.csv
  eval_size: 64
  prompt: "Describe the restaurant: {mr}"
  ground_truth: ref
  merge_references: true
rewards: [bleu]  # sft only evaluates with it.
env: {max_prompt_length: 80, max_episode_length: 48}
algorithm: {id: sft, learning_rate: 1e-3, warmup: 3, lr_schedule: linear}
metrics: [bleu, chrf, reference_perplexity]
eval: {sampling: {temperature: 0}}
run: {iterations: 30, eval_every: 0, save_every: 0, output: ../runs/e2e-sft}
