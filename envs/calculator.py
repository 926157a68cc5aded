"""A task for a tool: products too large to know by heart. configs/calculator.yaml trains on it."""

import ast
import operator

import numpy as np

from rl4text import Sample, TextGenEnv

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> float:
    """Does arithmetic."""
    return _value(ast.parse(expression.strip(), mode="eval").body)


def _value(node: ast.expr) -> float:
    """Not `eval`, which would run any code that the model wrote."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("only numbers, brackets and + - * / are allowed")


class Products(TextGenEnv):
    def make_sample(self, rng: np.random.Generator) -> Sample:
        a, b = rng.integers(100, 1000, size=2).tolist()
        return Sample([{"role": "user", "content": f"What is {a} * {b}?"}], ground_truth=a * b)
