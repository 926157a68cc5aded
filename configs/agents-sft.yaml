# The warm start for parcels.yaml and stories.yaml: SmolLM2 learns the form of each agent's turns.
# For the data, run this in the project's folder: python envs/agent_rows.py runs
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: ../runs/agents-sft.jsonl, eval_size: 8}
env: {n_envs: 6}
algorithm: {id: sft, learning_rate: 1e-4, lr_schedule: linear}
run: {iterations: 20, eval_every: 0, save_every: 0, output: ../runs/agents-sft}
