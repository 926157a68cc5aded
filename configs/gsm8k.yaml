# Grade-school maths by DAPO.
# It needs a GPU, and is sized for 40 GB or more. It has been run only for one step, with a tiny random model.
model: {name: Qwen/Qwen2.5-0.5B-Instruct, gradient_checkpointing: true}
data:
  train: hf:openai/gsm8k
  eval: hf:openai/gsm8k
  subset: main
  prompt: "{question}\nThink step by step, and put the final answer in \\boxed{}."
  ground_truth: answer
  overlong: drop
rewards: [math]
env: {n_envs: 256, max_prompt_length: 256}
sampling: {max_batch: 256}
algorithm: {id: dapo, learning_rate: 1e-6, filter_metric: accuracy, filter_rounds: 3, warmup: 5}
eval: {sampling: {temperature: 0}, limit: 256}
run: {epochs: 1, eval_every: 20, save_every: 20}
