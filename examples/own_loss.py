"""A loss of your own: REINFORCE in which a worse completion counts a fifth as much as a better one."""

import rl4text

PROMPTS = ["The film was", "The food was", "My week was", "The hotel was"]
KIND_WORDS = {"good", "great", "best", "love", "amazing", "wonderful", "beautiful", "fun", "happy"}


def kindness(completion):
    return len(KIND_WORDS & set(completion.lower().replace(",", " ").replace(".", " ").split()))


def lenient(rollouts, logp_BT):
    advantages_BT = rollouts.advantages_BT
    return -logp_BT * advantages_BT.where(advantages_BT > 0, advantages_BT / 5)


with rl4text.Learner("distilbert/distilgpt2", algorithm={"id": "grpo", "learning_rate": 5e-5}) as learner:
    for _ in range(8):
        rollouts = learner.score(learner.sample(PROMPTS, n=16, max_new_tokens=12), rewards=[kindness])
        metrics = learner.backward(rollouts, loss=lenient) | learner.step()
        print(f"step {metrics['step']}: reward {metrics['reward/mean']:.3f}")
