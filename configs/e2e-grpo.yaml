# GRPO on chrF and BLEU, from the model that e2e-sft.yaml leaves. It holds out the same restaurants.
model: ../runs/e2e-sft/model
data:
  train: ../e2e-dataset/trainset.csv
  eval_size: 64
  eval_seed: 0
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
