"""Expert iteration: sample, keep each prompt's best completion, and fine-tune on those."""

import random

import rl4text


def bare_number(completion, ground_truth):
    """Pays for the right sum, and more the fewer words stand around it."""
    words = completion.replace(".", " ").split()
    return (ground_truth in words) / max(len(words), 1)


random.seed(0)
algorithm = {"id": "sft", "learning_rate": 5e-5}
with rl4text.Learner("HuggingFaceTB/SmolLM2-135M-Instruct", algorithm=algorithm) as learner:
    for step in range(8):
        pairs = [(random.randint(1, 9), random.randint(1, 9)) for _ in range(4)]
        rows = [{"prompt": f"What is {a} + {b}?", "ground_truth": str(a + b)} for a, b in pairs]
        rollouts = learner.score(learner.sample(rows, n=16, max_new_tokens=12), rewards=[bare_number])
        best = rollouts.return_B.view(4, 16).max(1)
        kept = [16 * prompt + int(best.indices[prompt]) for prompt in range(4) if best.values[prompt] > 0]
        if kept:
            learner.backward(rollouts.select(kept))
            learner.step()
        print(f"step {step}: reward {rollouts.return_B.mean():.3f}")
    learner.save_pretrained("tuned")
