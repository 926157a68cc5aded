# SmolLM2 writes Python functions, and is paid the share of each task's tests that they pass. It needs bubblewrap.
# To learn, it needs a real set of tasks in data.train. These 12 are model-written, and only show the format.
# No gain has been measured with it.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: code-tasks.jsonl, ground_truth: tests, eval_size: 4}
env: {max_episode_length: 96}
rewards:
  - {id: code, args: {score: share, time_limit: 1}}
algorithm: {id: grpo, learning_rate: 1e-5}
run: {iterations: 6, eval_every: 0}
