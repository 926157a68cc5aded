# MindSpeed-RL's recipe for questions about images: 0.9 x accuracy + 0.1 x a boxed answer, and DAPO's filter on accuracy.
# Rows have `problem`, `answer` and `images`, as Geometry3K's do.
# It needs a GPU. It has been run only for one step, with a tiny random model.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_args: {do_image_splitting: false}  # 64 tokens an image, and not over a thousand.
data:
  train: hf:hiyouga/geometry3k
  eval: {source: hf:hiyouga/geometry3k, split: validation}
  prompt: "{problem}\nReason inside <think></think>, and then give the answer in \\boxed{}."
  ground_truth: answer
rewards:
  - {id: math, name: accuracy, weight: 0.9, args: {marker: boxed}}
  - {id: think_format, name: format, weight: 0.1, args: {answer: boxed}}
env: {n_envs: 128, max_prompt_length: 384}
algorithm: {id: dapo, learning_rate: 1e-6, scale_epsilon: 1e-6, filter_metric: accuracy, filter_rounds: 3}
eval: {sampling: {temperature: 0}, limit: 128}
run: {epochs: 1, eval_every: 20, save_every: 20}
