model:
  name: /tmp/tmpprgl1ik1/tiny
  args: {}
  processor_args: {}
  shard: false
  gradient_checkpointing: auto
  compile: auto
  device: cpu
  precision: float32
  float32_head: false
  replay_experts: auto
data:
  train: /tmp/tmpprgl1ik1/train.jsonl
  eval: null
  subset: null
  split: null
  eval_size: 3
  eval_seed: null
  columns: null
  map: null
  map_args: {}
  prompt: prompt
  ground_truth: answer
  show_ground_truth: false
  messages: messages
  chosen: chosen
  rejected: rejected
  images: true
  merge_references: false
  shuffle: true
  curriculum: null
  chat: null
  system: null
  chat_columns: true
  last_turn: null
  chat_template_kwargs: {}
  overlong: truncate
  truncation_side: left
  strict: true
rewards:
- id: /tmp/tmpprgl1ik1/mine.py:goodness
  args: {}
  weight: 1.0
  when: {}
  factory: false
env:
  backend: process
  args: {}
  n_envs: 8
  n_workers: 0
  max_prompt_length: 8
  max_episode_length: 5
  tools: []
  endpoint_host: 127.0.0.1
  stop_at_turn_end: true
  max_tool_output: 256
  tool_timeout: 10
  timeout: 60
sampling:
  temperature: 1.0
  min_new_tokens: 0
  stop: []
  engine: builtin
  url: []
  merge_lora: false
  max_wait: 600
algorithm:
  id: sft
  learning_rate: 0.01
  adam_betas:
  - 0.9
  - 0.999
  adam_eps: 0.001
  weight_decay: 0.0
  optimizer: null
  lr_schedule: constant
  warmup: 0.0
  min_lr_ratio: 0.0
  max_grad_norm: 1.0
  n_epochs: 1
  minibatch_size: null
  micro_batch_size: null
  loss_aggregation: token
  loss: null
  router_loss_coef: 0.0
metrics: []
eval:
  sampling: {}
  n: 1
  limit: null
  allow_trained: false
  pass_threshold: 1.0
  pass_on: null
  k: null
run:
  iterations: 1
  seed: 0
  output: .
  eval_every: 2
  save_every: 2
  keep_checkpoints: 2
  dump_rollouts: true
  max_failure_rate: 0.25
  tensorboard: false
  callbacks: []
  trackers: []
