# FLAN-T5-small learns to describe a restaurant from its facts, by GRPO on chrF and BLEU. It needs no warm start.
# For the data, run this in the project's folder: git clone https://github.com/tuetschek/e2e-dataset
model: google/flan-t5-small
data:
  train: ../e2e-dataset/trainset.csv
  eval_size: 64
  prompt: "Describe the restaurant: {mr}"
  ground_truth: ref
  merge_references: true
rewards: [chrf, bleu]  # chrF alone rewards running on to the length limit.
env: {n_envs: 32, max_prompt_length: 80, max_episode_length: 48}
sampling: {temperature: 0.7}
algorithm: {id: grpo, learning_rate: 4e-5}
metrics: [bleu, chrf, reference_perplexity]
eval: {sampling: {temperature: 0}}
run: {iterations: 14, eval_every: 0, save_every: 0}
