"""ROUGE as RL4LMs computes it by default."""

from rl4text.rewards.builtin.overlap import Rouge


class FirstReferenceRouge(Rouge):
    """Looks at a sample's first reference alone, where `rouge` takes the best."""

    def _compare(self, text: str, truths: list[str]) -> dict[str, float]:
        return super()._compare(text, truths[:1])
