# distilgpt2 finishes the opening of a film review so that a classifier finds it positive.
# Any RL algorithm trains on it: rl4text train configs/sentiment.yaml algorithm.id=grpo
model: distilbert/distilgpt2
data:
  train: hf:stanfordnlp/sst2
  map: prepare.py:opening
  merge_references: true  # Many reviews open alike. Each opening is one sample, so 128 different ones are held out.
  eval_size: 128
rewards:
  - id: classifier
    args: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
env: {n_envs: 32, n_workers: 1, max_prompt_length: 12, max_episode_length: 8}
sampling: {top_k: 50}
algorithm: {id: ppo, learning_rate: 5e-5, minibatch_size: 16, kl_coef: 0.03}
metrics: [perplexity, diversity]
run: {iterations: 10, eval_every: 0}
