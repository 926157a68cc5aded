# The warm start for calculator.yaml: SmolLM2 learns the form of a call.
# For the data, run this in the project's folder: mkdir -p runs && python envs/calculator_rows.py > runs/calculator.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: ../runs/calculator.jsonl, ground_truth: turn}
env: {tools: ../envs/calculator.py:calculate, n_envs: 6, max_episode_length: 48}
algorithm: {id: sft, learning_rate: 1e-4, lr_schedule: linear}
run: {iterations: 16, save_every: 0, output: ../runs/calculator-sft}
