# PPO on BLEURT, from the model that e2e-sft.yaml leaves. TensorFlow loads in the worker, and never in the trainer.
# It needs BLEURT-20's weights, unzipped into checkpoints/: https://github.com/google-research/bleurt/blob/master/checkpoints.md
# It has been run only for one step, with a tiny random model and random BLEURT weights.
model: ../runs/e2e-sft/model
data:
  train: ../e2e-dataset/trainset.csv
  eval_size: 64
  prompt: "Describe the restaurant: {mr}"
  ground_truth: ref
  merge_references: true
rewards:
  - {id: bleurt, args: {checkpoint: ../checkpoints/BLEURT-20}, timeout: 1200}
env: {n_envs: 32, n_workers: 1, max_prompt_length: 80, max_episode_length: 48}
sampling: {temperature: 0.7}
algorithm: {id: ppo, learning_rate: 3e-5, minibatch_size: 16, kl_coef: 0.01}
metrics: [bleu, chrf]
eval: {sampling: {temperature: 0}}
run: {iterations: 30}
