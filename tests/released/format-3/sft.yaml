model: {name: ./tiny, precision: float32, device: cpu, }
data: {train: train.jsonl, ground_truth: answer, eval_size: 3}
algorithm: {id: sft, learning_rate: 1e-2, adam_eps: 1e-3}
rewards: [mine.py:goodness]
env: {n_envs: 8, n_workers: 0, max_prompt_length: 8, max_episode_length: 5}
run: {iterations: 4, eval_every: 2, save_every: 2, output: out, tensorboard: false}
