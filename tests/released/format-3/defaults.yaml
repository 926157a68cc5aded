model: {name: ./roomy, precision: float32, device: cpu, lora: true}
data: {train: train.jsonl, ground_truth: answer, eval_size: 3}
rewards: [mine.py:goodness]
algorithm: {id: dapo, adam_eps: 1e-6}
run: {iterations: 4, eval_every: 2, output: out, tensorboard: false}
