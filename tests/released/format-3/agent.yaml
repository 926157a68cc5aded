model: {name: ./roomy, precision: float32, device: cpu}
data: {train: train.jsonl, ground_truth: answer, eval_size: 3}
algorithm: {id: grpo, group_size: 4, learning_rate: 1e-2, adam_eps: 1e-3}
env: {n_envs: 8, n_workers: 0, max_prompt_length: 48, max_episode_length: 48, agent: plain.py:summarising}
run: {iterations: 4, eval_every: 2, save_every: 2, output: out, tensorboard: false}
