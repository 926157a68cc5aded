"""The built-in rewards. A module is imported when its reward is first asked for."""

BUILT_IN = {
    # Rules
    "exact_match": "rules:ExactMatch",
    "length": "rules:Length",
    "math": "math_answer:Math",
    "multiple_choice": "multiple_choice:MultipleChoice",
    "reasoning_gym": "reasoning_gym:ReasoningGym",
    "reasoning_steps": "reasoning:ReasoningSteps",
    "regex": "rules:Regex",
    "repetition": "rules:Repetition",
    "think_format": "reasoning:ThinkFormat",
    # Programs
    "code": "code.reward:Code",
    # Text metrics
    "bleu": "overlap:Bleu",
    "chrf": "overlap:Chrf",
    "cider": "cider:Cider",
    "diversity": "diversity:Diversity",
    "meteor": "overlap:Meteor",
    "rouge": "overlap:Rouge",
    "ter": "overlap:Ter",
    # Models
    "bert_score": "bert_score:BertScore",
    "bleurt": "bleurt:Bleurt",
    "classifier": "classifier:Classifier",
    "judge": "judge:Judge",
    "perplexity": "perplexity:Perplexity",
}
"""Each id's module in this package, and its class there."""
